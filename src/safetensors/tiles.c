/*
 * A shard is halved until each tile's stored bytes fit in the window. Cutting by where the bytes
 * are stored, and not by where they go, reads a transposed tensor once and not once for each tile.
 */
#include "safetensors/tiles.h"

#include "safetensors/convert.h"

enum { MAX_AXES = SF_MAX_DIMENSIONS + 1, MAX_QUEUED = 512, CONVERTED_BYTES = 512 << 10 };

struct axis {
    uint64_t size;
    uint64_t from_step, to_step; /* in bytes */
};

/* Axis 0 is the innermost, and is a run of items on both sides. */
struct tile {
    const struct sf_whole *whole;
    const struct sf_dtype *dtype; /* as it is stored */
    uint64_t buffer, from, to;
    uint32_t axis_count;
    struct axis axes[MAX_AXES];
};

struct copying {
    sf_reader *reader;
    struct sf_output *output;
    struct sf_progress progress;
    uint8_t *window;
    uint64_t window_bytes, used_bytes;
    uint32_t rank; /* of the queued tiles, which are read in one call */
    size_t count;
    struct tile tiles[MAX_QUEUED];
    struct sf_target targets[MAX_QUEUED];
    uint8_t converted[CONVERTED_BYTES];
};

static struct tile tile_of(const struct sf_placed_shard *placed)
{
    const struct sf_stored_tensor *stored = placed->shard->stored;
    const struct sf_tensor *tensor = &stored->tensor;
    uint64_t to_step = placed->whole->dtype->item_bytes;
    struct tile tile = {.whole = placed->whole,
                        .dtype = sf_dtype_of(tensor),
                        .buffer = stored->buffer,
                        .from = stored->offset_bytes,
                        .to = placed->offset,
                        .axis_count = 1,
                        .axes = {{1, tensor->item_bytes, to_step}}};
    for (uint32_t i = tensor->dimensions; i-- > 0; to_step *= (uint64_t)placed->whole->shape[i]) {
        struct axis *inner = &tile.axes[tile.axis_count - 1];
        struct axis axis = {(uint64_t)tensor->shape[i],
                            (uint64_t)tensor->strides[i] * tensor->item_bytes, to_step};
        tile.to += (uint64_t)sf_shard_start(placed->shard, i) * to_step;
        if (axis.from_step == inner->size * inner->from_step &&
            axis.to_step == inner->size * inner->to_step)
            inner->size *= axis.size;
        else if (axis.size > 1)
            tile.axes[tile.axis_count++] = axis;
    }
    return tile;
}

static sf_status write_run(struct copying *self, const struct tile *tile, uint64_t to,
                           const uint8_t *data)
{
    const struct sf_dtype *dtype = tile->whole->dtype;
    const struct axis *run = tile->axes;
    if (tile->dtype == dtype)
        return sf_output_write(self->output, to, data, run->size * run->to_step);
    for (uint64_t done = 0, count; done < run->size; done += count) {
        count = sf_min(run->size - done, CONVERTED_BYTES / dtype->item_bytes);
        if (!sf_convert(tile->dtype, dtype, data + done * run->from_step, self->converted, count))
            return sf_fail(SF_UNSUPPORTED,
                           "%.200s holds a value that is too large for %s, and would become "
                           "infinite. %s",
                           tile->whole->name, dtype->name,
                           strcmp(dtype->code, "F16") == 0 ? "Give --dtype bf16, or leave it out"
                                                           : "Leave out --dtype");
        SF_TRY(sf_output_write(self->output, to + done * run->to_step, self->converted,
                               count * run->to_step));
    }
    return SF_OK;
}

static sf_status write_tile(struct copying *self, const struct tile *tile, const uint8_t *data)
{
    uint64_t indices[MAX_AXES] = {0};
    uint64_t from = 0, to = tile->to, written = 0;
    for (uint32_t i = 0; i < tile->axis_count;) {
        SF_TRY(write_run(self, tile, to, data + from));
        written += tile->axes[0].size * tile->axes[0].to_step;
        for (i = 1; i < tile->axis_count; i++) {
            const struct axis *axis = &tile->axes[i];
            from += axis->from_step;
            to += axis->to_step;
            if (++indices[i] < axis->size)
                break;
            from -= axis->size * axis->from_step;
            to -= axis->size * axis->to_step;
            indices[i] = 0;
        }
    }
    if (self->progress.advance)
        self->progress.advance(self->progress.context, written);
    return SF_OK;
}

static sf_status copy_queued(struct copying *self)
{
    if (self->count > 0)
        SF_TRY(sf_reader_rank_read(self->reader, self->rank, self->targets, self->count));
    for (size_t i = 0; i < self->count; i++)
        SF_TRY(write_tile(self, &self->tiles[i], self->targets[i].data));
    self->used_bytes = self->count = 0;
    return SF_OK;
}

static uint64_t reach_of(const struct axis *axis)
{
    return (axis->size - 1) * axis->from_step;
}

/* Each level halves a size, and their product is below 2^63. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static sf_status queue_tile(struct copying *self, struct tile tile)
{
    uint64_t span = tile.axes[0].from_step;
    struct axis *widest = tile.axes;
    for (struct axis *axis = tile.axes; axis < tile.axes + tile.axis_count; axis++) {
        span += reach_of(axis);
        if (reach_of(axis) > reach_of(widest))
            widest = axis;
    }
    if (span > self->window_bytes) {
        uint64_t size = widest->size, half = widest->size = size / 2;
        SF_TRY(queue_tile(self, tile));
        widest->size = size - half;
        tile.from += half * widest->from_step;
        tile.to += half * widest->to_step;
        return queue_tile(self, tile);
    }
    if (self->count == MAX_QUEUED || self->used_bytes + span > self->window_bytes)
        SF_TRY(copy_queued(self));
    self->tiles[self->count] = tile;
    self->targets[self->count++] = (struct sf_target){.buffer = tile.buffer,
                                                      .offset_bytes = tile.from,
                                                      .size_bytes = span,
                                                      .data = self->window + self->used_bytes,
                                                      .device = SF_HOST};
    self->used_bytes += span;
    return SF_OK;
}

static int stored_order(const void *a, const void *b)
{
    const struct sf_shard *x = ((const struct sf_placed_shard *)a)->shard;
    const struct sf_shard *y = ((const struct sf_placed_shard *)b)->shard;
    return x->rank != y->rank ? SF_COMPARE(x->rank, y->rank)
                              : SF_COMPARE(x->stored->buffer, y->stored->buffer);
}

static sf_status copy_all(struct copying *self, const struct sf_placed_shard *shards, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (shards[i].shard->rank != self->rank)
            SF_TRY(copy_queued(self));
        self->rank = shards[i].shard->rank;
        SF_TRY(queue_tile(self, tile_of(&shards[i])));
    }
    return copy_queued(self);
}

sf_status sf_tiles_copy(sf_reader *reader, struct sf_placed_shard *shards, size_t count,
                        uint64_t window_bytes, struct sf_output *output,
                        struct sf_progress progress)
{
    sf_sort(shards, count, sizeof *shards, stored_order);
    struct copying *self = sf_allocate(1, sizeof *self);
    uint8_t *window = malloc(window_bytes);
    sf_status status = self && window ? SF_OK : sf_fail_memory();
    if (status == SF_OK) {
        self->reader = reader;
        self->output = output;
        self->progress = progress;
        self->window = window;
        self->window_bytes = window_bytes;
        status = copy_all(self, shards, count);
    }
    free(window);
    free(self);
    return status;
}
