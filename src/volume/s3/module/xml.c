/* Turns expat's events into a path and a text for each element. */
#include "volume/s3/module/xml.h"

#include <ctype.h>
#include <expat.h>
#include <limits.h>

struct walk {
    XML_Parser parser;
    sf_xml_visitor visit;
    void *context;
    char path[SF_XML_PATH_BYTES], text[SF_XML_TEXT_BYTES];
    size_t text_length;
    bool overlong, refused;
};

static void refuse(struct walk *walk)
{
    walk->refused = true;
    XML_StopParser(walk->parser, XML_FALSE);
}

static void enter(void *context, const char *name, const char **attributes)
{
    struct walk *walk = context;
    size_t used = strlen(walk->path), room = sizeof walk->path - used;
    (void)attributes;
    walk->text_length = 0;
    walk->overlong = false;
    if ((size_t)snprintf(walk->path + used, room, "%s%s", used > 0 ? "/" : "", name) >= room)
        refuse(walk);
}

static void gather(void *context, const char *text, int length)
{
    struct walk *walk = context;
    walk->overlong |= (size_t)length >= sizeof walk->text - walk->text_length;
    if (walk->overlong)
        return;
    memcpy(walk->text + walk->text_length, text, (size_t)length);
    walk->text_length += (size_t)length;
}

static void leave(void *context, const char *name)
{
    struct walk *walk = context;
    (void)name;
    /* An error may quote a whole session token, which nothing here reads. */
    if (walk->overlong && strncmp(walk->path, "Error/", strlen("Error/")) != 0)
        refuse(walk);
    if (walk->refused)
        return;
    walk->text[walk->overlong ? 0 : walk->text_length] = '\0';
    walk->visit(walk->context, walk->path, walk->text);
    walk->text_length = 0;
    walk->overlong = false;
    char *slash = strrchr(walk->path, '/');
    *(slash ? slash : walk->path) = '\0';
}

/* Without a document type there are no entities to expand. */
static void refuse_type(void *context, const char *name, const char *system, const char *public,
                        int has_subset)
{
    (void)name, (void)system, (void)public, (void)has_subset;
    refuse(context);
}

bool sf_parse_xml(const uint8_t *xml, size_t size, sf_xml_visitor visit, void *context)
{
    /* A store sends blanks to keep the connection alive while it completes an upload. */
    for (; size > 0 && isspace(*xml); size--)
        xml++;
    struct walk walk = {.parser = XML_ParserCreate(NULL), .visit = visit, .context = context};
    if (!walk.parser)
        return false;
    XML_SetUserData(walk.parser, &walk);
    XML_SetElementHandler(walk.parser, enter, leave);
    XML_SetCharacterDataHandler(walk.parser, gather);
    XML_SetStartDoctypeDeclHandler(walk.parser, refuse_type);
    bool parsed = size > 0 && size <= INT_MAX &&
                  XML_Parse(walk.parser, (const char *)xml, (int)size, XML_TRUE) == XML_STATUS_OK;
    XML_ParserFree(walk.parser);
    return parsed;
}
