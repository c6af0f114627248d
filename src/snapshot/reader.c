/* The capture backwards: from the store, checked, through small buffers, into live memory. */
#include "snapshot/reader.h"

#include "base/log.h"
#include "snapshot/spare.h"

#include <inttypes.h>
#include <string.h>

static void present(struct sf_reader *reader)
{
    const struct sf_choice *choice = &reader->choice;
    const struct sf_manifest *manifest = &choice->part.manifest;
    reader->damage.status = SF_OK;
    reader->info = sf_catalog_info(&choice->catalog, choice->listed, &reader->name);
    reader->contents = (struct sf_contents){
        .info = &reader->info,
        .values = manifest->values,
        .tensors = manifest->tensors,
        .tensor_count = manifest->tensor_count,
        .buffer_bytes = manifest->buffer_bytes,
        .buffer_count = manifest->buffer_count,
    };
}

sf_status sf_reader_open(const char *location, const struct sf_selector *selector,
                         sf_reader **opened)
{
    struct sf_reader *reader = sf_allocate(1, sizeof *reader);
    if (!reader)
        return sf_fail_memory();
    sf_status status = sf_choice_open(&reader->choice, location, selector);
    if (status != SF_OK) {
        sf_reader_close(reader);
        return status;
    }
    *opened = reader;
    reader->spare_limit = SF_AUTO;
    present(reader);
    return SF_OK;
}

const struct sf_contents *sf_reader_contents(const sf_reader *reader)
{
    return &reader->contents;
}

void sf_reader_limit_spare(sf_reader *reader, uint64_t spare_bytes)
{
    reader->spare_limit = spare_bytes;
}

sf_status sf_reader_fall_back(sf_reader *reader)
{
    if (reader->damage.status != SF_DAMAGED || !reader->choice.listed)
        return sf_fail(SF_INVALID, "no damage was found. Fall back only after SF_DAMAGED");
    SF_TRY(sf_choice_fall_back(&reader->choice, &reader->damage));
    present(reader);
    return SF_OK;
}

void sf_reader_close(sf_reader *reader)
{
    if (reader)
        sf_choice_close(&reader->choice);
    free(reader);
}

struct reading {
    struct sf_fetch fetch;
    size_t capacity;
    uint64_t spare_limit;
    struct sf_device *devices[SF_MAX_DEVICES];
};

static sf_status find_device(struct reading *reading, int64_t ordinal, struct sf_device **device)
{
    *device = NULL;
    if (ordinal == SF_HOST)
        return SF_OK;
    if (!reading->devices[ordinal]) {
        SF_TRY(sf_device_get((int)ordinal, device));
        /* Work that is still queued could write to the targets after the restore has. */
        SF_TRY((*device)->ops->await_all(*device));
        reading->fetch.pin_for = reading->devices[ordinal] = *device;
        reading->fetch.spare_bytes = sf_spare_limit(
            &(struct sf_spare){.device = *device, .limit_bytes = reading->spare_limit});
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
        piece.size_bytes = (uint32_t)sf_min(piece.chunk.stored_bytes - piece.skip_bytes,
                                            target->size_bytes - done);
        piece.to = (uint8_t *)target->data + done;
        SF_TRY(find_device(reading, target->device, &piece.device));
        SF_TRY(sf_grow(&fetch->pieces, fetch->piece_count, &reading->capacity, sizeof piece));
        fetch->pieces[fetch->piece_count++] = piece;
        done += piece.size_bytes;
    }
    return SF_OK;
}

static sf_status deliver(void *context, const struct sf_extent *extent)
{
    const struct reading *reading = context;
    sf_status status = SF_OK;
    for (size_t i = 0; i < extent->piece_count && status == SF_OK; i++) {
        struct sf_piece *piece = &extent->pieces[i];
        const uint8_t *from =
            extent->buffer->data + (piece->chunk.offset - extent->offset) + piece->skip_bytes;
        if (!piece->device) {
            memcpy(piece->to, from, piece->size_bytes);
            continue;
        }
        piece->expected = piece->size_bytes == piece->chunk.stored_bytes
                              ? piece->chunk.digest
                              : sf_digest_of(from, piece->size_bytes);
        status = piece->device->ops->copy(piece->device, SF_TO_DEVICE, piece->to, from,
                                          piece->size_bytes);
    }
    for (size_t i = 0; i < SF_MAX_DEVICES; i++) {
        struct sf_device *device = reading->devices[i];
        sf_status waited = device ? device->ops->await_copies(device) : SF_OK;
        status = status == SF_OK ? waited : status;
    }
    return status;
}

static sf_status check_arrival(const struct sf_fetch *fetch, struct sf_device *device,
                               struct sf_job *jobs)
{
    size_t count = 0;
    for (size_t i = 0; i < fetch->piece_count; i++)
        if (fetch->pieces[i].device == device)
            jobs[count++] =
                (struct sf_job){.source = fetch->pieces[i].to, .size = fetch->pieces[i].size_bytes};
    SF_TRY(device->ops->launch(device, NULL, SF_KERNEL_DIGEST, jobs, count));
    SF_TRY(device->ops->await_all(device));
    for (size_t i = 0; i < fetch->piece_count; i++)
        if (fetch->pieces[i].device == device &&
            !sf_digest_equal((jobs++)->digest, fetch->pieces[i].expected))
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
    SF_TRY(sf_fetch_run(&reading->fetch));
    for (size_t i = 0; i < SF_MAX_DEVICES; i++) {
        struct sf_device *device = reading->devices[i];
        struct sf_job *jobs;
        if (!device)
            continue;
        SF_TRY(device->ops->allocate_jobs(device, reading->fetch.piece_count, &jobs));
        sf_status status = check_arrival(&reading->fetch, device, jobs);
        device->ops->release_jobs(device, jobs);
        SF_TRY(status);
    }
    return SF_OK;
}

sf_status sf_reader_read(sf_reader *reader, const struct sf_target *targets, size_t count)
{
    const struct sf_part *part = &reader->choice.part;
    const char *location = reader->choice.catalog.volume->location;
    if (!reader->choice.listed)
        return sf_fail(SF_INVALID, "the reader has no snapshot left. Close it");
    struct reading reading = {.fetch = {.deliver = deliver, .context = &reading},
                              .spare_limit = reader->spare_limit};
    sf_status status = read_targets(&reading, part, targets, count);
    free(reading.fetch.pieces);
    if (status != SF_OK) {
        sf_error_keep(&reader->damage, status == SF_DAMAGED ? status : SF_OK);
        sf_error_prefix("cannot load step %" PRId64 " of %s", reader->info.step, location);
        return status;
    }
    if (reading.fetch.dirty_padding)
        sf_warn("step %" PRId64 " of %s loaded intact, but the padding of %s is damaged. Check the "
                "drive",
                reader->info.step, location, reading.fetch.dirty_padding->name);
    if (part->index_damage.status != SF_OK)
        sf_warn("step %" PRId64 " of %s loaded intact, but %s. Check the drive", reader->info.step,
                location, part->index_damage.message);
    return SF_OK;
}
