/* The parts are the manifests of ranks 0, 1 and 2. The first is read, and its links followed. */
#include "fuzz/memory_volume.h"
#include "store/peers.h"
#include "store/tensor.h"

enum { RANKS = 3 };

static struct sf_name name_of(enum sf_kind kind, uint32_t rank)
{
    return (struct sf_name){.kind = kind, .rank = rank, .id = {1, 1, 1, 1}};
}

static void require_inside_buffer(const struct sf_manifest *manifest,
                                  const struct sf_stored_tensor *stored)
{
    const struct sf_tensor *tensor = &stored->tensor;
    REQUIRE(stored->buffer < manifest->buffer_count && tensor->dimensions <= SF_MAX_DIMENSIONS);
    REQUIRE(strlen(sf_tensor_format(tensor).text) > 0);
    unsigned __int128 items = 1;
    bool empty = false;
    for (uint32_t i = 0; i < tensor->dimensions; i++) {
        REQUIRE(tensor->shape[i] >= 0 && tensor->strides[i] >= 0);
        REQUIRE(!tensor->global_shape ||
                (tensor->global_offset[i] >= 0 &&
                 (__int128)tensor->global_offset[i] + tensor->shape[i] <= tensor->global_shape[i]));
        empty |= tensor->shape[i] == 0;
        items += (unsigned __int128)(tensor->shape[i] - 1) * (uint64_t)tensor->strides[i];
    }
    REQUIRE(stored->span_bytes == (empty ? 0 : items * tensor->item_bytes));
    REQUIRE((unsigned __int128)stored->offset_bytes + stored->span_bytes <=
            manifest->buffer_bytes[stored->buffer]);
}

/* A reader copies a chunk that is not packed without looking at its size. */
static void require_chunks_fill_buffers(const struct sf_manifest *manifest)
{
    size_t number = 0;
    for (size_t i = 0; i < manifest->buffer_count; i++) {
        REQUIRE(manifest->first_chunk[i] == number);
        for (uint64_t at = 0; at < manifest->buffer_bytes[i]; at += SF_CHUNK_BYTES, number++) {
            const struct sf_chunk *chunk = &manifest->chunks[number];
            REQUIRE(manifest->chunk_segments[number] < manifest->segment_count);
            REQUIRE(chunk->stored_bytes > 0 && chunk->stored_bytes <= SF_CHUNK_BYTES);
            REQUIRE(
                chunk->codec == SF_CODEC_FLOAT ||
                (chunk->codec == SF_CODEC_NONE &&
                 chunk->stored_bytes == sf_min(SF_CHUNK_BYTES, manifest->buffer_bytes[i] - at)));
        }
    }
    REQUIRE(number == manifest->chunk_count);
}

/* Only the sum of dimensions may differ, which a writer is free to overstate. */
static void require_round_trip(const struct sf_manifest *manifest, struct sf_decoder in)
{
    struct sf_encoder out = {0};
    OK(sf_manifest_encode(manifest, &out));
    REQUIRE(out.size == in.left);
    size_t sum_at = 3 * sizeof(uint64_t) + manifest->buffer_count * sizeof(uint64_t) +
                    manifest->chunk_count * (sizeof(uint32_t) + SF_CHUNK_ENTRY_BYTES);
    for (size_t i = 0; i < manifest->segment_count; i++)
        sum_at += strlen(sf_name_format(&manifest->segments[i]).text) + 1;
    memcpy(out.data + sum_at, in.at + sum_at, sizeof(uint64_t));
    REQUIRE(same_bytes(view_of(&out), in));
    free(out.data);
}

static bool follow_links(struct sf_manifest *manifest, struct sf_decoder peers)
{
    for (uint32_t rank = 1; rank < RANKS; rank++) {
        struct sf_name name = name_of(SF_KIND_MANIFEST, rank);
        put_record(sf_name_format(&name).text, next_part(&peers));
    }
    struct sf_chunk *before = (struct sf_chunk *)copy_of((struct sf_decoder){
        .at = (uint8_t *)manifest->chunks, .left = manifest->chunk_count * sizeof *before});
    bool resolved = sf_resolve_peers(&memory_volume, manifest) == SF_OK;
    if (resolved) {
        REQUIRE(sf_manifest_data_segments(manifest) == manifest->segment_count);
        for (size_t i = 1; i < manifest->segment_count; i++)
            REQUIRE(sf_name_order(&manifest->segments[0], &manifest->segments[i]) != 0);
        require_chunks_fill_buffers(manifest);
        for (size_t i = 0; i < manifest->chunk_count; i++)
            REQUIRE(sf_digest_equal(manifest->chunks[i].digest, before[i].digest));
    }
    free(before);
    memory_clear();
    return resolved;
}

bool fuzz(struct sf_decoder in)
{
    struct sf_decoder own = next_part(&in);
    struct sf_manifest manifest;
    sf_status status = sf_manifest_decode("it", copy_of(own), own.left, &manifest);
    REQUIRE(status == SF_OK || status == SF_DAMAGED || status == SF_UNSUPPORTED);
    if (status == SF_OK) {
        require_chunks_fill_buffers(&manifest);
        for (size_t i = 0; i < manifest.tensor_count; i++)
            require_inside_buffer(&manifest, &manifest.tensors[i]);
        require_round_trip(&manifest, own);
    }
    bool taken = status == SF_OK && follow_links(&manifest, in);
    sf_manifest_free(&manifest);
    return taken;
}

/* Rank N stores chunk N of a replicated tensor, rank 1 packed. Each has a small shard too. */
static void put_manifest(uint32_t rank, struct sf_encoder *out)
{
    struct sf_name segments[RANKS] = {name_of(SF_KIND_DATA, rank)};
    struct sf_chunk chunks[RANKS + 1] = {[RANKS] = {.offset = SF_CHUNK_BYTES, .stored_bytes = 24}};
    uint32_t chunk_segments[RANKS + 1] = {0};
    for (uint32_t i = 0, links = 0; i < RANKS; i++) {
        chunks[i] = (struct sf_chunk){.stored_bytes = SF_CHUNK_BYTES, .digest = {i, i}};
        if (i != rank)
            segments[chunk_segments[i] = ++links] = name_of(SF_KIND_MANIFEST, i);
    }
    if (rank == 1)
        chunks[1] = (struct sf_chunk){0, 1000, SF_CODEC_FLOAT, {1, 1}};
    struct sf_stored_tensor tensors[] = {
        {.tensor = {.name = "w",
                    .dtype = "uint8",
                    .item_bytes = 1,
                    .dimensions = 1,
                    .shape = (int64_t[]){RANKS * SF_CHUNK_BYTES},
                    .strides = (int64_t[]){1}}},
        {.tensor = {.name = "b",
                    .dtype = "float32",
                    .item_bytes = 4,
                    .device = SF_HOST,
                    .dimensions = 2,
                    .shape = (int64_t[]){2, 3},
                    .strides = (int64_t[]){3, 1},
                    .global_shape = (int64_t[]){6, 3},
                    .global_offset = (int64_t[]){2 * (int64_t)rank, 0}},
         .buffer = 1}};
    OK(sf_manifest_encode(
        &(struct sf_manifest){.segments = segments,
                              .segment_count = RANKS,
                              .buffer_bytes = (uint64_t[]){RANKS * SF_CHUNK_BYTES, 24},
                              .buffer_count = 2,
                              .chunks = chunks,
                              .chunk_segments = chunk_segments,
                              .chunk_count = RANKS + 1,
                              .tensors = tensors,
                              .tensor_count = SF_COUNT(tensors),
                              .values = "{}"},
        out));
}

void make_seeds(void)
{
    struct sf_encoder seed = {0};
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        put_manifest(rank, &seed);
        end_part(&seed);
    }
    add_seed(&seed);
    OK(sf_manifest_encode(&(struct sf_manifest){.values = ""}, &seed));
    add_seed(&seed);
    /* A link that no chunk uses, which leaves no segment at all. */
    struct sf_name link = name_of(SF_KIND_MANIFEST, 1);
    OK(sf_manifest_encode(
        &(struct sf_manifest){.segments = &link, .segment_count = 1, .values = ""}, &seed));
    end_part(&seed);
    put_manifest(1, &seed);
    add_seed(&seed);
}
