/* Sets scheduling policies, nice values and OOM scores. A refusal only leaves a process as it was.
 */
#include "supervisor/priority.h"

#include "base/system.h"
#include "supervisor/processes.h"

#include <dirent.h>
#include <sched.h>
#include <sys/resource.h>

/* On a busy core that leaves it a quarter. Under SCHED_IDLE it would never be ready there. */
enum { NICER = 5, MOST_PASSES = 16 };

static bool set_policy(pid_t thread, int policy)
{
    return sched_setscheduler(thread, policy, &(struct sched_param){0}) == 0;
}

static bool set_nice(pid_t thread, int nice)
{
    return setpriority(PRIO_PROCESS, (id_t)thread, nice) == 0;
}

/* Linux keeps a nice value for each thread, so this one's goes with it. */
static void *try_nice(void *reversible)
{
    int own = getpriority(PRIO_PROCESS, 0);
    *(bool *)reversible = set_nice(0, own + NICER) && set_nice(0, own);
    return NULL;
}

static void set_oom_score(pid_t pid, const char *score)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/oom_score_adj", pid);
    FILE *file = fopen(path, "we");
    if (file) {
        fputs(score, file);
        fclose(file);
    }
}

bool sf_priority_lower(pid_t pid)
{
    set_oom_score(pid, "1000");
    /* Most users may not undo `nice`, and the job would train under it. */
    bool reversible = false;
    pthread_t thread;
    if (sched_getscheduler(0) != SCHED_OTHER ||
        sf_thread_start_small(&thread, "sf-nice", try_nice, &reversible) != SF_OK)
        return false;
    pthread_join(thread, NULL);
    if (!set_policy(pid, SCHED_BATCH))
        return false;
    if (reversible)
        set_nice(pid, getpriority(PRIO_PROCESS, 0) + NICER);
    return true;
}

/* Returns whether any thread needed it. */
static bool restore_policy(pid_t pid)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    if (!threads)
        return false;
    bool changed = false;
    uint64_t id;
    for (const struct dirent *entry; (entry = readdir(threads));) {
        if (!sf_parse_number(entry->d_name, 1, INT32_MAX, &id) ||
            sched_getscheduler((pid_t)id) != SCHED_BATCH)
            continue;
        set_nice((pid_t)id, getpriority(PRIO_PROCESS, 0));
        changed |= set_policy((pid_t)id, SCHED_OTHER);
    }
    closedir(threads);
    return changed;
}

void sf_priority_restore(pid_t pid, bool policy)
{
    char score[16] = "0";
    FILE *file = fopen("/proc/self/oom_score_adj", "re");
    if (file && !fgets(score, sizeof score, file))
        score[0] = '\0';
    if (file)
        fclose(file);
    struct sf_processes family = {0};
    /* It may be starting a thread or a process meanwhile, hence the passes. */
    bool changed = true;
    for (int pass = 0;
         changed && pass < MOST_PASSES && sf_processes_list_family(&family, pid) == SF_OK; pass++) {
        changed = false;
        for (size_t i = 0; i < family.count; i++) {
            set_oom_score(family.items[i].pid, score);
            changed |= policy && restore_policy(family.items[i].pid);
        }
    }
    sf_processes_free(&family);
}
