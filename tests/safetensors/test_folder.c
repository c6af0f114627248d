#include "safetensors/arrange.h"
#include "safetensors/export_folder.h"
#include "safetensors/input.h"
#include "support/faults.h"
#include "support/fixture.h"

#include <errno.h>

#define PIECE(start, at)                                                                           \
    "{\"from\":\"w\",\"start\":[" start ",0,0],\"axes\":[2,1],\"size\":[4,3],\"at\":[" at ",0]}"
/* "a" is w[1].T and w[0].T, one above the other, and "b" is w itself. */
#define PLAN                                                                                       \
    "{\"weights\":{\"model\":{\"a\":{\"shape\":[8,3],\"pieces\":[" PIECE("1", "0") "," PIECE(      \
        "0", "4") "]},\"b\":\"w\"}},\"left_out\":[]}"

static const char *folder_path(void)
{
    static char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/out", location);
    return path;
}

static struct sf_tensor bytes_of(const char *name, const void *data, const int64_t *shape,
                                 uint32_t dimensions)
{
    return (struct sf_tensor){.name = name,
                              .dtype = "uint8",
                              .data = (void *)data,
                              .shape = shape,
                              .dimensions = dimensions,
                              .item_bytes = 1,
                              .device = SF_HOST};
}

/* The weights count up from `first`, and the file's one byte is that too. */
static void save(int64_t step, uint8_t first, const char *file, const char *plan)
{
    uint8_t weights[24];
    for (size_t i = 0; i < sizeof weights; i++)
        weights[i] = (uint8_t)(first + i);
    char values[1024];
    snprintf(values, sizeof values,
             "{\"stillframe\":1,\"state\":{\"model\":{\"w\":{\"$tensor\":0}}},\"pretrained\":[{"
             "\"path\":\"model\",\"key\":\"model\",\"prefix\":\"\",\"files\":{\"%s\":1},"
             "\"plan\":2}]}",
             file);
    struct sf_tensor tensors[] = {bytes_of("model/w", weights, (int64_t[]){2, 3, 4}, 3),
                                  bytes_of("file", &first, (int64_t[]){1}, 1),
                                  bytes_of("plan", plan, (int64_t[]){(int64_t)strlen(plan)}, 1)};
    sf_checkpointer *checkpointer = open_run(2, SF_START_APPEND);
    OK(sf_save(checkpointer, step,
               &(struct sf_state){.tensors = tensors, .tensor_count = 3, .values = values}, NULL));
    OK(sf_close(checkpointer));
}

static sf_status export_step(int64_t step, uint64_t shard_bytes, long failing_call)
{
    struct sf_pretrained model;
    struct sf_wholes wholes = {0};
    struct sf_folder_export export = {
        .model = &model, .wholes = &wholes, .shard_bytes = shard_bytes};
    OK(sf_reader_open(location, &(struct sf_selector){.step = step}, &export.reader));
    json_t *written = json_object();
    sf_status status = sf_pretrained_find(export.reader, NULL, &model);
    if (status == SF_OK)
        status = sf_wholes_gather(export.reader, model.key, &wholes);
    if (status == SF_OK)
        status = sf_arrange(export.reader, &model, &wholes);
    faults_arm(failing_call, FAIL_FROM_THEN_ON, EIO);
    if (status == SF_OK)
        status = sf_export_folder(&export, folder_path(), written);
    bool struck = faults.struck;
    faults_reset();
    faults.struck = struck;
    json_decref(written);
    sf_wholes_free(&wholes);
    sf_pretrained_free(&model);
    sf_reader_close(export.reader);
    return status;
}

static void require_weights(const struct sf_tensor *tensor, int first)
{
    const uint8_t *found = tensor->data;
    for (int i = 0; i < 24; i++) {
        int turned = (1 - i / 12) * 12 + i % 3 * 4 + i / 3 % 4;
        REQUIRE(found[i] == first + (strcmp(tensor->name, "a") == 0 ? turned : i));
    }
}

/* Returns the config's byte, which all weights must agree with; or 0 if no weights are found. */
static int loaded_model(void)
{
    struct sf_input input;
    sf_status status = sf_input_open(folder_path(), &input);
    REQUIRE(status == SF_OK ? input.other_count == 1 && input.tensor_count == 2
                            : status == SF_NOT_FOUND && input.file_count == 0);
    int first = status == SF_OK ? *input.others->bytes : 0;
    for (size_t i = 0; i < input.file_count; i++)
        for (size_t j = 0; j < input.files[i].header.tensor_count; j++)
            require_weights(&input.files[i].header.tensors[j].tensor, first);
    sf_input_close(&input);
    return first;
}

TEST(a_stop_at_any_call_leaves_the_old_model_or_the_new_or_none)
{
    static const uint64_t sizes[][2] = {{24, 24}, {24, 48}, {48, 24}};
    save(1, 1, SF_CONFIG_FILE, PLAN);
    save(2, 101, SF_CONFIG_FILE, PLAN);
    for (size_t i = 0; i < SF_COUNT(sizes); i++) {
        size_t seen[102] = {0};
        for (long call = 1; call == 1 || faults.struck; call++) {
            faults_reset();
            OK(export_step(1, sizes[i][0], 0));
            sf_status status = export_step(2, sizes[i][1], call);
            bool struck = faults.struck;
            int first = loaded_model();
            REQUIRE(status != SF_OK || first == 101);
            seen[first]++;
            faults.struck = struck;
        }
        REQUIRE(seen[0] > 0 && seen[1] > 0 && seen[101] > 0);
    }
}

TEST(no_stored_name_leaves_the_folder)
{
    static const char *const names[] = {"../escaped", "a/../../escaped", "",      ".git/config",
                                        "a//b",       "a/b/c/d",         "a\\nb", "a/"};
    for (size_t i = 0; i < SF_COUNT(names); i++) {
        char plan[256];
        snprintf(plan, sizeof plan, "{\"weights\":{\"%s\":{\"b\":\"w\"}}}", names[i]);
        save(1, 1, names[i], PLAN);
        FAILS(export_step(1, 24, 0), SF_DAMAGED, "which no model has");
        save(2, 1, SF_CONFIG_FILE, plan);
        FAILS(export_step(2, 24, 0), SF_DAMAGED, "malformed");
        REQUIRE(count_files("escaped") + count_files("out") == 0);
        clear_location();
    }
    char link[PATH_MAX + 32];
    save(1, 1, "linked/escaped", PLAN);
    put_file("out/own", "");
    snprintf(link, sizeof link, "%s/linked", folder_path());
    REQUIRE(symlink("..", link) == 0);
    FAILS(export_step(1, 24, 0), SF_INVALID, "must be a folder");
    REQUIRE(count_files("escaped") == 0);
}

/* Under the sanitizers, this also shows that no such plan reads or writes out of bounds. */
TEST(a_plan_with_any_number_changed_is_refused)
{
    static const char *const numbers[] = {"-2", "5", "9223372036854775807", "[]"};
    for (const char *plan = PLAN, *at = plan; (at = strpbrk(at, "0123456789")); at++)
        for (size_t i = 0; i < SF_COUNT(numbers); i++) {
            char changed[sizeof PLAN + 32];
            snprintf(changed, sizeof changed, "%.*s%s%s", (int)(at - plan), plan, numbers[i],
                     at + 1);
            save(1, 1, SF_CONFIG_FILE, changed);
            REQUIRE(export_step(1, 24, 0) != SF_OK && count_files("out") == 0);
            clear_location();
        }
}

TEST(a_tensor_that_the_plan_does_not_know_is_not_dropped)
{
    save(1, 1, SF_CONFIG_FILE, "{\"weights\":{}}");
    FAILS(export_step(1, 24, 0), SF_MISMATCH, "lacks w");
    save(2, 1, SF_CONFIG_FILE, "{\"weights\":{\"model\":{\"b\":\"v\"}}}");
    FAILS(export_step(2, 24, 0), SF_MISMATCH, "needs v");
}

MAIN(ENTRY(a_stop_at_any_call_leaves_the_old_model_or_the_new_or_none),
     ENTRY(no_stored_name_leaves_the_folder), ENTRY(a_plan_with_any_number_changed_is_refused),
     ENTRY(a_tensor_that_the_plan_does_not_know_is_not_dropped))
