/* Offers the chunks that a machine has, and completes a copy from them. */
#include "supervisor/ring/copies.h"

#include "store/catalog.h"
#include "supervisor/ring/offer.h"
#include "volume/memory/memory.h"
#include "volume/record.h"

static struct sf_name_text name_of_loans(struct sf_name data)
{
    data.part = SF_LOANS_PART;
    return sf_name_format(&data);
}

sf_status sf_loans_read(struct sf_volume *copies, struct sf_name data, struct sf_loans *loans)
{
    uint8_t *bytes;
    size_t size;
    SF_TRY(sf_record_read(copies, name_of_loans(data).text, SF_MAX_CHUNKS * sizeof *loans->all,
                          &bytes, &size));
    *loans = (struct sf_loans){(struct sf_loan *)bytes, size / sizeof *loans->all};
    return SF_OK;
}

/* The first loan that ends after `offset`, or the end of them. */
static const struct sf_loan *loan_from(const struct sf_loans *loans, uint64_t offset)
{
    size_t low = 0;
    for (size_t high = loans->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (loans->all[middle].offset + loans->all[middle].padded_size > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return loans->all + low;
}

sf_status sf_loans_fill(const struct sf_loans *loans, const struct sf_view *view, struct sf_id id,
                        const struct sf_io *io)
{
    uint64_t end = io->offset + io->size;
    for (const struct sf_loan *at = loan_from(loans, io->offset);
         at < loans->all + loans->count && at->offset < end; at++) {
        const struct sf_image *lender = sf_view_find(view, id, (uint32_t)at->lender_rank);
        if (!lender)
            return sf_fail(SF_DAMAGED, "the image that has its replicated tensors is gone");
        uint64_t from = sf_max(at->offset, io->offset);
        uint64_t to = sf_max(from, sf_min(at->offset + at->size, end));
        memset(io->data + (to - io->offset), 0, sf_min(at->offset + at->padded_size, end) - to);
        SF_TRY(sf_image_read(lender, SF_KIND_DATA,
                             &(struct sf_io){.data = io->data + (from - io->offset),
                                             .offset = at->lender_offset + (from - at->offset),
                                             .size = to - from}));
    }
    return SF_OK;
}

sf_status sf_read_index_of(struct sf_volume *volume, const struct sf_name *data,
                           struct sf_index *index)
{
    struct sf_segment *segment;
    SF_TRY(volume->ops->open(volume, sf_name_format(data).text, &segment));
    sf_status status = sf_index_read(segment, index);
    sf_segment_close(segment);
    return status;
}

/* ---- The offer ---- */

static sf_status offer_image(struct sf_offer *offer, struct sf_view *view,
                             const struct sf_image *image)
{
    struct sf_index index;
    struct sf_name data = {.kind = SF_KIND_DATA, .rank = image->rank, .id = image->id};
    SF_TRY(sf_read_index_of(&view->volume, &data, &index));
    sf_status status = SF_OK;
    for (size_t i = 0; status == SF_OK && i < index.count; i++)
        status = sf_offer_from_image(offer, image->rank, &index.chunks[i]);
    free(index.chunks);
    return status;
}

/* A loan is not passed on, since its image goes along with that copy. */
static sf_status offer_copy(struct sf_offer *offer, struct sf_volume *copies,
                            const struct sf_name *data)
{
    struct sf_index index = {0};
    struct sf_loans loans = {0};
    sf_status status = sf_loans_read(copies, *data, &loans);
    if (status == SF_OK)
        status = sf_read_index_of(copies, data, &index);
    for (size_t i = 0, lent = 0; status == SF_OK && i < index.count; i++) {
        if (lent < loans.count && loans.all[lent].offset == index.chunks[i].offset)
            lent++;
        else
            status = sf_offer_from_copy(offer, data->rank, &index, i);
    }
    offer->previous = data->id;
    free(index.chunks);
    free(loans.all);
    /* What is damaged is simply sent again. */
    return status == SF_DAMAGED || status == SF_NOT_FOUND ? SF_OK : status;
}

sf_status sf_copies_offer(struct sf_volume *copies, struct sf_view *view, struct sf_id id,
                          uint64_t previous)
{
    struct sf_offer offer = {0};
    struct sf_catalog held = {.volume = copies};
    sf_status status = sf_catalog_refresh(&held);
    for (size_t i = 0; status == SF_OK && i < view->image_count; i++)
        if (sf_id_order(view->images[i].id, id) == 0)
            status = offer_image(&offer, view, &view->images[i]);
    for (size_t i = 0; status == SF_OK && i < held.entry_count; i++) {
        const struct sf_name *name = &held.entries[i].name;
        if (name->kind == SF_KIND_DATA && name->part == 0 && sf_serial_of(name->id) == previous)
            status = offer_copy(&offer, copies, name);
    }
    if (status == SF_OK)
        status = sf_offer_write(copies, id, &offer);
    free(offer.chunks);
    sf_catalog_free(&held);
    return status == SF_EXISTS ? SF_OK : status;
}

/* ---- Completing a copy ---- */

struct completion {
    struct sf_segment *data, *previous;
    struct sf_name name;
    struct sf_offer offer;
    struct sf_index index;
    const struct sf_offered_chunk **sources; /* of each chunk; NULL for one that was sent */
    struct sf_loans loans;
};

/* This comes before any sharing, after which a page no longer shows that it was sent. */
static sf_status find_sources(struct completion *self)
{
    const struct sf_index *index = &self->index;
    for (size_t i = 0; i < index->count; i++)
        if (!sf_memory_segment_has(self->data, index->chunks[i].offset,
                                   sf_padded_bytes(index, i)) &&
            !(self->sources[i] = sf_offer_find(&self->offer, self->name.rank, index, i)))
            return sf_fail(SF_LOST, "a chunk of %s was neither sent nor offered", self->data->name);
    return SF_OK;
}

static sf_status share_unchanged(struct completion *self, uint64_t offset, uint64_t size)
{
    struct sf_volume *copies = self->data->volume;
    struct sf_name previous = {
        .kind = SF_KIND_DATA, .rank = self->name.rank, .id = self->offer.previous};
    if (!self->previous)
        SF_TRY(copies->ops->open(copies, sf_name_format(&previous).text, &self->previous));
    SF_TRY(sf_segment_check_range(self->previous, false, offset, size));
    sf_memory_segment_share(self->data, self->previous, offset, size);
    return SF_OK;
}

static sf_status complete(struct completion *self)
{
    struct sf_volume *copies = self->data->volume;
    SF_TRY(sf_offer_read(copies, self->name.id, &self->offer));
    SF_TRY(sf_index_read(self->data, &self->index));
    self->sources = sf_allocate(self->index.count, sizeof(struct sf_offered_chunk *));
    self->loans.all = sf_allocate(self->index.count, sizeof *self->loans.all);
    SF_CHECK_MEMORY(self->sources && self->loans.all);
    SF_TRY(find_sources(self));
    for (size_t i = 0; i < self->index.count; i++) {
        const struct sf_offered_chunk *source = self->sources[i];
        const struct sf_chunk *chunk = &self->index.chunks[i];
        uint64_t padded_size = sf_padded_bytes(&self->index, i);
        if (source && source->rank == SF_IN_PREVIOUS_COPY)
            SF_TRY(share_unchanged(self, chunk->offset, padded_size));
        else if (source)
            self->loans.all[self->loans.count++] = (struct sf_loan){
                chunk->offset, chunk->stored_bytes, padded_size, source->offset, source->rank};
    }
    /* An empty record could not be read back. */
    struct sf_loan end = {.offset = self->index.data_bytes};
    return sf_record_write(copies, name_of_loans(self->name).text,
                           self->loans.count > 0 ? self->loans.all : &end,
                           sf_max(self->loans.count, 1) * sizeof end);
}

sf_status sf_copy_complete(struct sf_segment *data)
{
    struct completion self = {.data = data};
    sf_name_parse(data->name, &self.name);
    sf_status status = complete(&self);
    sf_segment_close(self.previous);
    free(self.offer.chunks);
    free(self.index.chunks);
    free(self.sources);
    free(self.loans.all);
    return status;
}

sf_status sf_copies_prune(struct sf_volume *copies, const struct sf_shm *shm)
{
    struct sf_catalog held = {.volume = copies};
    sf_status status = sf_catalog_refresh(&held);
    for (size_t i = 0; status == SF_OK && i < held.entry_count; i++) {
        const struct sf_entry *entry = &held.entries[i];
        if (!sf_shm_pins(shm, sf_serial_of(entry->name.id)))
            status = copies->ops->remove(copies, sf_name_format(&entry->name).text, entry->sealed);
    }
    sf_catalog_free(&held);
    return status;
}
