#include "plan/plan.h"
#include "store/catalog.h"
#include "support/fixture.h"
#include "volume/record.h"

TEST(names_come_back_and_near_misses_are_not_ours)
{
    uint64_t seed = 1;
    for (int round = 0; round < 1000; round++) {
        struct sf_name name = {.kind = SF_KIND_DATA};
        struct sf_name parsed;
        name.id.step = (int64_t)(next_random(&seed) >> (1 + round % 63));
        name.id.attempt = (uint32_t)next_random(&seed) >> round % 32;
        name.id.sequence = name.rank = (uint32_t)next_random(&seed);
        name.id.nonce = name.part = (uint32_t)next_random(&seed) >> round % 32;
        REQUIRE(sf_name_parse(sf_name_format(&name).text, &parsed));
        assert_int_equal(sf_name_order(&name, &parsed), 0);
    }
    static const char *const strangers[] = {"",
                                            "s",
                                            "step-",
                                            "attempt-",
                                            "attempt-01",
                                            "attempt--1",
                                            "attempt-4294967296",
                                            "committed-1 copy",
                                            "step-10.1-1-0000000a.commit",
                                            "step-0000000010.1-1-0000000A.commit",
                                            "step-0000000010.1-1-0000000a.commit.bak",
                                            "step-0000000010.1-1-0000000a.0.data"};
    for (size_t i = 0; i < SF_COUNT(strangers); i++) {
        struct sf_name parsed;
        REQUIRE(!sf_name_parse(strangers[i], &parsed));
    }
}

/* A few bytes changed, often to extremes, and sometimes the end cut off. */
static uint8_t *mutated(const uint8_t *data, size_t *size, uint64_t *seed)
{
    uint8_t *copy = memcpy(malloc(*size), data, *size);
    for (uint64_t changes = 1 + next_random(seed) % 3; changes > 0; changes--) {
        static const uint8_t extremes[] = {0, 1, 0x7f, 0x80, 0xff, '9', '-', '"'};
        uint64_t selection = next_random(seed);
        copy[next_random(seed) % *size] =
            selection % 2 ? extremes[selection / 2 % 8] : (uint8_t)selection;
    }
    if (next_random(seed) % 8 == 0)
        *size = 1 + next_random(seed) % *size;
    return copy;
}

static void require_sound(const struct sf_manifest *manifest)
{
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const struct sf_stored_tensor *stored = &manifest->tensors[i];
        unsigned __int128 end = stored->tensor.item_bytes;
        bool empty = false;
        for (uint32_t j = 0; j < stored->tensor.dimensions; j++) {
            empty |= stored->tensor.shape[j] == 0;
            end += (unsigned __int128)(stored->tensor.shape[j] - 1) *
                   (uint64_t)stored->tensor.strides[j] * stored->tensor.item_bytes;
        }
        REQUIRE(empty || stored->offset_bytes + end <= manifest->buffer_bytes[stored->buffer]);
    }
    for (size_t i = 0; i < manifest->chunk_count; i++)
        REQUIRE(manifest->chunk_segments[i] < manifest->segment_count);
}

TEST(a_mutated_manifest_is_refused_or_points_only_inside_itself)
{
    struct model model;
    model_init(&model, 3 * SF_MIB);
    model.tensors[1].global_shape = (int64_t[]){1000};
    model.tensors[1].global_offset = (int64_t[]){602};
    const struct sf_plan *plan;
    OK(sf_plan_build(&model.state, &(struct sf_planning){.staging_limit = SF_AUTO}, &plan));
    struct sf_encoder out = {0};
    OK(sf_manifest_encode(&plan->manifest, &out));

    struct sf_manifest manifest;
    OK(sf_manifest_decode("m", memcpy(malloc(out.size), out.data, out.size), out.size, &manifest));
    REQUIRE(manifest.tensors[1].tensor.global_offset[0] == 602 && manifest.chunk_count == 6);
    sf_manifest_free(&manifest);

    uint64_t seed = 2;
    size_t refused = 0;
    for (size_t round = 0; round < rounds(50000); round++) {
        size_t size = out.size;
        uint8_t *data = mutated(out.data, &size, &seed);
        if (sf_manifest_decode("m", data, size, &manifest) == SF_OK)
            require_sound(&manifest);
        else
            refused++;
        sf_manifest_free(&manifest);
    }
    REQUIRE(refused > rounds(50000) / 4);
    free(out.data);
    sf_plan_release(plan);
    model_free(&model);
}

TEST(a_mutated_commit_is_refused_or_names_only_its_own_past)
{
    struct model model;
    model_init(&model, 1);
    for (int attempt = 0; attempt < 2; attempt++) {
        sf_checkpointer *checkpointer = open_run(1, SF_START_FRESH);
        OK(save_step(checkpointer, &model, 1, "best"));
        OK(sf_close(checkpointer));
    }
    struct sf_catalog catalog;
    OK(sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
    struct sf_volume *volume = catalog.volume;
    struct sf_id id = catalog.snapshots[1].id;
    struct sf_name_text name = sf_name_of(SF_KIND_COMMIT, id);
    uint8_t *text;
    size_t text_size;
    OK(sf_record_read(volume, name.text, SF_MIB, &text, &text_size));

    uint64_t seed = 3;
    for (size_t round = 0; round < rounds(500); round++) {
        size_t size = text_size;
        uint8_t *data = mutated(text, &size, &seed);
        OK(volume->ops->remove(volume, name.text, true));
        OK(sf_record_write(volume, name.text, data, size));
        free(data);
        struct sf_commit *commit = NULL;
        sf_status status = sf_commit_read(volume, id, &commit);
        REQUIRE(status == SF_OK || status == SF_DAMAGED);
        REQUIRE(!commit || (sf_id_order(commit->manifests[0].name.id, id) <= 0 &&
                            !sf_commit_abandons(commit, id)));
        sf_commit_free(commit);
    }
    free(text);
    sf_catalog_close(&catalog);
    model_free(&model);
}

MAIN(ENTRY(names_come_back_and_near_misses_are_not_ours),
     ENTRY(a_mutated_manifest_is_refused_or_points_only_inside_itself),
     ENTRY(a_mutated_commit_is_refused_or_names_only_its_own_past))
