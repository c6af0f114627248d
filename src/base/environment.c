/* Reads the STILLFRAME_ variables, and warns of mistyped ones. */
#include "base/environment.h"

#include "base/log.h"
#include "base/suggest.h"
#include "base/util.h"

#include <pwd.h>

#define FAMILY "STILLFRAME"
#define BLANKS " \t\r\n"

static const char *const known[] = {
    "KEY",       "KEY_FILE", "RDMA_DEVICES",       "RDMA_MODULE", "SPDK_MODULE",   "RUN",
    "STANDBY",   "STREAMS",  "PEER_TRAFFIC_CLASS", "TIMEOUT",     "TRAFFIC_CLASS", "TRANSPORT",
    "S3_MODULE", "PYTHON",   "CREDENTIAL_PROCESS"};

size_t sf_trim(const char **text)
{
    *text += strspn(*text, BLANKS);
    size_t length = strlen(*text);
    while (length > 0 && strchr(BLANKS, (*text)[length - 1]))
        length--;
    return length;
}

struct sf_value sf_trimmed(const char *text)
{
    struct sf_value value;
    text = text ? text : "";
    size_t length = sf_trim(&text);
    snprintf(value.text, sizeof value.text, "%.*s", (int)sf_min(length, PATH_MAX), text);
    return value;
}

sf_status sf_expand_home(const char *path, char expanded[PATH_MAX])
{
    size_t skip = path[0] == '~' ? strcspn(path, "/") : 0;
    const char *home = skip == 0 ? "" : skip == 1 ? getenv("HOME") : NULL;
    char user[LOGIN_NAME_MAX], strings[PATH_MAX];
    struct passwd entry, *found = NULL;
    if (skip > 0 && (!home || !*home)) {
        snprintf(user, sizeof user, "%.*s", (int)sf_min(skip - 1, sizeof user), path + 1);
        if (*user)
            getpwnam_r(user, &entry, strings, sizeof strings, &found);
        else
            getpwuid_r(geteuid(), &entry, strings, sizeof strings, &found);
        if (!found)
            return sf_fail(SF_INVALID, "cannot expand %.200s: %s. Give the full path", path,
                           *user ? "there is no such user" : "HOME is not set");
        home = found->pw_dir;
    }
    if (snprintf(expanded, PATH_MAX, "%s%s", home, path + skip) >= PATH_MAX)
        return sf_fail_errno(ENAMETOOLONG, "cannot open %.60s...", path);
    return SF_OK;
}

bool sf_parse_seconds(const char *text, uint64_t least, uint64_t most, uint64_t *seconds)
{
    double exact;
    if (!sf_parse_duration(text, &exact))
        return sf_parse_number(text, least, most, seconds);
    if (exact >= (double)INT64_MAX)
        return false;
    *seconds = (uint64_t)exact + ((double)(uint64_t)exact < exact);
    return *seconds >= least && *seconds <= most;
}

sf_status sf_number_from_environment(const char *name, uint64_t least, uint64_t most,
                                     uint64_t *value)
{
    struct sf_value given = sf_variable(name);
    const char *text = given.text;
    if (!*text || sf_parse_number(text, least, most, value))
        return SF_OK;
    return sf_fail(SF_INVALID, "%s is \"%.100s\". Give a whole number from %" PRIu64 " to %" PRIu64,
                   name, text, least, most);
}

sf_status sf_seconds_from_environment(const char *name, uint64_t least, uint64_t most,
                                      uint64_t *seconds)
{
    struct sf_value given = sf_variable(name);
    const char *text = given.text;
    if (!*text || sf_parse_seconds(text, least, most, seconds))
        return SF_OK;
    return sf_fail(SF_INVALID,
                   "%s is \"%.100s\". Give a time such as 90s or 5m, from %" PRIu64 " to %" PRIu64
                   " seconds",
                   name, text, least, most);
}

/* The value is never quoted, since it may be a key. */
static void check_variable(const char *setting)
{
    char name[SF_MAX_SUGGESTED_BYTES + 1];
    snprintf(name, sizeof name, "%.*s", (int)sf_min(strcspn(setting, "="), sizeof name), setting);
    char *rest = name;
    struct sf_suggestion family = {.typed = strsep(&rest, "_")};
    sf_suggestion_offer(&family, FAMILY);
    if (!rest || !*family.nearest)
        return;
    struct sf_suggestion member = {.typed = rest};
    for (size_t i = 0; i < SF_COUNT(known); i++)
        sf_suggestion_offer(&member, known[i]);
    if (*member.nearest && (strcmp(name, FAMILY) != 0 || strcmp(rest, member.nearest) != 0))
        sf_warn("the variable %s_%s is set, and has no effect%s", name, rest,
                sf_suggestion_hint(&member, FAMILY "_").text);
}

void sf_warn_of_mistyped_variables(void)
{
    static atomic_flag checked = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&checked))
        return;
    for (char **setting = environ; setting && *setting; setting++)
        check_variable(*setting);
}
