/* The threads that read, check and deliver extents. */
#include "store/fetch.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/system.h"
#include "store/gpudirect_load.h"

#define EXTENT_BYTES (8 * SF_MIB)
#define MAX_GAP_BYTES (256 * SF_KIB)
enum { USUAL_READERS = 12, MAX_READERS = 32 };

/*
 * A virtual drive may report all that was queued at once. If every reader had a read there, it
 * would then stand idle while they all check. So half of them wait their turn with an empty buffer.
 */
enum { LOCAL_DEPTH = 8, LOCAL_READERS = 2 * LOCAL_DEPTH };

struct fetching {
    struct sf_fetch *fetch;
    struct sf_monitor monitor;
    size_t next_piece;
    size_t free_turns; /* how many more reads may be under way */
    size_t buffer_bytes;
    struct sf_device *gpudirect_to; /* or NULL */
    struct sf_error error;
};

static int piece_order(const void *a, const void *b)
{
    const struct sf_piece *x = a;
    const struct sf_piece *y = b;
    return x->segment_number != y->segment_number ? SF_COMPARE(x->segment_number, y->segment_number)
                                                  : SF_COMPARE(x->chunk.offset, y->chunk.offset);
}

static uint64_t end_of(const struct sf_piece *piece)
{
    return sf_align_up(piece->chunk.offset + piece->chunk.stored_bytes + piece->padding_bytes,
                       SF_IO_ALIGN);
}

static struct sf_extent extent_at(const struct sf_fetch *fetch, size_t first)
{
    struct sf_piece *pieces = &fetch->pieces[first];
    uint64_t start = pieces->chunk.offset / SF_IO_ALIGN * SF_IO_ALIGN;
    uint64_t end = end_of(pieces);
    size_t count = 1;
    for (; first + count < fetch->piece_count; count++) {
        const struct sf_piece *piece = &pieces[count];
        if (piece->segment != pieces->segment || piece->chunk.offset > end + MAX_GAP_BYTES ||
            end_of(piece) - start > EXTENT_BYTES)
            break;
        end = sf_max(end, end_of(piece));
    }
    return (struct sf_extent){
        .offset = start, .size = end - start, .pieces = pieces, .piece_count = count};
}

bool sf_pieces_share_chunk(const struct sf_piece *a, const struct sf_piece *b)
{
    return a->chunk.offset == b->chunk.offset && a->chunk.stored_bytes == b->chunk.stored_bytes &&
           a->chunk.codec == b->chunk.codec && a->whole_bytes == b->whole_bytes &&
           sf_digest_equal(a->chunk.digest, b->chunk.digest);
}

static sf_status fill(const struct sf_fetch *fetch, const struct sf_extent *extent)
{
    struct sf_segment *segment = extent->pieces->segment;
    struct sf_io io = sf_extent_io(extent, false);
    size_t taken = sf_read_ahead_take(fetch->ahead, segment, &io);
    io.data += taken;
    io.offset += taken;
    io.size -= taken;
    return io.size > 0 ? sf_segment_transfer(segment, io) : SF_OK;
}

static sf_status check(const struct sf_extent *extent, bool *dirty)
{
    struct sf_segment *segment = extent->pieces->segment;
    *dirty = false;
    for (size_t i = 0; i < extent->piece_count; i++) {
        const struct sf_piece *piece = &extent->pieces[i];
        const struct sf_chunk *chunk = &piece->chunk;
        if (piece->unchecked || (i > 0 && sf_pieces_share_chunk(piece, piece - 1)))
            continue;
        const uint8_t *data = sf_extent_chunk(extent, piece);
        SF_TRY(sf_chunk_check(segment, chunk, data));
        *dirty |= !sf_all_zero(data + chunk->stored_bytes, piece->padding_bytes);
    }
    return SF_OK;
}

static sf_status read_verified(const struct sf_extent *extent, bool *dirty)
{
    struct sf_io io = sf_extent_io(extent, false);
    io.verified = true;
    *dirty = false;
    SF_TRY(sf_segment_transfer(extent->pieces->segment, io));
    return check(extent, dirty);
}

/* The caller has taken a turn, which this passes on once the bytes are there. */
static sf_status read_extent(struct fetching *self, const struct sf_extent *extent,
                             struct sf_gpudirect_load *gpudirect, bool *dirty)
{
    const struct sf_fetch *fetch = self->fetch;
    bool loaded;
    sf_status status = sf_gpudirect_load_read(gpudirect, extent, &loaded);
    bool through_host = status == SF_OK && !loaded;
    if (through_host)
        status = fill(fetch, extent);
    sf_lock(&self->monitor);
    self->free_turns++;
    sf_notify_and_unlock(&self->monitor);
    if (!through_host)
        return status;
    if (status == SF_OK)
        status = check(extent, dirty);
    bool redundant = extent->pieces->segment->volume->redundant;
    SF_TRY(redundant && (status == SF_DAMAGED || *dirty) ? read_verified(extent, dirty) : status);
    /* With several copies, the first read may have been of a bad one. */
    if (gpudirect->found_damage && !*dirty && !redundant)
        sf_warn_once("bytes that the NIC wrote to the GPU were wrong, and came again through the "
                     "host. Run `stillframe bench --gpu N` on the location");
    return fetch->deliver ? fetch->deliver(fetch->context, extent) : SF_OK;
}

static void *read_extents(void *context)
{
    struct fetching *self = context;
    struct sf_fetch *fetch = self->fetch;
    struct sf_region buffer;
    sf_status status = sf_region_open_host(&buffer, self->buffer_bytes, fetch->pin_for);
    struct sf_unpacker unpacker = {.pin_for = fetch->pin_for};
    struct sf_gpudirect_load gpudirect;
    sf_gpudirect_load_open(&gpudirect, fetch->pieces->segment->volume, self->gpudirect_to,
                           self->buffer_bytes);

    sf_lock(&self->monitor);
    sf_error_keep(&self->error, status);
    while (self->error.status == SF_OK && self->next_piece < fetch->piece_count) {
        if (self->free_turns == 0) {
            sf_await(&self->monitor);
            continue;
        }
        self->free_turns--;
        struct sf_extent extent = extent_at(fetch, self->next_piece);
        self->next_piece += extent.piece_count;
        extent.buffer = &buffer;
        extent.unpacker = &unpacker;
        bool dirty = false;
        sf_unlock(&self->monitor);
        status = read_extent(self, &extent, &gpudirect, &dirty);
        sf_lock(&self->monitor);
        sf_error_keep(&self->error, status);
        if (fetch->progress.stopped && *fetch->progress.stopped)
            sf_error_keep(&self->error, sf_fail(SF_CANCELLED, "interrupted"));
        if (dirty)
            fetch->dirty_padding = extent.pieces->segment;
        if (fetch->progress.advance)
            fetch->progress.advance(fetch->progress.context, extent.size);
    }
    sf_unlock(&self->monitor);
    sf_gpudirect_load_close(&gpudirect);
    sf_unpacker_close(&unpacker);
    sf_region_close(&buffer);
    return NULL;
}

static size_t readers_for(const struct sf_volume *volume)
{
    if (volume->local)
        return LOCAL_READERS;
    return volume->readers > 0 ? sf_min(volume->readers, MAX_READERS) : USUAL_READERS;
}

sf_status sf_fetch_run(struct sf_fetch *fetch)
{
    sf_sort(fetch->pieces, fetch->piece_count, sizeof *fetch->pieces, piece_order);
    struct fetching self = {.fetch = fetch};
    size_t extent_count = 0;
    for (size_t next = 0; next < fetch->piece_count; extent_count++) {
        struct sf_extent extent = extent_at(fetch, next);
        self.buffer_bytes = sf_max(self.buffer_bytes, extent.size);
        next += extent.piece_count;
    }

    if (extent_count == 0)
        return SF_OK;
    struct sf_volume *volume = fetch->pieces->segment->volume;
    size_t readers = sf_min(readers_for(volume), extent_count);
    self.free_turns = volume->local ? LOCAL_DEPTH : readers;
    if (fetch->pin_for &&
        readers * sf_align_up(self.buffer_bytes, SF_HUGE_PAGE_BYTES) <= fetch->spare_bytes &&
        sf_volume_reaches(volume, &(struct sf_region){.size = self.buffer_bytes}))
        self.gpudirect_to = fetch->pin_for;

    sf_monitor_init(&self.monitor);
    pthread_t threads[MAX_READERS];
    size_t started;
    sf_status status = sf_threads_start(threads, readers, &started, "sf-read", read_extents, &self);
    sf_threads_join(threads, started);
    sf_monitor_destroy(&self.monitor);
    return status == SF_OK ? sf_error_raise(&self.error) : status;
}
