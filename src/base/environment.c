#include "base/environment.h"

#include "base/log.h"
#include "base/suggest.h"
#include "base/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FAMILY "STILLFRAME"

static const char *const known[] = {"KEY",           "KEY_FILE", "RDMA_DEVICES", "RDMA_MODULE",
                                    "SPDK_MODULE",   "RUN",      "STREAMS",      "TIMEOUT",
                                    "TRAFFIC_CLASS", "TRANSPORT"};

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
    const char *text = getenv(name);
    if (!text || !*text || sf_parse_number(text, least, most, value))
        return SF_OK;
    return sf_fail(SF_INVALID, "%s is \"%.100s\". Give a whole number from %" PRIu64 " to %" PRIu64,
                   name, text, least, most);
}

sf_status sf_seconds_from_environment(const char *name, uint64_t least, uint64_t most,
                                      uint64_t *seconds)
{
    const char *text = getenv(name);
    if (!text || !*text || sf_parse_seconds(text, least, most, seconds))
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
