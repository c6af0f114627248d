/* mirror:A,B with a backslash before each comma or backslash in a member; or sf://A,B/RUN. */
#include "base/bytes.h"
#include "base/util.h"
#include "volume/mirror/mirror.h"
#include "volume/remote/remote.h"

static bool has_scheme(const char *location)
{
    return strncmp(location, SF_MIRROR_SCHEME, strlen(SF_MIRROR_SCHEME)) == 0;
}

bool sf_is_mirror(const char *location)
{
    if (!sf_is_remote(location))
        return has_scheme(location);
    const char *hosts = location + strlen(SF_REMOTE_SCHEME);
    return hosts[strcspn(hosts, ",/")] == ',';
}

static sf_status add(struct sf_locations *locations, char *member)
{
    sf_status status =
        !member ? sf_fail_memory()
        : locations->count == SF_MAX_MEMBERS
            ? sf_fail(SF_INVALID, "it has over %d members. Name fewer", SF_MAX_MEMBERS)
        : !*member ? sf_fail(SF_INVALID, "a member's name is empty. Remove the extra comma")
        : sf_is_mirror(member)
            ? sf_fail(SF_INVALID, "%.600s is a list within the list. Name each member by itself",
                      member)
            : SF_OK;
    if (status == SF_OK)
        locations->all[locations->count++] = member;
    else
        free(member);
    return status;
}

static sf_status parse_servers(const char *hosts, struct sf_locations *locations)
{
    const char *run = hosts + strcspn(hosts, "/");
    for (size_t length; hosts <= run; hosts += length + 1) {
        length = strcspn(hosts, ",/");
        size_t blanks = strspn(hosts, " ");
        if (length > blanks && strspn(hosts, " 0123456789") == length)
            return sf_fail(SF_INVALID, "%.*s is no host. Give each as HOST or HOST:PORT",
                           (int)length, hosts);
        char *member;
        if (asprintf(&member, "%s%.*s%s", SF_REMOTE_SCHEME, (int)(length - blanks), hosts + blanks,
                     run) < 0)
            return sf_fail_memory();
        if (length == blanks)
            *member = '\0';
        SF_TRY(add(locations, member));
    }
    return SF_OK;
}

static sf_status parse_list(const char *at, struct sf_locations *locations)
{
    do {
        at += strspn(at, " ");
        char *member = sf_allocate(strlen(at) + 1, 1);
        for (char *end = member; member && *at && *at != ','; *end++ = *at++)
            at += at[0] == '\\' && (at[1] == ',' || at[1] == '\\');
        SF_TRY(add(locations, member));
    } while (*at++);
    return SF_OK;
}

sf_status sf_locations_parse(const char *location, struct sf_locations *locations)
{
    locations->count = 0;
    sf_status status = has_scheme(location)
                           ? parse_list(location + strlen(SF_MIRROR_SCHEME), locations)
                           : parse_servers(location + strlen(SF_REMOTE_SCHEME), locations);
    return sf_in_context(status, "cannot use %.600s", location);
}

void sf_locations_free(struct sf_locations *locations)
{
    while (locations->count > 0)
        free(locations->all[--locations->count]);
}

char *sf_locations_join(const char *const *locations, size_t count)
{
    struct sf_encoder out = {0};
    sf_put_bytes(&out, SF_MIRROR_SCHEME, strlen(SF_MIRROR_SCHEME));
    for (size_t i = 0; i < count; i++) {
        if (i > 0)
            sf_put_bytes(&out, ",", 1);
        for (const char *at = locations[i]; *at; at++) {
            if (*at == ',' || *at == '\\')
                sf_put_bytes(&out, "\\", 1);
            sf_put_bytes(&out, at, 1);
        }
    }
    sf_put_text(&out, "");
    if (!out.failed)
        return (char *)out.data;
    free(out.data);
    return NULL;
}
