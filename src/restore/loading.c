/*
 * Reads chunks from the store, checks them, and copies them through small buffers into live memory.
 */
#include "restore/loading.h"

#include "base/log.h"
#include "device/spare.h"
#include "device/task_list.h"
#include "restore/watch.h"

#define QUEUED_WORK_SECONDS 5.0

struct reading {
    struct sf_fetch fetch;
    size_t capacity;
    uint64_t spare_limit;
    struct sf_device *devices[SF_MAX_DEVICES];
};

/*
 * Work that is still queued could write to the targets after the restore has. But a collective may
 * be waiting for this very rank, so only the default stream is waited for without limit.
 */
static sf_status await_queued_work(struct sf_device *device)
{
    SF_TRY(device->ops->await_stream(device, NULL));
    if (!device->ops->falls_idle(device, QUEUED_WORK_SECONDS))
        sf_warn(
            "GPU %d is still busy on another stream after %.0f s, as with a pending collective, "
            "and loading goes on beside it. If that work uses these tensors, wait for it first",
            device->ordinal, QUEUED_WORK_SECONDS);
    return SF_OK;
}

static sf_status find_device(struct reading *reading, int64_t ordinal, struct sf_device **device)
{
    *device = NULL;
    if (ordinal == SF_HOST)
        return SF_OK;
    if (!reading->devices[ordinal]) {
        SF_TRY(sf_device_get((int)ordinal, device));
        SF_TRY(await_queued_work(*device));
        reading->fetch.pin_for = reading->devices[ordinal] = *device;
        reading->fetch.spare_bytes = sf_spare_size(*device, reading->spare_limit);
    }
    *device = reading->devices[ordinal];
    return SF_OK;
}

static sf_status add_target(struct reading *reading, const struct sf_part *part,
                            const struct sf_target *target)
{
    const struct sf_manifest *manifest = &part->manifest;
    if (target->buffer >= manifest->buffer_count ||
        target->size_bytes > manifest->buffer_bytes[target->buffer] ||
        target->offset_bytes > manifest->buffer_bytes[target->buffer] - target->size_bytes ||
        target->device < SF_HOST || target->device >= SF_MAX_DEVICES ||
        (target->size_bytes > 0 && !target->data))
        return sf_fail(SF_INVALID, "a target lies outside the snapshot, or has no memory. Take "
                                   "ranges from sf_reader_contents()");
    struct sf_fetch *fetch = &reading->fetch;
    for (uint64_t done = 0; done < target->size_bytes;) {
        uint64_t at = target->offset_bytes + done;
        struct sf_piece piece =
            sf_part_piece(part, manifest->first_chunk[target->buffer] + at / SF_CHUNK_BYTES);
        piece.skip_bytes = (uint32_t)(at % SF_CHUNK_BYTES);
        piece.whole_bytes = (uint32_t)sf_min(
            SF_CHUNK_BYTES, manifest->buffer_bytes[target->buffer] - (at - piece.skip_bytes));
        piece.size_bytes =
            (uint32_t)sf_min(piece.whole_bytes - piece.skip_bytes, target->size_bytes - done);
        piece.to = (uint8_t *)target->data + done;
        SF_TRY(find_device(reading, target->device, &piece.device));
        SF_TRY(sf_grow(&fetch->pieces, fetch->piece_count, &reading->capacity, sizeof piece));
        fetch->pieces[fetch->piece_count++] = piece;
        done += piece.size_bytes;
    }
    return SF_OK;
}

static sf_status await_copies(const struct reading *reading)
{
    sf_status status = SF_OK;
    for (size_t i = 0; i < SF_MAX_DEVICES; i++) {
        struct sf_device *device = reading->devices[i];
        sf_status waited = device ? device->ops->await_copies(device) : SF_OK;
        status = status == SF_OK ? waited : status;
    }
    return status;
}

static sf_status place(struct sf_piece *piece, const uint8_t *chunk)
{
    const uint8_t *from = chunk + piece->skip_bytes;
    if (!piece->device) {
        memcpy(piece->to, from, piece->size_bytes);
        return SF_OK;
    }
    piece->expected = piece->size_bytes == piece->whole_bytes
                          ? piece->chunk.digest
                          : sf_digest_of(from, piece->size_bytes);
    return piece->device->ops->copy(piece->device, SF_TO_DEVICE, piece->to, from,
                                    piece->size_bytes);
}

static sf_status place_all(const struct reading *reading, const struct sf_extent *extent)
{
    const uint8_t *chunk = NULL;
    for (size_t i = 0; i < extent->piece_count; i++) {
        struct sf_piece *piece = &extent->pieces[i];
        if (i == 0 || !sf_pieces_share_chunk(piece, piece - 1)) {
            if (piece->chunk.codec != SF_CODEC_NONE && sf_unpacker_is_full(extent->unpacker))
                SF_TRY(await_copies(reading));
            chunk = sf_extent_chunk(extent, piece);
            SF_TRY(sf_unpack(extent->unpacker, piece->segment, &piece->chunk, piece->whole_bytes,
                             &chunk));
        }
        SF_TRY(place(piece, chunk));
    }
    return SF_OK;
}

static sf_status deliver(void *context, const struct sf_extent *extent)
{
    struct sf_error error = {0};
    sf_error_keep(&error, place_all(context, extent));
    sf_error_keep(&error, await_copies(context));
    return sf_error_raise(&error);
}

static sf_status check_arrival(const struct sf_fetch *fetch, struct sf_device *device,
                               struct sf_kernel_task *tasks)
{
    size_t count = 0;
    for (size_t i = 0; i < fetch->piece_count; i++)
        if (fetch->pieces[i].device == device)
            tasks[count++] = (struct sf_kernel_task){.source = fetch->pieces[i].to,
                                                     .size = fetch->pieces[i].size_bytes};
    SF_TRY(sf_device_run(device, SF_KERNEL_DIGEST, tasks, count));
    for (size_t i = 0; i < fetch->piece_count; i++)
        if (fetch->pieces[i].device == device &&
            !sf_digest_equal((tasks++)->digest, fetch->pieces[i].expected))
            return sf_fail(
                SF_DEVICE,
                "bytes that were read intact differ on GPU %d. Stop whatever else writes "
                "to these tensors; if nothing does, test the GPU",
                device->ordinal);
    return SF_OK;
}

static sf_status read_targets(struct reading *reading, const struct sf_part *part,
                              const struct sf_target *targets, size_t count)
{
    for (size_t i = 0; i < count; i++)
        SF_TRY(add_target(reading, part, &targets[i]));
    SF_TRY(sf_fetch_watched(&reading->fetch));
    for (size_t i = 0; i < SF_MAX_DEVICES; i++) {
        struct sf_device *device = reading->devices[i];
        struct sf_task_list list = {0};
        if (!device)
            continue;
        SF_TRY(sf_task_list_reserve(&list, device, reading->fetch.piece_count));
        sf_status status = check_arrival(&reading->fetch, device, list.tasks);
        sf_task_list_free(&list, device);
        SF_TRY(status);
    }
    return SF_OK;
}

sf_status sf_load_part(const struct sf_part *part, const struct sf_target *targets, size_t count,
                       uint64_t spare_limit, struct sf_read_ahead *ahead, const char *what)
{
    struct reading reading = {.fetch = {.deliver = deliver, .context = &reading, .ahead = ahead},
                              .spare_limit = spare_limit};
    sf_status status = read_targets(&reading, part, targets, count);
    free(reading.fetch.pieces);
    if (reading.fetch.pin_for)
        sf_regions_reclaim(SF_RECLAIM_SECONDS);
    SF_TRY(status);
    if (reading.fetch.dirty_padding)
        sf_warn("%s loaded intact, but the padding of %s is damaged. Check the drive", what,
                reading.fetch.dirty_padding->name);
    if (part->index_damage.status != SF_OK)
        sf_warn("%s loaded intact, but %s. Check the drive", what, part->index_damage.message);
    return SF_OK;
}
