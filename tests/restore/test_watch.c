#include "support/fixture.h"

struct seen {
    size_t calls, refuse_from;
    uint64_t done_bytes, total_bytes;
};

static bool watch(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    struct seen *seen = context;
    REQUIRE(done_bytes >= seen->done_bytes && done_bytes <= total_bytes);
    seen->done_bytes = done_bytes;
    seen->total_bytes = total_bytes;
    return seen->calls++ < seen->refuse_from;
}

TEST(a_watcher_sees_a_restore_through_or_cancels_it)
{
    struct model model;
    model_init(&model, 20 * SF_MIB);
    sf_checkpointer *checkpointer = open_run(0, SF_START_RESUME);
    OK(save_step(checkpointer, &model, 1, NULL));
    model_set(&model, 2);
    int64_t step;
    struct seen seen;
    sf_watch_reads(watch, &seen);
    for (size_t refuse_from = 0; refuse_from < 2; refuse_from++) {
        seen = (struct seen){.refuse_from = refuse_from};
        FAILS(sf_restore(checkpointer, &model.state, NULL, &step), SF_CANCELLED, "cancelled");
        REQUIRE(seen.calls == refuse_from + 2 && (refuse_from > 0 || model_is(&model, 2)));
        FAILS(sf_save(checkpointer, 3, &model.state, NULL), SF_INVALID, "partly filled");
    }
    seen = (struct seen){.refuse_from = SIZE_MAX};
    OK(sf_restore(checkpointer, &model.state, NULL, &step));
    sf_watch_reads(NULL, NULL);
    REQUIRE(model_is(&model, 1) && seen.done_bytes == seen.total_bytes);
    REQUIRE(seen.total_bytes >= 20 * SF_MIB && seen.total_bytes < 21 * SF_MIB);
    OK(sf_close(checkpointer));
    model_free(&model);
}

TEST(a_cancel_between_snapshots_harms_none)
{
    struct model model;
    model_init(&model, 5000);
    sf_checkpointer *checkpointer = open_run(0, SF_START_RESUME);
    OK(sf_cancel(checkpointer));
    OK(save_step(checkpointer, &model, 1, NULL));
    OK(sf_cancel(checkpointer));
    OK(sf_close(checkpointer));
    REQUIRE(restored_step(&model) == 1);
    model_free(&model);
}

MAIN(ENTRY(a_watcher_sees_a_restore_through_or_cancels_it),
     ENTRY(a_cancel_between_snapshots_harms_none))
