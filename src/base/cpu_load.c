/* Reads the cores' idle time, and the quota and usage of the cgroups. */
#include "base/cpu_load.h"

#include "base/cgroup.h"
#include "base/system.h"

#include <ctype.h>
#include <sched.h>

/* A line is "cpuN user nice system idle iowait ...". */
enum { FIELDS_BEFORE_IDLE = 3, IDLE_FIELDS = 2 };

static uint64_t idle_ticks_in(const char *line, const cpu_set_t *allowed)
{
    char *at;
    if (strncmp(line, "cpu", 3) != 0 || !isdigit((unsigned char)line[3]))
        return 0;
    size_t cpu = strtoul(line + 3, &at, 10);
    uint64_t ticks = 0;
    for (int field = 0; field < FIELDS_BEFORE_IDLE + IDLE_FIELDS; field++) {
        uint64_t value = strtoull(at, &at, 10);
        ticks += field >= FIELDS_BEFORE_IDLE ? value : 0;
    }
    return CPU_ISSET(cpu, allowed) ? ticks : 0;
}

static double idle_seconds(const char *root)
{
    cpu_set_t allowed;
    FILE *file =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? sf_open_in(root, "proc/stat") : NULL;
    if (!file)
        return 0;
    uint64_t ticks = 0;
    char line[256];
    while (fgets(line, sizeof line, file))
        ticks += idle_ticks_in(line, &allowed);
    fclose(file);
    return (double)ticks / (double)sysconf(_SC_CLK_TCK);
}

/* 0 for no limit, which the two versions write as "max" and -1. */
static double quota_cores(const char *path, enum sf_cgroup_version version)
{
    FILE *file = sf_open_in(path, version == SF_CGROUP_V2 ? "cpu.max" : "cpu.cfs_quota_us");
    char line[64], *end;
    bool limited = file && fgets(line, sizeof line, file) && isdigit((unsigned char)*line);
    if (file)
        fclose(file);
    if (!limited)
        return 0;
    uint64_t quota = strtoull(line, &end, 10);
    uint64_t period = version == SF_CGROUP_V2 ? strtoull(end, NULL, 10)
                                              : sf_read_number(path, "cpu.cfs_period_us", "", 0);
    return period > 0 ? (double)quota / (double)period : 0;
}

static void note_quota(const char *path, enum sf_cgroup_version version, void *context)
{
    struct sf_cpu_sample *sample = context;
    double cores = quota_cores(path, version);
    if (cores == 0 || (sample->quota_cores > 0 && sample->quota_cores < cores))
        return;
    sample->quota_cores = cores;
    sample->used_seconds = version == SF_CGROUP_V2
                               ? (double)sf_read_number(path, "cpu.stat", "usage_usec ", 0) / 1e6
                               : (double)sf_read_number(path, "cpuacct.usage", "", 0) / 1e9;
}

struct sf_cpu_sample sf_cpu_sample_under(const char *root)
{
    struct sf_cpu_sample sample = {.at = sf_now_seconds(), .idle_seconds = idle_seconds(root)};
    sf_visit_cgroups(root, "cpu", note_quota, &sample);
    return sample;
}

double sf_idle_cores(const struct sf_cpu_sample *before, const struct sf_cpu_sample *after,
                     struct sf_neighbours neighbours)
{
    double seconds = after->at - before->at;
    if (seconds <= 0 || (after->quota_cores > 0 && after->used_seconds == 0))
        return 0;
    double cores = (after->idle_seconds - before->idle_seconds) / seconds / neighbours.on_machine;
    double left = after->quota_cores - (after->used_seconds - before->used_seconds) / seconds;
    return sf_later(0, after->quota_cores > 0 ? sf_earlier(cores, left / neighbours.in_cgroup)
                                              : cores);
}
