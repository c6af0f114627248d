/* What a flush concludes from the store. tests/python/e2e has whole flushes. */
#include "shm/flushing.h"
#include "support/fixture.h"

#include <math.h>

TEST(a_later_snapshot_that_has_diverged_does_not_stand_in_for_a_failed_flush)
{
    float value;
    struct sf_tensor tensor = {.name = "weight",
                               .dtype = "float32",
                               .data = &value,
                               .item_bytes = sizeof value,
                               .device = SF_HOST,
                               .flags = SF_TENSOR_TRAINED};
    sf_checkpointer *checkpointer = open_run(0, SF_START_RESUME);
    for (int64_t step = 1; step <= 2; step++) {
        value = step == 1 ? 1 : NAN;
        OK(sf_save(checkpointer, step, &(struct sf_state){.tensors = &tensor, .tensor_count = 1},
                   NULL));
    }
    OK(sf_close(checkpointer));

    static struct sf_flushing flushing;
    struct sf_catalog *store = &flushing.attempt.catalog;
    OK(sf_catalog_open(store, location, SF_VOLUME_EXISTING));
    REQUIRE(store->snapshot_count == 2);
    REQUIRE(sf_flush_is_overtaken(&flushing, store->snapshots[0].id));
    REQUIRE(!sf_flush_is_overtaken(&flushing, store->snapshots[1].id));
    sf_catalog_close(store);
}

MAIN(ENTRY(a_later_snapshot_that_has_diverged_does_not_stand_in_for_a_failed_flush))
