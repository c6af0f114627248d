/* Runs a command until it succeeds, is told to stop, or is not worth another try. */
#pragma once

#include "shm/flush.h"
#include "supervisor/hang.h"
#include "supervisor/machines.h"
#include "supervisor/rank_entries.h"
#include "supervisor/restart_policy.h"

/* How a try ended. */
struct sf_ending {
    enum { SF_FAILED_HERE, SF_FAILED_ELSEWHERE, SF_MACHINE_LOST } where;
    uint32_t machine;   /* the lowest rank on that other machine */
    int exit_status;    /* 128 + `signal` if that is set */
    int signal;         /* that killed the command, or 0 */
    bool ended_here;    /* the supervisor killed the command */
    bool out_of_memory; /* the kernel killed a process of its cgroup for that */
    enum sf_hang hang;
    double hung_seconds;
    struct sf_rank rank; /* that died or froze */
    int64_t step;        /* the latest that it counted, or -1 */
};

enum sf_run_event_kind {
    SF_RUN_CANNOT_START,
    SF_RUN_FAILED,
    SF_RUN_RESTARTING,
    SF_RUN_RESUMED,
    SF_RUN_OUT_OF_RESTARTS,
    SF_RUN_NO_PROGRESS,
    SF_RUN_SUPERSEDED,
    SF_RUN_NOTHING_DURABLE,
    SF_RUN_PROGRAM_CONSUMED,
    SF_RUN_STOPPING,
    SF_RUN_STOPPED,
    SF_RUN_FLUSHED,
    SF_RUN_SHORT_OF_MEMORY,
    SF_RUN_AWAITING_MACHINE,
    SF_RUN_AWAITING_STORE,
    SF_RUN_NO_MACHINE,
    SF_RUN_GAVE_UP_ELSEWHERE,
    SF_RUN_COLD_START,
    SF_RUN_PROTECTED,
    SF_RUN_UNPROTECTED,
    SF_RUN_SUMMARY,
};

struct sf_run_event {
    enum sf_run_event_kind kind;
    uint64_t restarts;
    int error;                       /* CANNOT_START */
    struct sf_ending ending;         /* FAILED */
    double delay_seconds;            /* RESTARTING */
    struct sf_resumption resumption; /* RESUMED */
    unsigned vain_tries;             /* NO_PROGRESS */
    int64_t step; /* NO_PROGRESS: the best; STOPPED: the latest; PROTECTED; or -1 */
    int signal;   /* STOPPING, STOPPED */
    bool saved;   /* STOPPED */
    bool starved; /* SHORT_OF_MEMORY: staging is cut too */
    const struct sf_flushed *flushed; /* FLUSHED, AWAITING_STORE */
    uint32_t machine; /* the lowest rank on the one that is lost, holds the copies, or has no room
                         for them */
    bool warm;        /* RESTARTING: a standby takes over */
    const char *why_cold;        /* RESTARTING, where it may be NULL; COLD_START */
    int64_t lost_steps;          /* PROTECTED: that losing a machine would cost */
    uint64_t sent_bytes;         /* PROTECTED */
    const char *transport;       /* PROTECTED */
    const char *why_unprotected; /* UNPROTECTED; NULL if `machine` is the cause */
    struct sf_goodput goodput;   /* SUMMARY */
};

struct sf_run_options {
    char *const *command;
    uint64_t max_restarts, memory_every;
    uint64_t hang_seconds; /* SF_AUTO, a fixed limit, or 0 for none */
    uint64_t grace_seconds;
    uint64_t replacement_seconds; /* how long a lost machine's replacement is awaited */
    bool standby, peer_copies;
    void (*report)(const struct sf_run_options *options, const struct sf_run_event *event);
};

#define SF_RUN_OPTIONS_DEFAULT                                                                     \
    {                                                                                              \
        .max_restarts = UINT64_MAX, .memory_every = SF_AUTO, .hang_seconds = SF_AUTO,              \
        .grace_seconds = 10, .replacement_seconds = 1800, .standby = true, .peer_copies = true     \
    }

/* Takes over this process's signals and children. A failure is the supervisor's own. */
sf_status sf_supervise(const struct sf_run_options *options, int *exit_status);
