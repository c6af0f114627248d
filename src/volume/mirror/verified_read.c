/*
 * A verified read. The segment's own index says which of its copies is right, a span of chunks at a
 * time.
 */
#include "base/log.h"
#include "volume/mirror/group.h"

#define SPAN_BYTES (SF_CHUNK_BYTES + SF_MAX_PADDING_BYTES + (uint64_t)2 * SF_IO_ALIGN)

void sf_copies_warn_of_damage(struct sf_copies *copies, size_t member)
{
    if (!atomic_exchange(&copies->warned, true))
        sf_warn("going round the copy on %s: %s. Run `stillframe repair`",
                copies->on[member]->volume->location, sf_error_message());
}

static void note_failure(struct sf_copies *copies, size_t member, sf_status status)
{
    if (status == SF_DAMAGED)
        sf_copies_warn_of_damage(copies, member);
    (void)sf_member_excuse(&copies->mirror->group->members[member], status);
}

bool sf_copies_read_index(struct sf_copies *copies, size_t member, struct sf_index *index)
{
    sf_status status = sf_index_read(copies->on[member], index);
    note_failure(copies, member, status);
    return status == SF_OK;
}

/* Only the index vouches for its own bytes, so those come from the copy that it came from. */
static bool read_index_and_tail(struct sf_copies *copies, const struct sf_io *io,
                                struct sf_index *index)
{
    if (index->chunks && io->offset + io->size <= index->data_bytes)
        return true;
    free(index->chunks);
    index->chunks = NULL;
    for (sf_members untried = ~(sf_members)0, next; (next = sf_copies_readable(copies, untried));) {
        size_t member = sf_first_of(next);
        untried &= ~sf_just(member);
        if (!sf_copies_read_index(copies, member, index))
            continue;
        size_t skip = sf_min(io->size, index->data_bytes - sf_min(index->data_bytes, io->offset));
        sf_status status = sf_segment_read(copies->on[member], io->offset + skip, io->data + skip,
                                           io->size - skip);
        if (status == SF_OK)
            return true;
        note_failure(copies, member, status);
        free(index->chunks);
        index->chunks = NULL;
    }
    return false;
}

static bool read_span(struct sf_copies *copies, const struct sf_index *index,
                      const struct sf_span *span, uint8_t *buffer)
{
    for (sf_members untried = ~(sf_members)0, next; (next = sf_copies_readable(copies, untried));) {
        size_t member = sf_first_of(next);
        untried &= ~sf_just(member);
        sf_status status = sf_span_read(copies->on[member], index, span,
                                        (struct sf_io){.data = buffer, .verified = true});
        if (status == SF_OK)
            return true;
        note_failure(copies, member, status);
    }
    return false;
}

static sf_status read_unchecked(struct sf_copies *copies, struct sf_io io)
{
    io.verified = false;
    return sf_segment_transfer(&copies->base, io);
}

/* The chunk that a byte of the data lies in, or in whose padding. */
static size_t chunk_at(const struct sf_index *index, uint64_t offset)
{
    size_t low = 0;
    for (size_t high = index->count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(index->chunks[middle].offset <= offset ? &low : &high) = middle;
    }
    return low;
}

static sf_status read_data(struct sf_copies *copies, const struct sf_index *index,
                           const struct sf_io *io, uint8_t *buffer, bool *intact)
{
    uint64_t end = sf_min(io->offset + io->size, index->data_bytes);
    struct sf_span span = {.end = chunk_at(index, io->offset)};
    for (uint64_t at = io->offset, to; at < end; at = to) {
        span = sf_index_span(index, span.end, SPAN_BYTES);
        if (!read_span(copies, index, &span, buffer)) {
            *intact = false;
            SF_TRY(read_unchecked(
                copies, (struct sf_io){.data = buffer, .offset = span.offset, .size = span.size}));
        }
        to = sf_min(end, span.end < index->count ? index->chunks[span.end].offset : end);
        memcpy(io->data + (at - io->offset), buffer + (at - span.offset), to - at);
    }
    return SF_OK;
}

sf_status sf_copies_read_verified(struct sf_copies *copies, const struct sf_io *io,
                                  struct sf_index *index, bool *intact)
{
    if (!(*intact = read_index_and_tail(copies, io, index)))
        return read_unchecked(copies, *io);
    uint8_t *buffer = sf_allocate_for_io(sf_min(SPAN_BYTES, index->data_bytes));
    sf_status status = buffer ? read_data(copies, index, io, buffer, intact) : sf_fail_memory();
    free(buffer);
    return status;
}
