/* Adds up a job's time by its use. */
#include "shm/ledger.h"

/* The job may have written anything, and the sum must stay finite. */
#define MAX_SECONDS 1e12

void sf_ledger_count(struct sf_ledger *ledger, enum sf_use use, double until)
{
    double seconds = until - ledger->counted_until;
    if (seconds <= 0)
        return;
    ledger->seconds[use] = ledger->seconds[use] + seconds;
    ledger->counted_until = until;
}

struct sf_goodput sf_ledger_read(const struct sf_ledger *ledger)
{
    struct sf_goodput goodput = {0};
    for (enum sf_use use = 0; use < SF_USES; use++) {
        double seconds = ledger->seconds[use];
        goodput.seconds[use] = seconds > 0 && seconds < MAX_SECONDS ? seconds : 0;
        goodput.whole_seconds += goodput.seconds[use];
    }
    if (goodput.whole_seconds > 0)
        goodput.share = goodput.seconds[SF_PROGRESS] / goodput.whole_seconds;
    return goodput;
}
