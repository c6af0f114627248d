/* Sums up the ranks' entries, and signals their processes. */
#include "supervisor/rank_entries.h"

#include "supervisor/processes.h"
#include "supervisor/signals.h"

/* A launcher waits half a minute for the ranks that such a one has left in a collective. */
static struct sf_rank find_failed(const struct sf_shm *shm)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        const struct sf_rank_entry *entry = &shm->header->entries[i];
        struct sf_process process;
        pid_t pid = entry->failed_pid;
        if (pid > 0 && !entry->stopped_by &&
            (!sf_process_read(pid, &process) || process.state == 'Z'))
            return (struct sf_rank){pid, entry->rank};
    }
    return (struct sf_rank){0};
}

struct sf_entries_view sf_entries_look(const struct sf_shm *shm)
{
    struct sf_entries_view view = {0};
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        const struct sf_rank_entry *entry = &shm->header->entries[i];
        pid_t pid = entry->pid;
        bool held = pid != 0 && sf_shm_is_held(shm, i);
        int stopped_by = entry->stopped_by;
        view.beats += entry->beats;
        view.waiting |= held && entry->waiting > 0;
        view.stop_failed |= entry->stop_failed;
        view.superseded |= entry->superseded;
        view.training |= held && entry->beats > 0;
        view.starting |= held && entry->beats == 0;
        /* A checkpointer clears its pid before it lets go, hence the second look at that. */
        if (sf_signal_preempts(stopped_by))
            view.stopped_by = stopped_by;
        else if (pid != 0 && !held && entry->pid == pid && !view.dead.pid)
            view.dead = (struct sf_rank){pid, entry->rank};
    }
    if (!view.dead.pid && view.training)
        view.dead = find_failed(shm);
    return view;
}

struct sf_rank sf_entries_find_in_state(const struct sf_shm *shm, char state)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        const struct sf_rank_entry *entry = &shm->header->entries[i];
        struct sf_process process;
        pid_t pid = entry->pid;
        if (pid > 0 && sf_process_read(pid, &process) && process.state == state &&
            sf_process_descends_from(pid, getpid()))
            return (struct sf_rank){pid, entry->rank};
    }
    return (struct sf_rank){0};
}

static bool was_told(const pid_t *told, pid_t pid)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        if (told[i] == pid)
            return true;
    return false;
}

bool sf_entries_signal(const struct sf_shm *shm, int signal, pid_t *told)
{
    bool any = false;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        const struct sf_rank_entry *entry = &shm->header->entries[i];
        pid_t pid = entry->pid;
        if (pid <= 0 || entry->beats == 0 || !sf_shm_is_held(shm, i))
            continue;
        if (!was_told(told, pid) && sf_process_descends_from(pid, getpid()) &&
            kill(pid, signal) == 0)
            told[i] = pid;
        any |= was_told(told, pid);
    }
    return any;
}
