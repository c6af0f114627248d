/* Where a job's time has gone. One checkpointer at a time writes to it, and anyone may read it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

enum sf_use { SF_PROGRESS, SF_STARTUP, SF_SNAPSHOTS, SF_RESTARTS, SF_REDONE, SF_ENDING, SF_USES };

struct sf_ledger {
    _Atomic double counted_until;
    _Atomic double seconds[SF_USES];
};

struct sf_goodput {
    double share; /* of SF_PROGRESS in the whole */
    double seconds[SF_USES], whole_seconds;
};

/* Gives that use the time that is not yet counted, up to `until`. */
void sf_ledger_count(struct sf_ledger *ledger, enum sf_use use, double until);

struct sf_goodput sf_ledger_read(const struct sf_ledger *ledger);
