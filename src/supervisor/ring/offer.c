/* Makes, encodes and searches an offer. */
#include "supervisor/ring/offer.h"

#include "volume/record.h"

#define MAX_OFFER_BYTES SF_GIB
enum { ENTRY_BYTES = 28 };

static struct sf_digest key_in_copy(uint32_t rank, const struct sf_index *index, size_t number)
{
    const struct sf_chunk *chunk = &index->chunks[number];
    uint64_t words[] = {chunk->digest.low, chunk->digest.high, rank, chunk->offset,
                        sf_padded_bytes(index, number)};
    return sf_digest_of(words, sizeof words);
}

static int key_order(const void *a, const void *b)
{
    const struct sf_digest *x = a;
    const struct sf_digest *y = b;
    return x->high != y->high ? SF_COMPARE(x->high, y->high) : SF_COMPARE(x->low, y->low);
}

static sf_status add(struct sf_offer *offer, struct sf_offered_chunk chunk)
{
    SF_TRY(sf_grow(&offer->chunks, offer->count, &offer->capacity, sizeof chunk));
    offer->chunks[offer->count++] = chunk;
    return SF_OK;
}

sf_status sf_offer_from_image(struct sf_offer *offer, uint32_t rank, const struct sf_chunk *chunk)
{
    return add(offer, (struct sf_offered_chunk){chunk->digest, chunk->offset, rank});
}

sf_status sf_offer_from_copy(struct sf_offer *offer, uint32_t rank, const struct sf_index *index,
                             size_t number)
{
    return add(offer,
               (struct sf_offered_chunk){key_in_copy(rank, index, number), 0, SF_IN_PREVIOUS_COPY});
}

static struct sf_name_text name_of(struct sf_id id)
{
    return sf_name_format(&(struct sf_name){.kind = SF_KIND_DATA, .part = SF_OFFER_PART, .id = id});
}

sf_status sf_offer_write(struct sf_volume *volume, struct sf_id id, struct sf_offer *offer)
{
    struct sf_encoder out = {0};
    sf_sort(offer->chunks, offer->count, sizeof *offer->chunks, key_order);
    sf_put_text(&out, sf_name_of(SF_KIND_COMMIT, offer->previous).text);
    sf_put_u64(&out, offer->count);
    for (size_t i = 0; i < offer->count; i++) {
        sf_put_digest(&out, offer->chunks[i].key);
        sf_put_u32(&out, offer->chunks[i].rank);
        sf_put_u64(&out, offer->chunks[i].offset);
    }
    sf_status status = out.failed ? sf_fail_memory()
                                  : sf_record_write(volume, name_of(id).text, out.data, out.size);
    free(out.data);
    return status;
}

static sf_status decode(struct sf_decoder in, struct sf_offer *offer)
{
    struct sf_name previous;
    in.failed |= !sf_name_parse(sf_get_text(&in, SF_SEGMENT_NAME_BYTES - 1), &previous);
    offer->previous = previous.id;
    for (size_t left = sf_get_count(&in, ENTRY_BYTES, SIZE_MAX); left > 0; left--) {
        struct sf_offered_chunk chunk = {.key = sf_get_digest(&in)};
        chunk.rank = sf_get_u32(&in);
        chunk.offset = sf_get_u64(&in);
        SF_TRY(add(offer, chunk));
    }
    return in.failed ? sf_fail(SF_DAMAGED, "its list of chunks is malformed. Check its version")
                     : SF_OK;
}

sf_status sf_offer_read(struct sf_volume *volume, struct sf_id id, struct sf_offer *offer)
{
    uint8_t *data;
    size_t size;
    SF_TRY(sf_record_read(volume, name_of(id).text, MAX_OFFER_BYTES, &data, &size));
    sf_status status = decode((struct sf_decoder){.at = data, .left = size}, offer);
    free(data);
    return status;
}

const struct sf_offered_chunk *sf_offer_find(const struct sf_offer *offer, uint32_t rank,
                                             const struct sf_index *index, size_t number)
{
    struct sf_digest keys[] = {index->chunks[number].digest, key_in_copy(rank, index, number)};
    const struct sf_offered_chunk *found = NULL;
    for (size_t i = 0; !found && i < SF_COUNT(keys); i++)
        found = sf_find(&keys[i], offer->chunks, offer->count, sizeof *found, key_order);
    return found;
}
