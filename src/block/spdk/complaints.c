/* Takes over SPDK's and DPDK's logs. */
#include "block/spdk/complaints.h"

#include <rte_log.h>
#include <spdk/log.h>
#include <spdk/string.h>
#include <stdatomic.h>

/* A failing drive complains of every command. */
enum { MAX_WARNINGS = 16, COMPLAINT_BYTES = 512 };

static sf_spdk_warner warner;
static _Thread_local bool collecting;
static _Thread_local char collected[COMPLAINT_BYTES];

static void complain(const char *text, size_t size)
{
    static atomic_uint_fast64_t warnings;
    while (size > 0 && (text[size - 1] == '\n' || text[size - 1] == '.'))
        size--;
    size_t used = strlen(collected);
    if (collecting)
        snprintf(collected + used, sizeof collected - used, "%s%.*s", used ? "; " : "", (int)size,
                 text);
    else if (atomic_fetch_add(&warnings, 1) < MAX_WARNINGS)
        warner("SPDK says: %.*s", (int)size, text);
}

static void hear_spdk(int level, const char *file, const int line, const char *function,
                      const char *format, va_list arguments)
{
    (void)file, (void)line, (void)function;
    if (level > SPDK_LOG_WARN)
        return;
    char text[COMPLAINT_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    complain(text, strlen(text));
}

static ssize_t hear_dpdk(void *cookie, const char *text, size_t size)
{
    (void)cookie;
    if (rte_log_cur_msg_loglevel() <= (int)RTE_LOG_ERR)
        complain(text, size);
    return (ssize_t)size;
}

void sf_spdk_take_logs(sf_spdk_warner warn)
{
    warner = warn;
    spdk_log_open(hear_spdk);
    rte_openlog_stream(fopencookie(NULL, "w", (cookie_io_functions_t){.write = hear_dpdk}));
}

void sf_spdk_collect_complaints(bool collect)
{
    collecting = collect;
    collected[0] = '\0';
}

void sf_spdk_explain(int result, const char *what)
{
    sf_error_set("%s (%s)", what, collected[0] ? collected : spdk_strerror(-result));
}
