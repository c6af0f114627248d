/* Writes, publishes, loads and reads an image's description. */
#include "shm/image.h"

#include "base/bytes.h"

enum { RANGE_BYTES = 28, MAX_TABLE_BYTES = 1 << 28 };

struct header {
    uint64_t table_at, table_bytes;
    struct sf_digest digest;
};

struct sf_image sf_image_at(const struct sf_shm *shm, size_t entry, size_t number)
{
    return (struct sf_image){.fd = shm->file.fd,
                             .entry = entry,
                             .start = sf_arena_offset(entry) + number * SF_DESCRIPTION_BYTES,
                             .used_bytes = SF_IO_ALIGN};
}

void sf_image_free(struct sf_image *image)
{
    free(image->ranges);
    *image = (struct sf_image){
        .fd = image->fd, .entry = image->entry, .start = image->start, .used_bytes = SF_IO_ALIGN};
}

static sf_status move_bytes(const struct sf_image *image, bool write, void *data, size_t size,
                            uint64_t place)
{
    int failure = sf_move_at(image->fd, write, data, size, place);
    return failure ? sf_fail_errno(failure, "cannot %s the memory of `stillframe run`",
                                   write ? "write to" : "read")
                   : SF_OK;
}

sf_status sf_image_revoke(struct sf_image *image)
{
    sf_image_free(image);
    return move_bytes(image, true, &(struct header){0}, sizeof(struct header), image->start);
}

sf_status sf_image_add(struct sf_image *image, struct sf_image_range range)
{
    SF_TRY(sf_grow(&image->ranges, image->range_count, &image->range_capacity, sizeof range));
    image->ranges[image->range_count++] = range;
    return SF_OK;
}

static sf_status append(struct sf_image *image, void *data, size_t size, uint64_t *place)
{
    if (size > SF_DESCRIPTION_BYTES - image->used_bytes)
        return sf_fail(SF_NO_MEMORY, "the snapshot's description is too large. Use fewer tensors");
    *place = image->start + image->used_bytes;
    image->used_bytes += size;
    return move_bytes(image, true, data, size, *place);
}

sf_status sf_image_write(struct sf_image *image, enum sf_kind kind, const struct sf_io *io)
{
    struct sf_image_range range = {kind, io->offset, io->size, 0};
    SF_TRY(append(image, io->data, io->size, &range.place));
    return sf_image_add(image, range);
}

static int range_order(const void *a, const void *b)
{
    const struct sf_image_range *x = a;
    const struct sf_image_range *y = b;
    return x->kind != y->kind ? SF_COMPARE(x->kind, y->kind) : SF_COMPARE(x->offset, y->offset);
}

sf_status sf_image_publish(struct sf_image *image)
{
    sf_sort(image->ranges, image->range_count, sizeof *image->ranges, range_order);
    struct sf_encoder out = {0};
    sf_put_text(&out, sf_name_of(SF_KIND_COMMIT, image->id).text);
    sf_put_u32(&out, image->rank);
    sf_put_u32(&out, image->ranks);
    sf_put_u32(&out, image->owed);
    for (size_t i = 0; i < SF_IMAGE_FILES; i++)
        sf_put_u64(&out, image->file_bytes[i]);
    sf_put_u64(&out, image->range_count);
    for (size_t i = 0; i < image->range_count; i++) {
        sf_put_u32(&out, image->ranges[i].kind);
        sf_put_u64(&out, image->ranges[i].offset);
        sf_put_u64(&out, image->ranges[i].size);
        sf_put_u64(&out, image->ranges[i].place);
    }
    struct header header = {.table_bytes = out.size};
    sf_status status =
        out.failed ? sf_fail_memory() : append(image, out.data, out.size, &header.table_at);
    if (status == SF_OK) {
        header.digest = sf_digest_of(out.data, out.size);
        status = move_bytes(image, true, &header, sizeof header, image->start);
    }
    free(out.data);
    return status;
}

static sf_status decode(struct sf_image *image, struct sf_decoder in)
{
    struct sf_name name;
    in.failed |= !sf_name_parse(sf_get_text(&in, SF_SEGMENT_NAME_BYTES - 1), &name);
    image->id = name.id;
    image->rank = sf_get_u32(&in);
    image->ranks = sf_get_u32(&in);
    image->owed = sf_get_u32(&in);
    for (size_t i = 0; i < SF_IMAGE_FILES; i++) {
        image->file_bytes[i] = sf_get_u64(&in);
        in.failed |= image->file_bytes[i] >= SF_ARENA_BYTES;
    }
    uint64_t arena = sf_arena_offset(image->entry);
    for (size_t left = sf_get_count(&in, RANGE_BYTES, SIZE_MAX); left > 0; left--) {
        struct sf_image_range range = {.kind = (enum sf_kind)sf_get_u32(&in)};
        range.offset = sf_get_u64(&in);
        range.size = sf_get_u64(&in);
        range.place = sf_get_u64(&in);
        in.failed |= (range.offset | range.size | (range.place - arena)) >= SF_ARENA_BYTES;
        SF_TRY(sf_image_add(image, range));
    }
    return in.failed || image->rank >= image->ranks ? SF_NOT_FOUND : SF_OK;
}

sf_status sf_image_load(struct sf_image *image)
{
    struct header header;
    SF_TRY(move_bytes(image, false, &header, sizeof header, image->start));
    if (header.table_bytes == 0 || header.table_bytes > MAX_TABLE_BYTES ||
        header.table_at - image->start >= SF_DESCRIPTION_BYTES)
        return SF_NOT_FOUND;
    uint8_t *table = malloc(header.table_bytes);
    sf_status status = table ? move_bytes(image, false, table, header.table_bytes, header.table_at)
                             : sf_fail_memory();
    if (status == SF_OK)
        status = sf_digest_equal(header.digest, sf_digest_of(table, header.table_bytes))
                     ? decode(image, (struct sf_decoder){.at = table, .left = header.table_bytes})
                     : SF_NOT_FOUND;
    free(table);
    if (status != SF_OK)
        sf_image_free(image);
    return status;
}

static int byte_order(const void *key, const void *item)
{
    const struct sf_image_range *byte = key;
    const struct sf_image_range *range = item;
    bool within = byte->kind == range->kind && byte->offset - range->offset < range->size;
    return within ? 0 : range_order(byte, range);
}

sf_status sf_image_read(const struct sf_image *image, enum sf_kind kind, const struct sf_io *io)
{
    for (size_t done = 0; done < io->size;) {
        struct sf_image_range byte = {.kind = kind, .offset = io->offset + done};
        const struct sf_image_range *range =
            sf_find(&byte, image->ranges, image->range_count, sizeof byte, byte_order);
        if (!range || range->size == 0)
            return sf_fail(SF_DAMAGED, "a part of its image is missing");
        uint64_t skip = byte.offset - range->offset;
        size_t size = sf_min(io->size - done, range->size - skip);
        SF_TRY(move_bytes(image, false, io->data + done, size, range->place + skip));
        done += size;
    }
    return SF_OK;
}

static int place_order(const void *a, const void *b)
{
    return SF_COMPARE(((const struct sf_image_range *)a)->place,
                      ((const struct sf_image_range *)b)->place);
}

void sf_arena_trim(const struct sf_shm *shm, size_t entry, uint64_t wanted)
{
    struct sf_image kept = {0};
    sf_status status = SF_OK;
    for (size_t number = 0; number < SF_IMAGES; number++) {
        struct sf_image image = sf_image_at(shm, entry, number);
        uint64_t serial = sf_image_load(&image) == SF_OK ? sf_serial_of(image.id) : 0;
        bool stays =
            serial == wanted || sf_is_pinned(&shm->header->entries[entry].protection, serial);
        for (size_t i = 0; stays && status == SF_OK && i < image.range_count; i++)
            status = sf_image_add(&kept, image.ranges[i]);
        if (serial && !stays && status == SF_OK)
            status = sf_image_revoke(&image);
        sf_image_free(&image);
    }
    sf_sort(kept.ranges, kept.range_count, sizeof *kept.ranges, place_order);
    uint64_t from = sf_slots_offset(entry), end = sf_arena_offset(entry + 1);
    for (size_t i = 0; status == SF_OK && i <= kept.range_count; i++) {
        uint64_t to = i < kept.range_count ? kept.ranges[i].place : end;
        if (to < from)
            continue;
        sf_shm_free_range(shm, from, to - from);
        from = to + (i < kept.range_count ? kept.ranges[i].size : 0);
    }
    if (status == SF_OK && kept.range_count == 0)
        sf_shm_free_arena(shm, entry);
    free(kept.ranges);
}
