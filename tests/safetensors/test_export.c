#include "safetensors/export.h"
#include "safetensors/input.h"
#include "support/faults.h"
#include "support/fixture.h"

#include <errno.h>

enum { DIMENSIONS = 3, POOL_ITEMS = 1 << 16, VIEWS = 24 };

static uint16_t pool[POOL_ITEMS];

static const char *output_path(void)
{
    static char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/out.safetensors", location);
    return path;
}

static void save(const struct sf_tensor *tensors, size_t count, const char *values)
{
    sf_checkpointer *checkpointer = open_run(1, SF_START_APPEND);
    OK(sf_save(checkpointer, 1,
               &(struct sf_state){.tensors = tensors, .tensor_count = count, .values = values},
               NULL));
    OK(sf_close(checkpointer));
}

static sf_status export_with(const char *key, uint64_t window_bytes, long failing_call)
{
    sf_reader *reader;
    OK(sf_reader_open(location, NULL, &reader));
    struct sf_wholes wholes;
    sf_status status = sf_wholes_gather(reader, key, &wholes);
    faults_arm(failing_call, FAIL_ONCE, EIO);
    if (status == SF_OK)
        status =
            sf_export_write(reader, &wholes, output_path(), window_bytes, (struct sf_progress){0});
    faults.countdown = 0;
    sf_wholes_free(&wholes);
    sf_reader_close(reader);
    return status;
}

static struct sf_tensor view_of(const char *name, size_t start, const int64_t *shape,
                                const int64_t *strides)
{
    return (struct sf_tensor){.name = name,
                              .dtype = "uint16",
                              .data = pool + start,
                              .shape = shape,
                              .strides = strides,
                              .dimensions = DIMENSIONS,
                              .item_bytes = sizeof *pool,
                              .device = SF_HOST};
}

static void require_same(const struct sf_tensor *exported, const struct sf_tensor *view)
{
    const uint16_t *found = exported->data, *items = view->data;
    const int64_t *shape = view->shape, *strides = view->strides;
    assert_memory_equal(exported->shape, shape, DIMENSIONS * sizeof *shape);
    for (int64_t i = 0; i < shape[0]; i++)
        for (int64_t j = 0; j < shape[1]; j++)
            for (int64_t k = 0; k < shape[2]; k++)
                REQUIRE(*found++ == items[i * strides[0] + j * strides[1] + k * strides[2]]);
}

TEST(views_of_any_strides_come_out_row_major_through_any_window)
{
    uint64_t seed = 1;
    fill_random((uint8_t *)pool, sizeof pool, seed);
    for (size_t round = 0; round < rounds(4); round++) {
        struct sf_tensor views[VIEWS];
        struct sf_short_text names[VIEWS];
        int64_t shapes[VIEWS][DIMENSIONS], strides[VIEWS][DIMENSIONS];
        for (size_t i = 0; i < VIEWS; i++) {
            /* Dense in some order, but for a gap or a repeat here and there. */
            int64_t stride = 1;
            for (size_t j = 0; j < DIMENSIONS; j++) {
                size_t at = (i + (i % 2 ? j : DIMENSIONS - j)) % DIMENSIONS;
                shapes[i][at] = 1 + (int64_t)(next_random(&seed) % 14);
                strides[i][at] = stride * (int64_t)((next_random(&seed) % 6 + 3) / 4);
                stride = (int64_t)sf_max((uint64_t)(strides[i][at] * shapes[i][at]), 1);
            }
            snprintf(names[i].text, sizeof names[i].text, "model/%zu", i);
            views[i] = view_of(names[i].text, i * 1000, shapes[i], strides[i]);
        }
        /* This one is too large for the output's buffer, so it is written in several passes. */
        views[0] = view_of(names[0].text, 0, (int64_t[]){30, 50, 100}, (int64_t[]){0, 1, 50});
        clear_location();
        save(views, VIEWS, NULL);
        OK(export_with(NULL, (uint64_t)301 << round % 4 * 2, 0));
        struct sf_input input;
        OK(sf_input_open(output_path(), &input));
        REQUIRE(input.tensor_count == VIEWS);
        for (size_t i = 0; i < VIEWS; i++) {
            const struct sf_tensor *exported = &input.files->header.tensors[i].tensor;
            assert_string_equal(exported->name, views[i].name + strlen("model/"));
            require_same(exported, &views[i]);
        }
        sf_input_close(&input);
    }
}

TEST(a_failure_at_any_call_leaves_the_old_file_or_the_new_and_nothing_else)
{
    struct sf_tensor view = view_of("w", 0, (int64_t[]){4, 5, 6}, (int64_t[]){1, 4, 20});
    save(&view, 1, NULL);
    size_t kept = 0;
    for (long call = 1; call == 1 || faults.struck; call++) {
        faults_reset();
        write_text(output_path(), "old");
        sf_status status = export_with("", 100, call);
        struct sf_input input;
        if (sf_input_open(output_path(), &input) == SF_OK) {
            require_same(&input.files->header.tensors->tensor, &view);
        } else {
            REQUIRE(status != SF_OK && input.files->facts.st_size == 3);
            kept++;
        }
        sf_input_close(&input);
        REQUIRE(count_files(".part") == 0);
    }
    REQUIRE(kept >= 4);
}

TEST(a_shard_is_not_passed_off_as_the_whole_tensor)
{
    struct sf_tensor shard = view_of("w", 0, (int64_t[]){1, 2, 3}, NULL);
    shard.global_shape = (int64_t[]){2, 2, 3};
    shard.global_offset = (int64_t[]){1, 0, 0};
    save(&shard, 1, NULL);
    FAILS(export_with(NULL, 100, 0), SF_MISMATCH, "do not make up the whole");
}

TEST(the_boxes_of_one_rank_are_joined)
{
    fill_random((uint8_t *)pool, sizeof pool, 1);
    const int64_t shape[] = {3, 2, 3};
    struct sf_tensor boxes[] = {view_of("w", 0, (int64_t[]){1, 2, 3}, NULL),
                                view_of("w", 6, (int64_t[]){2, 2, 3}, NULL)};
    boxes[0].global_shape = boxes[1].global_shape = shape;
    boxes[0].global_offset = (int64_t[]){0, 0, 0};
    boxes[1].global_offset = (int64_t[]){1, 0, 0};
    save(boxes, 2, "{\"stillframe\":1,\"state\":{\"w\":{\"$boxes\":0,\"count\":2}}}");
    OK(export_with(NULL, 100, 0));
    struct sf_input input;
    OK(sf_input_open(output_path(), &input));
    struct sf_tensor whole = view_of("w", 0, shape, (int64_t[]){6, 3, 1});
    require_same(&input.files->header.tensors->tensor, &whole);
    sf_input_close(&input);
}

TEST(values_that_point_outside_the_tensors_are_damage)
{
    static const char *const states[] = {"{\"$tensor\":1}",
                                         "{\"$tensor\":-1}",
                                         "{\"$tensor\":\"0\"}",
                                         "{\"$tensors\":0}",
                                         "{\"$tensors\":0,\"keys\":[1,2]}",
                                         "{\"$tensors\":0,\"keys\":[1],\"inner\":[1,2]}",
                                         "{\"$dict\":[[{\"$tensor\":0}]]}",
                                         "{\"$boxes\":0,\"count\":2}",
                                         "{\"$boxes\":0}",
                                         "{"};
    struct sf_tensor view = view_of("w", 0, (int64_t[]){1, 2, 3}, NULL);
    for (size_t i = 0; i < SF_COUNT(states); i++) {
        char values[256];
        snprintf(values, sizeof values, "{\"stillframe\":1,\"state\":%s}", states[i]);
        save(&view, 1, values);
        FAILS(export_with(NULL, 100, 0), SF_DAMAGED, "malformed");
    }
}

MAIN(ENTRY(views_of_any_strides_come_out_row_major_through_any_window),
     ENTRY(a_failure_at_any_call_leaves_the_old_file_or_the_new_and_nothing_else),
     ENTRY(a_shard_is_not_passed_off_as_the_whole_tensor), ENTRY(the_boxes_of_one_rank_are_joined),
     ENTRY(values_that_point_outside_the_tensors_are_damage))
