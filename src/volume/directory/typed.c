/*
 * Recognises URLs, unexpanded variables and stray quotes in a path. Every part of it is looked at,
 * since a caller may have put its working directory in front.
 */
#include "volume/directory/typed.h"

#include "base/log.h"
#include "volume/directory/directory.h"
#include "volume/directory/path.h"

#include <ctype.h>
#include <dirent.h>

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define DIGITS "0123456789"
enum { MAX_ENTRIES = 10000 };

bool sf_is_address(const char *location)
{
    size_t scheme = strspn(location, "abcdefghijklmnopqrstuvwxyz" DIGITS "+");
    return scheme > 0 && strncmp(location + scheme, "://", 3) == 0;
}

static bool starts_with(const char *text, const char *start)
{
    return strncasecmp(text, start, strlen(start)) == 0;
}

/* `part` runs on to the end of the path. */
static sf_status check_scheme(const char *part, bool is_file)
{
    size_t blanks = strspn(part, " "), length = strspn(part + blanks, LETTERS DIGITS "+.-");
    if (blanks > 0 && length > 0 && starts_with(part + blanks + length, ":/"))
        return sf_fail(SF_INVALID, "it has a stray space before an address. Remove that");
    if (starts_with(part, "s3:") && part[strlen("s3:")] != '/')
        return sf_fail(SF_INVALID, "a bucket's address starts with s3://, and has only slashes");
    if (blanks > 0 || length == 0 || part[length] != ':' ||
        !(part[length + 1] == '/' || (length == 1 && part[2] == '\\')))
        return SF_OK;
    const char *rest = part + length + 1 + strspn(part + length + 1, "/");
    if (length == 1)
        return sf_fail(SF_INVALID, "%c: is a drive of Windows. Name a path of this machine", *part);
    if (starts_with(part, "file:"))
        return sf_fail(SF_INVALID, "it is a URL. Give the plain path (did you mean /%s?)",
                       rest + (starts_with(rest, "localhost/") ? strlen("localhost/") : 0));
    if (starts_with(part, "dbfs:"))
        return sf_fail(SF_UNSUPPORTED,
                       "stillframe reaches DBFS only where it is mounted (did you mean /dbfs/%s?)",
                       rest);
    if (is_file)
        return sf_fail(SF_UNSUPPORTED, "it is an address. Name a file of this machine, and copy "
                                       "it there afterwards");
    if (starts_with(part, "sf:"))
        return sf_fail(SF_INVALID,
                       "a server's address starts with sf:// (did you mean sf://%s?). Pass it as a "
                       "string, since a path drops the second slash",
                       rest);
    if (starts_with(part, "s3:") || starts_with(part, "s3a:") || starts_with(part, "s3n:"))
        return sf_fail(SF_INVALID,
                       "a bucket's address starts with s3:// (did you mean s3://%s?). Pass it as a "
                       "string, since a path drops the second slash",
                       rest);
    if (starts_with(part, "gs:") || starts_with(part, "gcs:") || starts_with(part, "r2:"))
        return sf_fail(SF_UNSUPPORTED,
                       "stillframe reaches that store as s3://%s. Put its address "
                       "in AWS_ENDPOINT_URL",
                       rest);
    if (starts_with(part, "spdk:"))
        return sf_fail(SF_INVALID, "a drive's address starts with spdk://. Pass it as a string, "
                                   "since a path drops the second slash");
    if (starts_with(part, "mirror:"))
        return sf_fail(SF_INVALID,
                       "a list starts with mirror: in lower case (did you mean "
                       "mirror:/%s?). Pass it as a string",
                       rest);
    return sf_fail(SF_UNSUPPORTED, "stillframe has no such kind of store. Name a directory, a "
                                   "server as sf://HOST/RUN, or a bucket as s3://BUCKET/PREFIX");
}

/* The length of the $NAME, ${...}, $(...) or %NAME% that the text starts with; or 0. */
static size_t variable_length(const char *text)
{
    if (text[0] == '$' && (text[1] == '{' || text[1] == '(')) {
        size_t inner = strcspn(text, "})");
        return inner + (text[inner] != '\0');
    }
    if ((text[0] != '$' && text[0] != '%') || !strspn(text + 1, LETTERS "_"))
        return 0;
    size_t name = strspn(text + 1, LETTERS DIGITS "_");
    if (text[0] == '$')
        return 1 + name;
    /* Two hex digits are an escaped byte, as in %C3%A9. */
    bool escape = isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2]) && name == 2;
    return text[1 + name] == '%' && !escape ? name + 2 : 0;
}

/* `exists` excuses what is only a piece of a name, as in /home/CORP$ann. */
static sf_status check_name(const char *name, bool is_first, bool exists)
{
    /* This comes first, since the other messages quote the name. */
    for (const char *at = name; *at; at++)
        if (iscntrl((unsigned char)*at))
            return sf_fail(SF_INVALID, "it holds %s. Strip that from the path",
                           *at == '\r'   ? "a carriage return, as from a file with CRLF line ends"
                           : *at == '\n' ? "a line feed"
                                         : "a control character");
    if (name[0] == '~' && (name[1] == '\0' || (is_first && !exists)))
        return sf_fail(SF_INVALID, "no shell has expanded %s. Give the full path", name);
    if (*name && strspn(name, " ") == strlen(name))
        return sf_fail(SF_INVALID, "it has a stray space beside a slash. Remove that");
    if (starts_with(name, "\uFEFF"))
        return sf_fail(SF_INVALID, "it holds a byte order mark. Read its file as utf-8-sig");
    if (((name[0] == '"' || name[0] == '\'') && (!exists || name[1] == '\0')) ||
        starts_with(name, "\u201C") || starts_with(name, "\u2018"))
        return sf_fail(SF_INVALID, "the quotes have become part of it. Remove them");
    for (const char *at = name; *at; at++) {
        size_t length = variable_length(at);
        if (length > 0 && (!exists || length == strlen(name)))
            return sf_fail(SF_INVALID,
                           "no shell has expanded %.*s. Put its value there; in Python, use "
                           "os.path.expandvars()",
                           (int)length, at);
    }
    return SF_OK;
}

sf_status sf_check_typed_name(const char *name)
{
    return check_name(name, false, false);
}

static sf_status check_parts(char *path, bool is_file)
{
    if (starts_with(path, "s3//") || starts_with(path, "sf//"))
        return sf_fail(SF_INVALID, "an address has a colon (did you mean %.2s:%s?)", path,
                       path + 2);
    for (char *part = path, *end; *part; part = end + strspn(end, "/")) {
        end = part + strcspn(part, "/");
        SF_TRY(check_scheme(part, is_file));
        char after = *end;
        *end = '\0';
        bool exists = strpbrk(part, "~\"'$%") && access(path, F_OK) == 0;
        sf_status status = check_name(part, part == path, exists);
        *end = after;
        SF_TRY(status);
    }
    return SF_OK;
}

/* A server's drive keeps its runs in folders. */
static bool holds_a_run(const char *path, bool served)
{
    DIR *stream = opendir(path);
    bool found = false;
    const struct dirent *entry;
    char unused[SF_SEGMENT_NAME_BYTES];
    for (size_t i = 0; stream && !found && i < MAX_ENTRIES && (entry = readdir(stream)); i++)
        found = served ? entry->d_name[0] != '.' : sf_segment_of_file(entry->d_name, true, unused);
    if (stream)
        closedir(stream);
    return found;
}

void sf_name_in_failure(const char *verb, const char *path)
{
    char shown[PATH_MAX / 2];
    size_t length = 0;
    for (; *path && length + sizeof "\\r" < sizeof shown; path++) {
        if (*path == '\r' || *path == '\n')
            shown[length++] = '\\';
        shown[length++] = (char)(*path == '\r'                   ? 'r'
                                 : *path == '\n'                 ? 'n'
                                 : iscntrl((unsigned char)*path) ? '?'
                                                                 : *path);
    }
    sf_error_prefix("cannot %s %.*s", verb, (int)length, shown);
}

sf_status sf_check_typed_location(const char *location, enum sf_volume_mode mode)
{
    char path[PATH_MAX];
    SF_TRY(sf_path_expand(location, path));
    sf_status status = check_parts(path, false);
    if (status == SF_OK)
        return SF_OK;
    if (!sf_is_address(location) && holds_a_run(path, mode & SF_VOLUME_SERVE)) {
        sf_name_in_failure("be sure what is meant by", location);
        sf_warn_once("using the local folder of that name, which holds a run, but %s",
                     sf_error_message());
        return SF_OK;
    }
    sf_name_in_failure("use", location);
    return status;
}

sf_status sf_check_typed_file(const char *path)
{
    char expanded[PATH_MAX];
    SF_TRY(sf_path_expand(path, expanded));
    sf_status status = check_parts(expanded, true);
    if (status != SF_OK)
        sf_name_in_failure("write", path);
    return status;
}
