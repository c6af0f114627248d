#include "support/fixture.h"

#include <pthread.h>

TEST(a_state_that_differs_is_refused_before_anything_is_overwritten)
{
    struct model model;
    model_init(&model, 5000);
    sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
    OK(save_step(checkpointer, &model, 1, NULL));
    model_set(&model, 2);
    struct sf_tensor tensors[MODEL_TENSORS];
    struct sf_state state = {.tensors = tensors, .tensor_count = MODEL_TENSORS};
    int64_t step;

    memcpy(tensors, model.tensors, sizeof tensors);
    tensors[0].name = "count";
    tensors[1].shape = (int64_t[]){300};
    tensors[3].strides = (int64_t[]){0};
    FAILS(sf_restore(checkpointer, &state, NULL, &step), SF_MISMATCH,
          "\n  count: is not in the snapshot"
          "\n  bias: is uint8[300] here, and uint8[301] in the snapshot"
          "\n  norm: has gaps, or other strides than in the snapshot"
          "\n  step: is only in the snapshot");
    memcpy(tensors, model.tensors, sizeof tensors);
    tensors[3].data = tensors[4].data;
    FAILS(sf_restore(checkpointer, &state, NULL, &step), SF_MISMATCH, "share memory here");
    REQUIRE(model_is(&model, 2));
    OK(sf_close(checkpointer));
    model_free(&model);
}

TEST(what_a_failed_restore_left_is_never_saved)
{
    struct model model;
    model_init(&model, 5000);
    sf_checkpointer *checkpointer = open_run(0, SF_START_RESUME);
    OK(save_step(checkpointer, &model, 1, NULL));
    flip_bit(file_path("data", 0), 0);
    OK(save_step(checkpointer, &model, 2, NULL));
    int64_t step;
    FAILS(sf_restore(checkpointer, &model.state, &(struct sf_selector){.step = 1}, &step),
          SF_DAMAGED, "step 1");
    FAILS(sf_save(checkpointer, 3, &model.state, NULL), SF_INVALID, "partly filled");
    OK(sf_restore(checkpointer, &model.state, NULL, &step));
    OK(save_step(checkpointer, &model, 3, NULL));
    OK(sf_close(checkpointer));
    model_free(&model);
}

TEST(random_overlapping_views_are_stored_once_and_come_back)
{
    enum { VIEWS = 12, ARENA_BYTES = 6000000 };
    static uint8_t saved[ARENA_BYTES], restored[ARENA_BYTES], expected[ARENA_BYTES];
    for (uint64_t round = 0; round < rounds(10); round++) {
        uint64_t seed = round;
        fill_random(saved, ARENA_BYTES, round);
        memset(restored, 0, ARENA_BYTES);
        memset(expected, 0, ARENA_BYTES);
        struct sf_tensor views[VIEWS];
        int64_t sizes[VIEWS];
        char names[VIEWS][2] = {{0}};
        for (size_t i = 0; i < VIEWS; i++) {
            size_t size = next_random(&seed) % (ARENA_BYTES >> (1 + next_random(&seed) % 8));
            size_t start = next_random(&seed) % (ARENA_BYTES - size);
            memcpy(expected + start, saved + start, size);
            sizes[i] = (int64_t)size;
            names[i][0] = (char)('a' + i);
            views[i] =
                (struct sf_tensor){names[i],        "uint8",         saved + start,    &sizes[i],
                                   .dimensions = 1, .item_bytes = 1, .device = SF_HOST};
        }
        struct sf_state state = {.tensors = views, .tensor_count = VIEWS};
        sf_checkpointer *checkpointer = open_run(1, SF_START_APPEND);
        OK(sf_save(checkpointer, 1, &state, NULL));
        for (size_t i = 0; i < VIEWS; i++)
            views[i].data = restored + ((uint8_t *)views[i].data - saved);
        int64_t step;
        OK(sf_restore(checkpointer, &state, NULL, &step));
        REQUIRE(memcmp(restored, expected, ARENA_BYTES) == 0);

        for (size_t i = 0; i < VIEWS; i++)
            memset(views[i].data, 1, (size_t)sizes[i]);
        uint64_t covered = 0;
        for (const uint8_t *at = restored; at < restored + ARENA_BYTES;) {
            size_t run = strnlen((const char *)at, (size_t)(restored + ARENA_BYTES - at));
            covered += run;
            at += run;
            const uint8_t *next = memchr(at, 1, (size_t)(restored + ARENA_BYTES - at));
            at = next ? next : restored + ARENA_BYTES;
        }
        struct sf_stats stats = {.size = sizeof stats};
        sf_get_stats(checkpointer, &stats);
        assert_int_equal(stats.state_bytes, covered);
        OK(sf_close(checkpointer));
    }
}

TEST(wrong_arguments_are_refused_and_the_checkpointer_lives_on)
{
    sf_checkpointer *checkpointer;
    FAILS(sf_open(location, &(struct sf_options){0}, &checkpointer), SF_INVALID, "DEFAULT");
    FAILS(sf_open("hdfs://host/run", NULL, &checkpointer), SF_UNSUPPORTED, "no such kind");
    checkpointer = open_run(1, SF_START_RESUME);
    struct model model;
    model_init(&model, 10);
    FAILS(sf_take(checkpointer, &model.state, NULL), SF_INVALID, "sf_due");
    FAILS(save_step(checkpointer, &model, -1, NULL), SF_INVALID, "comes before");
    FAILS(save_step(checkpointer, &model, 1, "two\nlines"), SF_INVALID, "control characters");
    model.state.extra = "1,2";
    FAILS(save_step(checkpointer, &model, 1, NULL), SF_INVALID, "extra is not valid JSON");
    model.state.extra = NULL;
    model.sizes[1] = INT64_MAX;
    FAILS(sf_save(checkpointer, 1, &model.state, NULL), SF_INVALID, "(bias): it is larger than");
    model.sizes[1] = 1;
    model.tensors[1].device = SF_MAX_DEVICES - 1;
    REQUIRE(save_step(checkpointer, &model, 1, NULL) == SF_DEVICE);
    model.tensors[1].device = SF_HOST;
    OK(save_step(checkpointer, &model, 1, NULL));

    sf_reader *reader;
    OK(sf_reader_open(location, NULL, &reader));
    struct sf_target target = {.offset_bytes = UINT64_MAX, .size_bytes = 2, .data = &target};
    FAILS(sf_reader_read(reader, &target, 1), SF_INVALID, "outside the snapshot");
    FAILS(sf_reader_fall_back(reader), SF_INVALID, "no damage");
    sf_reader_close(reader);
    OK(sf_close(checkpointer));
    model_free(&model);
}

static void *save_many(void *checkpointer)
{
    struct model model;
    model_init(&model, 1000);
    sf_status status = SF_OK;
    for (int64_t step = 1; step <= 150 && status == SF_OK; step++)
        status = save_step(checkpointer, &model, step, NULL);
    model_free(&model);
    return status == SF_OK ? checkpointer : NULL;
}

TEST(reading_beside_a_job_that_prunes_always_gets_a_whole_snapshot)
{
    sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
    pthread_t job;
    REQUIRE(pthread_create(&job, NULL, save_many, checkpointer) == 0);
    struct model model;
    model_init(&model, 1000);
    struct sf_stats stats = {.size = sizeof stats};
    do {
        sf_get_stats(checkpointer, &stats);
        REQUIRE(restored_step(&model) >= stats.durable_step && !strchr(listing(), '!'));
        assert_int_equal(take_warnings("damaged"), 0);
    } while (stats.committed < 150 && stats.failed == 0);
    void *result;
    REQUIRE(pthread_join(job, &result) == 0 && result);
    OK(sf_close(checkpointer));
    model_free(&model);
}

static double stalled_by_later_saves(uint64_t staging_bytes)
{
    struct model model;
    struct sf_options options = SF_OPTIONS_DEFAULT;
    struct sf_stats first = {.size = sizeof first}, last = first;
    sf_checkpointer *checkpointer;
    model_init(&model, 7 * SF_MIB);
    options.staging_bytes = staging_bytes;
    clear_location();
    OK(sf_open(location, &options, &checkpointer));
    for (int64_t step = 1; step <= 6; step++) {
        OK(save_step(checkpointer, &model, step, NULL));
        sf_get_stats(checkpointer, step == 1 ? &first : &last);
    }
    OK(sf_close(checkpointer));
    model_free(&model);
    return last.stalled_seconds - first.stalled_seconds;
}

TEST(only_waiting_for_staging_memory_is_a_stall_and_copying_into_it_is_none)
{
    REQUIRE(stalled_by_later_saves(SF_AUTO) == 0);
    REQUIRE(stalled_by_later_saves(2 * SF_MIB) > 0);
}

TEST(options_of_the_size_that_an_earlier_release_had_are_taken)
{
    sf_checkpointer *checkpointer;
    struct sf_options defaults = SF_OPTIONS_DEFAULT;
    defaults.size = offsetof(struct sf_options, address);
    void *earlier = sf_duplicate(&defaults, 1, defaults.size);
    OK(sf_open(location, earlier, &checkpointer));
    OK(sf_close(checkpointer));
    free(earlier);
}

MAIN(ENTRY(options_of_the_size_that_an_earlier_release_had_are_taken),
     ENTRY(only_waiting_for_staging_memory_is_a_stall_and_copying_into_it_is_none),
     ENTRY(a_state_that_differs_is_refused_before_anything_is_overwritten),
     ENTRY(what_a_failed_restore_left_is_never_saved),
     ENTRY(random_overlapping_views_are_stored_once_and_come_back),
     ENTRY(wrong_arguments_are_refused_and_the_checkpointer_lives_on),
     ENTRY(reading_beside_a_job_that_prunes_always_gets_a_whole_snapshot))
