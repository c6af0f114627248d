/*
 * A segment, with its long runs of zeros left out:
 *
 *   u8 pages of data, u8 pages of index, u8 flags | the trailer's first fields | entries | data
 */
#include "fuzz/memory_volume.h"
#include "volume/audit.h"
#include "volume/record.h"

#define NAME "segment"
enum { TRAILER_BYTES = 64, FIELDS_BYTES = 32, MAX_PAGES = 8 };
enum { WRONG_CHUNKS = 1, WRONG_ENTRIES = 2, NAMELESS = 4 };

static void put_at(uint8_t *at, size_t room, struct sf_decoder bytes)
{
    memcpy(at, bytes.at, sf_min(room, bytes.left));
}

static void seal_bytes(uint8_t *at, const void *bytes, size_t size)
{
    struct sf_digest digest = sf_digest_of(bytes, size);
    sf_put_digest(
        &(struct sf_encoder){.data = memset(at, 0, sizeof digest), .capacity = sizeof digest},
        digest);
}

static void seal_chunks(uint8_t *file, size_t data_bytes, size_t entries_bytes)
{
    struct sf_decoder in = {.at = file + data_bytes, .left = entries_bytes};
    for (uint8_t *entry = file + data_bytes;; entry += SF_CHUNK_ENTRY_BYTES) {
        struct sf_chunk chunk = sf_get_chunk(&in);
        if (in.failed || chunk.offset + chunk.stored_bytes > data_bytes)
            return;
        uint8_t *data = file + chunk.offset;
        size_t own = sizeof chunk.digest;
        if (chunk.codec == SF_CODEC_FLOAT && chunk.stored_bytes >= own)
            seal_bytes(data, data + own, chunk.stored_bytes - own);
        seal_bytes(entry + SF_CHUNK_ENTRY_BYTES - own, data, chunk.stored_bytes);
    }
}

static struct sf_segment *build(struct sf_decoder in)
{
    size_t data_bytes = (size_t)(next_byte(&in) % MAX_PAGES) * SF_IO_ALIGN;
    size_t room = (size_t)(1 + next_byte(&in) % MAX_PAGES) * SF_IO_ALIGN - TRAILER_BYTES;
    uint8_t flags = next_byte(&in);
    size_t size = data_bytes + room + TRAILER_BYTES;
    uint8_t *file = sf_allocate_for_io(size), *trailer = file + data_bytes + room;
    put_at(trailer, FIELDS_BYTES, next_part(&in));
    put_at(file + data_bytes, room, next_part(&in));
    put_at(file, data_bytes, in);

    if (!(flags & WRONG_CHUNKS))
        seal_chunks(file, data_bytes, room);
    if (!(flags & WRONG_ENTRIES))
        seal_bytes(trailer + FIELDS_BYTES, file + data_bytes, room);
    enum { SEALED_BYTES = TRAILER_BYTES - sizeof(struct sf_digest) };
    uint8_t named[SEALED_BYTES + sizeof NAME];
    memcpy(mempcpy(named, trailer, SEALED_BYTES), NAME, sizeof NAME);
    seal_bytes(trailer + SEALED_BYTES, named, flags & NAMELESS ? SEALED_BYTES : sizeof named - 1);

    struct sf_segment *segment;
    OK(memory_volume.ops->create(&memory_volume, NAME, size, &segment));
    OK(sf_segment_write(segment, 0, file, size));
    OK(memory_volume.ops->seal(segment));
    free(file);
    return segment;
}

static void require_sound(const struct sf_segment *segment, const struct sf_index *index)
{
    uint64_t end = 0;
    for (size_t i = 0; i < index->count; i++) {
        REQUIRE(index->chunks[i].offset == end && index->chunks[i].stored_bytes > 0);
        end += index->chunks[i].stored_bytes + sf_index_padding(index, i);
        REQUIRE(end > index->chunks[i].offset);
    }
    REQUIRE(end == index->data_bytes && sf_index_segment_bytes(index) <= segment->size);

    struct sf_segment *copy;
    struct sf_index again;
    OK(memory_volume.ops->create(&memory_volume, "copy", segment->size, &copy));
    OK(sf_index_write(copy, index));
    OK(sf_index_read(copy, &again));
    REQUIRE(again.count == index->count && again.data_bytes == index->data_bytes);
    REQUIRE(memcmp(again.chunks, index->chunks, index->count * sizeof *index->chunks) == 0);
    free(again.chunks);
    sf_segment_close(copy);
}

bool fuzz(struct sf_decoder in)
{
    static _Alignas(SF_IO_ALIGN) uint8_t buffer[2 * MAX_PAGES * SF_IO_ALIGN];
    struct sf_segment *segment = build(in);
    struct sf_index index = {0};
    sf_status status = sf_index_read(segment, &index);
    REQUIRE(status == SF_OK || status == SF_DAMAGED || status == SF_UNSUPPORTED);
    if (status == SF_OK)
        require_sound(segment, &index);

    struct sf_audit audit = {.buffer = &(struct sf_region){.data = buffer}};
    bool whole =
        sf_audit_segment(&memory_volume, NAME, &audit) == SF_OK && audit.verdict.health == SF_WHOLE;
    REQUIRE(status == SF_OK || !whole);
    uint8_t *record = NULL;
    size_t size;
    if (sf_record_read_from(segment, 4 * (size_t)SF_IO_ALIGN, &record, &size) == SF_OK)
        REQUIRE(whole && size <= index.data_bytes);
    free(record);
    free(index.chunks);
    sf_segment_close(segment);
    memory_clear();
    return whole;
}

static void add_index(struct sf_index index)
{
    static _Alignas(SF_IO_ALIGN) uint8_t page[SF_IO_ALIGN];
    struct sf_segment *segment;
    OK(memory_volume.ops->create(&memory_volume, NAME, sf_index_segment_bytes(&index), &segment));
    OK(sf_index_write(segment, &index));
    OK(sf_segment_read(segment, index.data_bytes, page, sizeof page));
    sf_segment_close(segment);

    struct sf_encoder seed = {0};
    sf_put_bytes(&seed, (uint8_t[]){(uint8_t)(index.data_bytes / SF_IO_ALIGN), 0, 0}, 3);
    sf_put_bytes(&seed, page + sizeof page - TRAILER_BYTES, FIELDS_BYTES);
    end_part(&seed);
    sf_put_bytes(&seed, page, index.count * SF_CHUNK_ENTRY_BYTES);
    end_part(&seed);
    sf_put_text(&seed, "data");
    add_seed(&seed);
}

void make_seeds(void)
{
    add_index((struct sf_index){0});
    add_index((struct sf_index){(struct sf_chunk[]){{.stored_bytes = 5}}, 1, SF_IO_ALIGN});
    add_index((struct sf_index){
        (struct sf_chunk[]){{.stored_bytes = 10},
                            {.offset = 64, .stored_bytes = 4000, .codec = SF_CODEC_FLOAT},
                            {.offset = 8192, .stored_bytes = 4096}},
        3, 12288});
}
