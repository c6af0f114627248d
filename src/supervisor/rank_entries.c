#include "supervisor/rank_entries.h"

#include "supervisor/processes.h"
#include "supervisor/signals.h"

#include <unistd.h>

struct sf_seats_view sf_seats_look(const struct sf_board *board)
{
    struct sf_seats_view view = {0};
    for (size_t i = 0; i < SF_SEATS; i++) {
        const struct sf_seat *seat = &board->header->seats[i];
        pid_t pid = seat->pid;
        bool held = pid != 0 && sf_board_is_held(board, i);
        int stopped_by = seat->stopped_by;
        view.beats += seat->beats;
        view.waiting |= held && seat->waiting > 0;
        view.superseded |= seat->superseded;
        view.training |= held && seat->beats > 0;
        /* A checkpointer clears its pid before it lets go, hence the second look at that. */
        if (sf_signal_preempts(stopped_by))
            view.stopped_by = stopped_by;
        else if (pid != 0 && !held && seat->pid == pid && !view.dead.pid)
            view.dead = (struct sf_rank){pid, seat->rank};
    }
    return view;
}

struct sf_rank sf_seats_find_in_state(const struct sf_board *board, char state)
{
    for (size_t i = 0; i < SF_SEATS; i++) {
        const struct sf_seat *seat = &board->header->seats[i];
        struct sf_process process;
        pid_t pid = seat->pid;
        if (pid > 0 && sf_process_read(pid, &process) && process.state == state &&
            sf_process_descends_from(pid, getpid()))
            return (struct sf_rank){pid, seat->rank};
    }
    return (struct sf_rank){0};
}

static bool was_told(const pid_t *told, pid_t pid)
{
    for (size_t i = 0; i < SF_SEATS; i++)
        if (told[i] == pid)
            return true;
    return false;
}

bool sf_seats_signal(const struct sf_board *board, int signal, pid_t *told)
{
    bool any = false;
    for (size_t i = 0; i < SF_SEATS; i++) {
        const struct sf_seat *seat = &board->header->seats[i];
        pid_t pid = seat->pid;
        if (pid <= 0 || seat->beats == 0 || !sf_board_is_held(board, i))
            continue;
        if (!was_told(told, pid) && sf_process_descends_from(pid, getpid()) &&
            kill(pid, signal) == 0)
            told[i] = pid;
        any |= was_told(told, pid);
    }
    return any;
}
