/* A resume starts to read before it is told where the bytes go. */
#include "store/read_ahead.h"
#include "support/faults.h"
#include "support/fixture.h"

#define WINDOW_BYTES SF_READ_AHEAD_WINDOW_BYTES
#define WEIGHT_BYTES (4 * WINDOW_BYTES + 12345)
enum { WEIGHT = 4 };

static struct model model;

static sf_checkpointer *save_steps(int64_t count)
{
    faults_reset();
    faults.no_uring = true;
    model_init(&model, WEIGHT_BYTES);
    sf_checkpointer *checkpointer = open_run(0, SF_START_RESUME);
    for (int64_t step = 1; step <= count; step++)
        OK(save_step(checkpointer, &model, step, NULL));
    memset(model.tensors[WEIGHT].data, 0, WEIGHT_BYTES);
    faults.read_bytes = 0;
    return checkpointer;
}

static void await_first_window(void)
{
    for (double deadline = sf_now_seconds() + 60; faults.read_bytes < WINDOW_BYTES; sf_sleep(0.001))
        REQUIRE(sf_now_seconds() < deadline);
}

static sf_status read_weight(sf_reader *reader, uint64_t bytes)
{
    struct sf_target target = {.buffer = sf_reader_contents(reader)->tensors[WEIGHT].buffer,
                               .size_bytes = bytes,
                               .data = model.tensors[WEIGHT].data,
                               .device = SF_HOST};
    return sf_reader_read(reader, &target, 1);
}

static void finish(sf_checkpointer *checkpointer, sf_reader *reader)
{
    sf_reader_close(reader);
    OK(sf_close(checkpointer));
    model_free(&model);
    faults_reset();
}

TEST(what_was_read_ahead_is_not_read_again_even_after_a_peek)
{
    sf_checkpointer *checkpointer = save_steps(1);
    sf_reader *reader;
    OK(sf_resume_reader(checkpointer, NULL, &reader));
    await_first_window();
    OK(read_weight(reader, 100));
    faults.read_bytes = 0;
    OK(read_weight(reader, WEIGHT_BYTES));
    REQUIRE(model_is(&model, 1));
    assert_in_range(faults.read_bytes, WEIGHT_BYTES - WINDOW_BYTES,
                    WEIGHT_BYTES - WINDOW_BYTES + SF_MIB);
    finish(checkpointer, reader);
}

TEST(damage_in_what_was_read_ahead_is_found_and_the_snapshot_before_stands_in)
{
    sf_checkpointer *checkpointer = save_steps(2);
    flip_bit(file_path(".data", 1), 8 * SF_MIB);
    sf_reader *reader;
    OK(sf_resume_reader(checkpointer, NULL, &reader));
    await_first_window();
    FAILS(read_weight(reader, WEIGHT_BYTES), SF_DAMAGED, "does not match its digest");
    OK(sf_reader_fall_back(reader));
    OK(read_weight(reader, WEIGHT_BYTES));
    uint8_t *weight = sf_duplicate(model.tensors[WEIGHT].data, WEIGHT_BYTES, 1);
    model_set(&model, 1);
    REQUIRE(memcmp(weight, model.tensors[WEIGHT].data, WEIGHT_BYTES) == 0);
    free(weight);
    finish(checkpointer, reader);
}

TEST(a_failure_in_reading_ahead_costs_only_that_read)
{
    sf_checkpointer *checkpointer = save_steps(1);
    struct sf_volume *volume;
    struct sf_segment *segment;
    char name[SF_SEGMENT_NAME_BYTES];
    snprintf(name, sizeof name, "%s", strrchr(file_path(".data", 0), '/') + 1);
    *strrchr(name, '.') = '\0';
    OK(sf_volume_open(location, SF_VOLUME_EXISTING, &volume));
    OK(volume->ops->open(volume, name, &segment));
    faults_arm(1, FAIL_ONCE, EIO);
    struct sf_read_ahead *ahead = sf_read_ahead_start(&segment, 1, WINDOW_BYTES);
    while (!faults.struck)
        sf_sleep(0.001);
    struct sf_io io = {.data = model.tensors[WEIGHT].data, .size = SF_MIB};
    assert_int_equal(sf_read_ahead_take(ahead, segment, &io), 0);
    sf_read_ahead_close(ahead);
    sf_segment_close(segment);
    sf_volume_close(volume);
    finish(checkpointer, NULL);
}

MAIN(ENTRY(what_was_read_ahead_is_not_read_again_even_after_a_peek),
     ENTRY(damage_in_what_was_read_ahead_is_found_and_the_snapshot_before_stands_in),
     ENTRY(a_failure_in_reading_ahead_costs_only_that_read))
