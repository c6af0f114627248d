#include "save/packer.h"

#include "base/codec.h"

#include <string.h>

/* Each thread waits for its own write, so there are more of them than compressing needs. */
enum { MAX_THREADS = 12, THREADS_PER_CPU = 2 };
#define BATCH_BYTES (4 * SF_MIB - SF_WRITE_GRAIN)

struct part {
    struct sf_segment *segment; /* or NULL */
    uint64_t data_bytes;        /* so far */
    uint8_t *remainder;         /* those past the last whole grain, which the next write takes */
};

struct sf_packer {
    struct sf_placement *placement;
    struct sf_capture *capture;
    bool compress, two_parts;
    size_t thread_count;

    struct sf_monitor monitor;
    struct part parts[SF_PARTS];
    size_t next_block; /* of an image */
    struct sf_error error;
};

/* Chunks that one write takes. Their offsets are within it until then. */
struct batch {
    struct sf_region buffer;
    uint8_t *data; /* in it, after room for a remainder */
    size_t used;
    enum sf_part_kind part;
    size_t *chunks;
    size_t count, capacity;
    struct sf_codec *codec;
};

/* ---- Sizes ---- */

static enum sf_part_kind part_for(const struct sf_packer *self, const struct sf_block *block)
{
    const struct sf_plan *plan = self->placement->plan;
    uint64_t bytes[SF_PARTS] = {0};
    for (size_t i = block->first_chunk; i < block->first_chunk + block->chunk_count; i++)
        if (!plan->sources[i].unchanged)
            bytes[plan->sources[i].settled && !plan->sources[i].candidate ? SF_PART_SETTLED
                                                                          : SF_PART_CHANGING] +=
                plan->manifest.chunks[i].stored_bytes;
    return self->two_parts && bytes[SF_PART_SETTLED] > bytes[SF_PART_CHANGING] ? SF_PART_SETTLED
                                                                               : SF_PART_CHANGING;
}

static sf_status create_part(struct sf_packer *self, enum sf_part_kind part)
{
    const struct sf_plan *plan = self->placement->plan;
    struct sf_index most = {0};
    size_t blocks = 0;
    for (const struct sf_block *at = plan->blocks; at < plan->blocks + plan->block_count; at++) {
        if (at->size == 0 || part_for(self, at) != part)
            continue;
        size_t before = most.count;
        for (size_t i = at->first_chunk; i < at->first_chunk + at->chunk_count; i++) {
            size_t size = plan->manifest.chunks[i].stored_bytes;
            most.count += !plan->sources[i].unchanged;
            most.data_bytes += plan->sources[i].unchanged ? 0 : size + sf_chunk_alignment(size);
        }
        blocks += most.count > before;
    }
    if (most.count == 0)
        return SF_OK;
    /* Each batch is padded. One ends when it is nearly full, or with a block. */
    size_t batches = blocks + most.data_bytes / (BATCH_BYTES / 2);
    most.data_bytes = sf_align_up(most.data_bytes + batches * SF_IO_ALIGN, SF_IO_ALIGN);
    self->thread_count += blocks;
    if (!(self->parts[part].remainder = sf_allocate_for_io(SF_WRITE_GRAIN)))
        return sf_fail_memory();
    struct sf_name name = sf_placement_part_name(self->placement, part);
    return sf_placement_create(self->placement, &name, sf_index_segment_bytes(&most),
                               &self->parts[part].segment);
}

sf_status sf_packer_open(struct sf_placement *placement, bool compress, struct sf_packer **opened)
{
    struct sf_packer *self = *opened = sf_allocate(1, sizeof *self);
    if (!self)
        return sf_fail_memory();
    *self = (struct sf_packer){.placement = placement,
                               .compress = compress,
                               .two_parts = sf_plan_wants_settled_part(placement->plan)};
    sf_monitor_init(&self->monitor);
    for (enum sf_part_kind part = 0; part < SF_PARTS; part++)
        SF_TRY(create_part(self, part));
    self->thread_count =
        sf_min(self->thread_count, sf_min(MAX_THREADS, THREADS_PER_CPU * sf_cpu_count()));
    return SF_OK;
}

void sf_packer_close(struct sf_packer *self)
{
    if (!self)
        return;
    for (enum sf_part_kind part = 0; part < SF_PARTS; part++) {
        sf_segment_close(self->parts[part].segment);
        free(self->parts[part].remainder);
    }
    sf_monitor_destroy(&self->monitor);
    free(self);
}

/* ---- The threads ---- */

static void pad(struct batch *batch, size_t alignment)
{
    size_t end = sf_align_up(batch->used, alignment);
    memset(batch->data + batch->used, 0, end - batch->used);
    batch->used = end;
}

static sf_status write_batch(struct sf_packer *self, struct batch *batch)
{
    if (batch->count == 0)
        return SF_OK;
    struct part *part = &self->parts[batch->part];
    pad(batch, SF_IO_ALIGN);
    sf_lock(&self->monitor);
    uint64_t offset = part->data_bytes;
    size_t taken = offset % SF_WRITE_GRAIN, left = (offset + batch->used) % SF_WRITE_GRAIN;
    struct sf_io io = {.write = true,
                       .data = batch->data - taken,
                       .region = &batch->buffer,
                       .offset = offset - taken,
                       .size = taken + batch->used - left};
    memcpy(io.data, part->remainder, taken);
    memcpy(part->remainder, io.data + io.size, left);
    part->data_bytes += batch->used;
    sf_unlock(&self->monitor);
    for (size_t i = 0; i < batch->count; i++)
        self->placement->manifest.chunks[batch->chunks[i]].offset += offset;
    batch->used = batch->count = 0;
    return io.size > 0 ? sf_segment_transfer(part->segment, io) : SF_OK;
}

static sf_status add_chunk(struct sf_packer *self, struct batch *batch, size_t number,
                           const uint8_t *data)
{
    const struct sf_plan *plan = self->placement->plan;
    struct sf_chunk chunk = plan->manifest.chunks[number];
    size_t size = chunk.stored_bytes;
    if (sf_align_up(batch->used, sf_chunk_alignment(size)) + size > BATCH_BYTES)
        SF_TRY(write_batch(self, batch));
    if (!batch->buffer.data)
        SF_TRY(sf_region_open_host(&batch->buffer, SF_WRITE_GRAIN + BATCH_BYTES, NULL));
    batch->data = batch->buffer.data + SF_WRITE_GRAIN;
    if (self->compress && !batch->codec)
        SF_TRY(sf_codec_open(&batch->codec));
    SF_TRY(sf_grow(&batch->chunks, batch->count, &batch->capacity, sizeof *batch->chunks));
    batch->chunks[batch->count++] = number;

    pad(batch, sf_chunk_alignment(size));
    uint8_t *out = batch->data + batch->used;
    const struct sf_buffer *buffer = &plan->buffers[plan->sources[number].buffer];
    const char *dtype = plan->manifest.tensors[buffer->first_tensor].tensor.dtype;
    size_t packed =
        self->compress ? sf_codec_pack(batch->codec, sf_packing_for(dtype), data, size, out) : 0;
    if (packed == 0)
        memcpy(out, data, size);
    chunk.offset = batch->used;
    chunk.codec = packed > 0 ? SF_CODEC_FLOAT : SF_CODEC_NONE;
    chunk.stored_bytes = (uint32_t)(packed > 0 ? packed : size);
    batch->used += chunk.stored_bytes;
    self->placement->manifest.chunks[number] = chunk;
    self->placement->manifest.chunk_segments[number] = batch->part;
    return SF_OK;
}

static sf_status add_block(struct sf_packer *self, struct batch *batch,
                           const struct sf_block *block)
{
    const struct sf_plan *plan = self->placement->plan;
    enum sf_part_kind part = part_for(self, block);
    for (size_t i = block->first_chunk; i < block->first_chunk + block->chunk_count; i++) {
        if (plan->sources[i].unchanged)
            continue;
        if (part != batch->part)
            SF_TRY(write_batch(self, batch));
        batch->part = part;
        SF_TRY(add_chunk(self, batch, i, block->slot->buffer.data + sf_offset_in(plan, block, i)));
    }
    return SF_OK;
}

static struct sf_block *next_block(struct sf_packer *self)
{
    if (self->capture)
        return sf_capture_next(self->capture);
    const struct sf_plan *plan = self->placement->plan;
    struct sf_block *block = NULL;
    sf_lock(&self->monitor);
    while (!block && self->error.status == SF_OK && self->next_block < plan->block_count) {
        block = &plan->blocks[self->next_block++];
        block = block->size > 0 ? block : NULL;
    }
    sf_unlock(&self->monitor);
    return block;
}

static void note(struct sf_packer *self, sf_status status)
{
    sf_lock(&self->monitor);
    sf_error_keep(&self->error, status);
    sf_unlock(&self->monitor);
}

static void *pack_blocks(void *context)
{
    struct sf_packer *self = context;
    struct batch batch = {0};
    sf_status status = SF_OK;
    for (struct sf_block *block; (block = next_block(self));) {
        status = status == SF_OK ? add_block(self, &batch, block) : status;
        note(self, status);
        if (self->capture)
            sf_capture_release(self->capture, block, status);
    }
    if (status == SF_OK)
        note(self, write_batch(self, &batch));
    sf_codec_close(batch.codec);
    sf_region_close(&batch.buffer);
    free(batch.chunks);
    return NULL;
}

sf_status sf_packer_run(struct sf_packer *self, struct sf_capture *capture)
{
    pthread_t threads[MAX_THREADS];
    size_t started;
    self->capture = capture;
    /* This thread works too, so it is no failure if others cannot start. */
    (void)sf_threads_start(threads, sf_max(self->thread_count, 1) - 1, &started, "sf-pack",
                           pack_blocks, self);
    pack_blocks(self);
    sf_threads_join(threads, started);
    return sf_error_raise(&self->error);
}

/* ---- The end ---- */

static sf_status seal_part(struct sf_packer *self, enum sf_part_kind part, struct sf_index index)
{
    struct sf_placement *placement = self->placement;
    struct sf_segment *segment = self->parts[part].segment;
    for (size_t i = 0; i < placement->manifest.chunk_count; i++)
        if (placement->plan->manifest.chunk_segments[i] == 0 &&
            !placement->plan->sources[i].unchanged && placement->manifest.chunk_segments[i] == part)
            index.chunks[index.count++] = placement->manifest.chunks[i];
    sf_sort(index.chunks, index.count, sizeof *index.chunks, sf_chunk_order);
    index.data_bytes = self->parts[part].data_bytes;
    size_t left = index.data_bytes % SF_WRITE_GRAIN;
    if (left > 0)
        SF_TRY(
            sf_segment_write(segment, index.data_bytes - left, self->parts[part].remainder, left));
    placement->part_bytes[part] = sf_index_segment_bytes(&index);
    if (placement->part_bytes[part] < segment->size)
        SF_TRY(segment->volume->ops->shorten(segment, placement->part_bytes[part]));
    return sf_index_seal(segment, &index);
}

sf_status sf_packer_seal(struct sf_packer *self)
{
    struct sf_index index = {
        .chunks = sf_allocate(self->placement->manifest.chunk_count, sizeof *index.chunks)};
    sf_status status = index.chunks ? SF_OK : sf_fail_memory();
    for (enum sf_part_kind part = 0; status == SF_OK && part < SF_PARTS; part++)
        if (self->parts[part].segment)
            status = seal_part(self, part, index);
    free(index.chunks);
    return status;
}
