#include "supervisor/restart_policy.h"

/* By the number of tries in a row that got no further. One more, and it gives up. */
static const double delays_seconds[] = {0, 1, 4};

/* A job that has never stepped is most likely wrong, and not unlucky. */
enum { TRIES_WITHOUT_ANY_STEP = 2 };

void sf_ledger_init(struct sf_ledger *ledger, double now)
{
    *ledger = (struct sf_ledger){.first.step = -1, .latest.step = -1, .fallen = {-1, now}};
    for (size_t i = 0; i < SF_SEATS; i++)
        ledger->best[i] = -1;
}

void sf_ledger_note_step(struct sf_ledger *ledger, const struct sf_seat *seats, double now)
{
    size_t lead = ledger->lead;
    for (size_t i = 0; i < SF_SEATS; i++)
        if (seats[i].beats > seats[lead].beats)
            lead = i;
    int64_t step = seats[lead].step;
    if (step < 0)
        return;
    ledger->lead = lead;
    ledger->latest = (struct sf_mark){step, now};
    if (ledger->first.step < 0 || step < ledger->first.step)
        ledger->first = ledger->latest;
}

int64_t sf_ledger_best(const struct sf_ledger *ledger)
{
    int64_t best = -1;
    for (size_t i = 0; i < SF_SEATS; i++)
        if (ledger->best[i] > best)
            best = ledger->best[i];
    return best;
}

void sf_ledger_note_failure(struct sf_ledger *ledger, const struct sf_seat *seats)
{
    int64_t best_of_all = sf_ledger_best(ledger);
    bool further = false;
    for (size_t i = 0; i < SF_SEATS; i++) {
        int64_t step = seats[i].step;
        if (seats[i].beats == 0 || step <= ledger->best[i])
            continue;
        /*
         * A script's second stage counts its own steps. But a new seat must beat all others, or a
         * job that names a new location at each start would seem to advance for ever.
         */
        further |= ledger->best[i] >= 0 || step > best_of_all;
        ledger->best[i] = step;
    }
    ledger->vain_tries = further ? 0 : ledger->vain_tries + 1;

    struct sf_mark first = ledger->first, latest = ledger->latest;
    if (latest.step > first.step)
        ledger->seconds_per_step = (latest.at - first.at) / (double)(latest.step - first.step);
    if (latest.step >= 0) {
        ledger->fallen = latest;
        ledger->fallen_lead = ledger->lead;
    }
    ledger->first.step = ledger->latest.step = -1;
}

bool sf_ledger_plan_restart(const struct sf_ledger *ledger, double *delay_seconds)
{
    size_t most = sf_ledger_best(ledger) < 0 ? TRIES_WITHOUT_ANY_STEP : SF_COUNT(delays_seconds);
    if (ledger->vain_tries >= most)
        return false;
    *delay_seconds = delays_seconds[ledger->vain_tries];
    return true;
}

bool sf_ledger_find_resumption(const struct sf_ledger *ledger, const struct sf_seat *seats,
                               double now, struct sf_resumption *resumption)
{
    const struct sf_seat *seat = &seats[ledger->fallen_lead];
    if (seat->resumed_step < 0 && ledger->latest.step >= 0)
        seat = &seats[ledger->lead];
    int64_t step = seat->resumed_step;
    if (step < 0)
        return false;
    int64_t lost = ledger->fallen.step > step ? ledger->fallen.step - step : 0;
    *resumption = (struct sf_resumption){.step = step,
                                         .lost_steps = lost,
                                         .lost_seconds = now - ledger->fallen.at +
                                                         (double)lost * ledger->seconds_per_step,
                                         .from_memory = seat->from_memory};
    return true;
}
