/* Packs changed chunks into batches, and appends the batches to one or two segments. */
#include "save/packer.h"

#include "base/codec.h"
#include "capture/staging.h"
#include "device/spare.h"

/* Each thread waits for its own write, so there are more of them than compressing needs. */
enum { THREADS_PER_CPU = 2 };
#define BATCH_BYTES (4 * SF_MIB - SF_WRITE_GRAIN)

/*
 * A virtual drive may report all that was queued at once. If every thread had a write there, it
 * would then stand idle while they all pack. So half of them wait their turn with a full batch.
 */
enum { LOCAL_DEPTH = SF_MAX_PACKERS / 2 };
#define LOCAL_BATCH_BYTES (8 * SF_MIB - SF_WRITE_GRAIN)

struct part {
    struct sf_segment *segment; /* or NULL */
    uint64_t data_bytes;        /* written or under way so far */
    uint8_t *remainder; /* the bytes past the last whole grain, which the next write takes */
    size_t remainder_bytes;
};

struct sf_packer {
    struct sf_placement *placement;
    const struct sf_snapshot *snapshot;
    struct sf_block_source *source;
    bool compress, two_parts;
    size_t thread_count, batch_bytes;

    struct sf_monitor monitor;
    size_t free_turns; /* how many more batches may be written at once */
    struct part parts[SF_PARTS];
    struct sf_error error;
};

/*
 * The chunks that one write takes. Until it is written, their offsets count from the batch's start.
 */
struct batch {
    struct sf_region buffer;
    uint8_t *data; /* within `buffer`, after room for a remainder */
    size_t used;
    enum sf_part_kind part;
    size_t *chunks;
    size_t count, capacity;
    struct sf_codec *codec;
};

/* ---- Sizes ---- */

static enum sf_part_kind part_for(const struct sf_packer *self, const struct sf_block_layout *block)
{
    uint64_t bytes[SF_PARTS] = {0};
    for (size_t i = block->first_chunk; i < block->end_chunk; i++) {
        const struct sf_chunk_state *chunk = &self->snapshot->chunks[i];
        if (!chunk->unchanged)
            bytes[chunk->settled && !chunk->candidate ? SF_PART_SETTLED : SF_PART_CHANGING] +=
                self->snapshot->plan->manifest.chunks[i].stored_bytes;
    }
    return self->two_parts && bytes[SF_PART_SETTLED] > bytes[SF_PART_CHANGING] ? SF_PART_SETTLED
                                                                               : SF_PART_CHANGING;
}

static sf_status create_part(struct sf_packer *self, enum sf_part_kind part)
{
    const struct sf_plan *plan = self->snapshot->plan;
    struct sf_index most = {0};
    size_t blocks = 0;
    bool by_nic = self->placement->volume->ops->reaches && !self->compress;
    for (const struct sf_block_layout *at = plan->blocks; at < plan->blocks + plan->block_count;
         at++) {
        if (at->size == 0 || part_for(self, at) != part)
            continue;
        size_t before = most.count;
        for (size_t i = at->first_chunk; i < at->end_chunk; i++) {
            size_t size = plan->manifest.chunks[i].stored_bytes;
            most.count += !self->snapshot->chunks[i].unchanged;
            most.data_bytes +=
                self->snapshot->chunks[i].unchanged ? 0 : size + sf_chunk_alignment(size);
            /* A NIC takes whole pages from the spare, also around a chunk that it leaves out. */
            if (by_nic && i > at->first_chunk && self->snapshot->chunks[i - 1].unchanged &&
                !self->snapshot->chunks[i].unchanged)
                most.data_bytes += SF_MAX_PADDING_BYTES;
        }
        blocks += most.count > before;
    }
    if (most.count == 0)
        return SF_OK;
    most.count += by_nic; /* for start_at_zero() */
    /* This bounds the number of batches, which end with a block or when nearly full, and are
     * padded. */
    size_t batches = blocks + most.data_bytes / (self->batch_bytes / 2);
    most.data_bytes = sf_align_up(most.data_bytes + batches * SF_IO_ALIGN, SF_IO_ALIGN);
    self->thread_count += blocks;
    SF_CHECK_MEMORY(self->parts[part].remainder = sf_allocate_for_io(SF_WRITE_GRAIN));
    return sf_placement_create(self->placement, part + 1, sf_index_segment_bytes(&most),
                               &self->parts[part].segment);
}

/* ---- The threads ---- */

static void pad(struct batch *batch, size_t alignment)
{
    size_t end = sf_align_up(batch->used, alignment);
    memset(batch->data + batch->used, 0, end - batch->used);
    batch->used = end;
}

static sf_status open_batch(const struct sf_packer *self, struct batch *batch)
{
    if (!batch->buffer.data)
        SF_TRY(sf_region_open_host(&batch->buffer, SF_WRITE_GRAIN + self->batch_bytes, NULL));
    batch->data = batch->buffer.data + SF_WRITE_GRAIN;
    return SF_OK;
}

/* Writes the batch, and reserves `more_bytes` straight after it, at `*more_at`. */
static sf_status append(struct sf_packer *self, struct batch *batch, size_t more_bytes,
                        uint64_t *more_at)
{
    struct part *part = &self->parts[batch->part];
    pad(batch, SF_IO_ALIGN);
    sf_lock(&self->monitor);
    while (self->free_turns == 0)
        sf_await(&self->monitor);
    self->free_turns--;
    uint64_t offset = part->data_bytes;
    *more_at = offset + batch->used;
    size_t taken = part->remainder_bytes;
    size_t left = more_bytes > 0 ? 0 : sf_min(*more_at % SF_WRITE_GRAIN, taken + batch->used);
    struct sf_io io = {.write = true,
                       .data = batch->data - taken,
                       .region = &batch->buffer,
                       .offset = offset - taken,
                       .size = taken + batch->used - left};
    memcpy(io.data, part->remainder, taken);
    memcpy(part->remainder, io.data + io.size, left);
    part->remainder_bytes = left;
    part->data_bytes = *more_at + more_bytes;
    sf_unlock(&self->monitor);
    for (size_t i = 0; i < batch->count; i++)
        self->placement->manifest.chunks[batch->chunks[i]].offset += offset;
    batch->used = batch->count = 0;
    sf_status status = io.size > 0 ? sf_segment_transfer(part->segment, io) : SF_OK;
    sf_lock(&self->monitor);
    self->free_turns++;
    sf_notify_and_unlock(&self->monitor);
    return status;
}

static sf_status write_batch(struct sf_packer *self, struct batch *batch)
{
    uint64_t unused;
    return batch->count > 0 ? append(self, batch, 0, &unused) : SF_OK;
}

static sf_status add_chunk(struct sf_packer *self, struct batch *batch, size_t number,
                           const uint8_t *data)
{
    const struct sf_plan *plan = self->snapshot->plan;
    struct sf_chunk chunk = sf_planned_chunk(self->snapshot, number);
    size_t size = chunk.stored_bytes;
    if (sf_align_up(batch->used, sf_chunk_alignment(size)) + size > self->batch_bytes)
        SF_TRY(write_batch(self, batch));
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

static void place_stretch(struct sf_packer *self, const struct sf_block *block,
                          const struct sf_stretch *stretch, enum sf_part_kind part, uint64_t offset)
{
    struct sf_manifest *manifest = &self->placement->manifest;
    for (size_t i = stretch->first_chunk; i < stretch->end_chunk; i++) {
        if (self->snapshot->chunks[i].unchanged)
            continue;
        manifest->chunks[i] = sf_planned_chunk(self->snapshot, i);
        manifest->chunks[i].offset =
            offset + sf_offset_in(self->snapshot->plan, block->layout, i) - stretch->offset;
        manifest->chunk_segments[i] = part;
    }
}

/* The NIC takes the block's stretches from the spare, and they lie side by side in the part. */
static sf_status write_from_spare(struct sf_packer *self, struct batch *batch,
                                  const struct sf_block *block)
{
    size_t count = 0, bytes = 0;
    for (struct sf_stretch it = {0}; sf_snapshot_next_stretch(self->snapshot, block, &it); count++)
        bytes += it.size;
    uint64_t offset;
    SF_TRY(append(self, batch, bytes, &offset));
    struct sf_io *writes = sf_allocate(count, sizeof *writes), *io = writes;
    SF_CHECK_MEMORY(writes);
    struct sf_segment *segment = self->parts[batch->part].segment;
    const struct sf_digest *digests = block->gpudirect_digests;
    struct sf_io_group group;
    sf_io_group_open(&group);
    for (struct sf_stretch it = {0};
         sf_snapshot_next_stretch(self->snapshot, block, &it) && sf_io_group_admit(&group);) {
        place_stretch(self, block, &it, batch->part, offset);
        *io = (struct sf_io){.write = true,
                             .data = block->spare + it.offset,
                             .region = block->spare_area->region,
                             .digests = digests,
                             .offset = offset,
                             .size = it.size,
                             .done = sf_io_group_done,
                             .owner = &group};
        segment->volume->ops->submit(segment, io++);
        digests += sf_divide_up(it.size, SF_MIB);
        offset += it.size;
    }
    sf_status status = sf_io_group_close(&group);
    free(writes);
    return status;
}

static sf_status add_block(struct sf_packer *self, struct batch *batch,
                           const struct sf_block *block)
{
    const struct sf_plan *plan = self->snapshot->plan;
    if (!sf_snapshot_next_stretch(self->snapshot, block, &(struct sf_stretch){0}))
        return SF_OK;
    enum sf_part_kind part = part_for(self, block->layout);
    if (part != batch->part)
        SF_TRY(write_batch(self, batch));
    batch->part = part;
    SF_TRY(open_batch(self, batch));
    if (block->gpudirect_digests)
        return write_from_spare(self, batch, block);
    for (size_t i = block->layout->first_chunk; i < block->layout->end_chunk; i++)
        if (!self->snapshot->chunks[i].unchanged)
            SF_TRY(add_chunk(self, batch, i,
                             block->slot->buffer.data + sf_offset_in(plan, block->layout, i)));
    return SF_OK;
}

static void *pack_blocks(void *context)
{
    struct sf_packer *self = context;
    struct batch batch = {0};
    sf_status status = SF_OK;
    for (struct sf_block *block; (block = self->source->ops->next(self->source));) {
        status = status == SF_OK ? add_block(self, &batch, block) : status;
        self->source->ops->release(self->source, block, status);
    }
    status = status == SF_OK ? write_batch(self, &batch) : status;
    sf_lock(&self->monitor);
    sf_error_keep(&self->error, status);
    sf_unlock(&self->monitor);
    sf_codec_close(batch.codec);
    sf_region_close(&batch.buffer);
    free(batch.chunks);
    return NULL;
}

static sf_status run(struct sf_packer *self)
{
    pthread_t threads[SF_MAX_PACKERS];
    for (enum sf_part_kind part = 0; part < SF_PARTS; part++)
        SF_TRY(create_part(self, part));
    size_t started, count = sf_min(self->thread_count,
                                   sf_min(SF_MAX_PACKERS, THREADS_PER_CPU * sf_cpu_count()));
    /* This thread works too, so it is no failure if others cannot start. */
    (void)sf_threads_start(threads, sf_max(count, 1) - 1, &started, "sf-pack", pack_blocks, self);
    pack_blocks(self);
    sf_threads_join(threads, started);
    return sf_error_raise(&self->error);
}

/* ---- Sealing ---- */

/* An index begins at byte 0, and a stretch may begin with zeros. Those then count as a chunk. */
static void start_at_zero(struct sf_index *index)
{
    static const uint8_t zeros[SF_IO_ALIGN];
    uint32_t size = (uint32_t)index->chunks[0].offset;
    if (size == 0)
        return;
    memmove(index->chunks + 1, index->chunks, index->count++ * sizeof *index->chunks);
    index->chunks[0] = (struct sf_chunk){.stored_bytes = size, .digest = sf_digest_of(zeros, size)};
}

static sf_status seal_part(struct sf_packer *self, enum sf_part_kind part, struct sf_index index)
{
    struct sf_placement *placement = self->placement;
    struct sf_segment *segment = self->parts[part].segment;
    for (size_t i = 0; i < placement->manifest.chunk_count; i++)
        if (self->snapshot->plan->manifest.chunk_segments[i] == 0 &&
            !self->snapshot->chunks[i].unchanged && placement->manifest.chunk_segments[i] == part)
            index.chunks[index.count++] = placement->manifest.chunks[i];
    sf_sort(index.chunks, index.count, sizeof *index.chunks, sf_chunk_order);
    start_at_zero(&index);
    index.data_bytes = self->parts[part].data_bytes;
    size_t left = self->parts[part].remainder_bytes;
    if (left > 0)
        SF_TRY(
            sf_segment_write(segment, index.data_bytes - left, self->parts[part].remainder, left));
    placement->part_bytes[part] = sf_index_segment_bytes(&index);
    if (placement->part_bytes[part] < segment->size)
        SF_TRY(segment->volume->ops->shorten(segment, placement->part_bytes[part]));
    return sf_index_seal(segment, &index);
}

sf_status sf_pack(struct sf_placement *placement)
{
    const struct sf_save_request *request = placement->request;
    bool local = placement->volume->local;
    struct sf_packer self = {.placement = placement,
                             .batch_bytes = local ? LOCAL_BATCH_BYTES : BATCH_BYTES,
                             .free_turns = local ? LOCAL_DEPTH : SF_MAX_PACKERS,
                             .snapshot = &request->snapshot,
                             .source = request->source,
                             .compress = request->snapshot.compressed,
                             .two_parts = sf_wants_settled_part(&request->snapshot)};
    struct sf_index index = {
        .chunks = sf_allocate(placement->manifest.chunk_count + 1, sizeof *index.chunks)};
    sf_monitor_init(&self.monitor);
    sf_status status =
        self.source->ops->finish(self.source, index.chunks ? run(&self) : sf_fail_memory());
    for (enum sf_part_kind part = 0; part < SF_PARTS; part++) {
        if (status == SF_OK && index.chunks && self.parts[part].segment)
            status = seal_part(&self, part, index);
        sf_segment_close(self.parts[part].segment);
        free(self.parts[part].remainder);
    }
    free(index.chunks);
    sf_monitor_destroy(&self.monitor);
    return status;
}
