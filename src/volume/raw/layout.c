/* Encodes and decodes a raw drive's header and records. */
#include "volume/raw/layout.h"

#include "base/bytes.h"
#include "base/util.h"

#define MAX_EXTENT_BYTES ((uint64_t)1 << 40)
enum { BODY_BYTES = SF_RAW_PAGE - sizeof(struct sf_digest), MAGIC_BYTES = 8, MIN_EXTENTS = 16 };
_Static_assert(6 * sizeof(uint64_t) + SF_FOLDER_BYTES + SF_SEGMENT_NAME_BYTES +
                       SF_RAW_MAX_RUNS * sizeof(struct sf_raw_run) <=
                   BODY_BYTES,
               "a record must fit its page");

uint64_t sf_raw_slot_offset(const struct sf_raw_header *header, size_t table, uint64_t slot)
{
    return (SF_RAW_TWINS + table * header->slot_count + slot) * SF_RAW_PAGE;
}

uint64_t sf_raw_extent_offset(const struct sf_raw_header *header, uint64_t extent)
{
    return sf_align_up(sf_raw_slot_offset(header, SF_RAW_TWINS, 0), header->extent_bytes) +
           extent * header->extent_bytes;
}

sf_status sf_raw_plan(uint64_t disk_bytes, uint64_t least_extent_bytes,
                      struct sf_raw_header *header)
{
    header->extent_bytes = least_extent_bytes;
    while (disk_bytes / header->extent_bytes > SF_RAW_MAX_EXTENTS)
        header->extent_bytes *= 2;
    uint64_t extents = disk_bytes / header->extent_bytes;
    if (extents < MIN_EXTENTS)
        return sf_fail(SF_NO_SPACE, "it has only %s. Use a drive of %s or more",
                       sf_format_bytes(disk_bytes).text,
                       sf_format_bytes(MIN_EXTENTS * least_extent_bytes).text);
    header->slot_count = sf_min(extents, SF_RAW_MAX_SLOTS);
    header->extent_count = extents - sf_raw_extent_offset(header, 0) / header->extent_bytes;
    return SF_OK;
}

/* An NVMe drive gives either for what was never written. */
bool sf_raw_is_blank(const uint8_t *page)
{
    return (page[0] == 0 || page[0] == UINT8_MAX) && memcmp(page, page + 1, SF_RAW_PAGE - 1) == 0;
}

static struct sf_encoder begin_page(uint8_t *page)
{
    return (struct sf_encoder){.data = memset(page, 0, SF_RAW_PAGE), .capacity = SF_RAW_PAGE};
}

static void end_page(struct sf_encoder *out)
{
    out->size = BODY_BYTES;
    sf_put_digest(out, sf_digest_of(out->data, BODY_BYTES));
}

static bool is_intact(const uint8_t *page)
{
    struct sf_decoder in = {.at = page + BODY_BYTES, .left = SF_RAW_PAGE - BODY_BYTES};
    return sf_digest_equal(sf_get_digest(&in), sf_digest_of(page, BODY_BYTES));
}

void sf_raw_put_header(const struct sf_raw_header *header, uint8_t *page)
{
    struct sf_encoder out = begin_page(page);
    sf_put_bytes(&out, SF_RAW_MAGIC, MAGIC_BYTES);
    sf_put_u64(&out, SF_RAW_VERSION);
    sf_put_u64(&out, header->id);
    sf_put_u64(&out, header->extent_bytes);
    sf_put_u64(&out, header->extent_count);
    sf_put_u64(&out, header->slot_count);
    end_page(&out);
}

sf_status sf_raw_get_header(const uint8_t *page, uint64_t disk_bytes, struct sf_raw_header *header)
{
    if (memcmp(page, SF_RAW_MAGIC, MAGIC_BYTES) != 0)
        return sf_fail(SF_NOT_FOUND, "it has no header");
    struct sf_decoder in = {.at = page + MAGIC_BYTES, .left = BODY_BYTES - MAGIC_BYTES};
    uint64_t version = sf_get_u64(&in);
    header->id = sf_get_u64(&in);
    header->extent_bytes = sf_get_u64(&in);
    header->extent_count = sf_get_u64(&in);
    header->slot_count = sf_get_u64(&in);
    if (is_intact(page) && version != SF_RAW_VERSION)
        return sf_fail(SF_UNSUPPORTED, "a newer stillframe formatted it. Upgrade to use it");
    if (!is_intact(page) || header->extent_bytes == 0 || header->extent_bytes > MAX_EXTENT_BYTES ||
        header->extent_bytes % SF_RAW_PAGE != 0 || header->extent_count - 1 >= SF_RAW_MAX_EXTENTS ||
        header->slot_count - 1 >= SF_RAW_MAX_SLOTS)
        return sf_fail(SF_DAMAGED, "its header is damaged. Replace the drive");
    uint64_t needed = sf_raw_extent_offset(header, header->extent_count);
    return needed <= disk_bytes
               ? SF_OK
               : sf_fail(SF_DAMAGED, "it has %s, and was formatted with %s. Give it its size back",
                         sf_format_bytes(disk_bytes).text, sf_format_bytes(needed).text);
}

void sf_raw_put_record(const struct sf_raw_header *header, const struct sf_raw_record *record,
                       uint8_t *page)
{
    struct sf_encoder out = begin_page(page);
    sf_put_u64(&out, header->id);
    sf_put_u64(&out, record->slot);
    sf_put_u64(&out, record->sequence);
    sf_put_u64(&out, record->size);
    sf_put_u64(&out, (uint64_t)record->time_ms);
    sf_put_text(&out, record->folder);
    sf_put_text(&out, record->name);
    sf_put_u64(&out, record->run_count);
    for (size_t i = 0; i < record->run_count; i++) {
        sf_put_u32(&out, record->runs[i].first);
        sf_put_u32(&out, record->runs[i].count);
    }
    end_page(&out);
}

/* A repair copies a file to the same path on another member, which may be a directory. */
static bool stays_inside(const struct sf_raw_record *record)
{
    char path[SF_FOLDER_BYTES + sizeof "//"];
    snprintf(path, sizeof path, "/%s/", record->folder);
    return *record->folder != '/' && !strstr(path, "/../") && !strchr(record->name, '/');
}

bool sf_raw_get_record(const struct sf_raw_header *header, const uint8_t *page,
                       struct sf_raw_record *record)
{
    struct sf_decoder in = {.at = page, .left = BODY_BYTES};
    if (sf_get_u64(&in) != header->id || sf_get_u64(&in) != record->slot || !is_intact(page))
        return false;
    record->sequence = sf_get_u64(&in);
    record->size = sf_get_u64(&in);
    record->time_ms = (int64_t)sf_get_u64(&in);
    record->folder = sf_get_text(&in, SF_FOLDER_BYTES - 1);
    record->name = sf_get_text(&in, SF_SEGMENT_NAME_BYTES - 1);
    record->run_count = sf_get_count(&in, sizeof *record->runs, SF_RAW_MAX_RUNS);
    uint64_t extents = 0;
    for (struct sf_raw_run *run = record->runs; run < record->runs + record->run_count; run++) {
        run->first = sf_get_u32(&in);
        run->count = sf_get_u32(&in);
        in.failed |= run->count == 0 || (uint64_t)run->first + run->count > header->extent_count;
        extents += run->count;
    }
    return !in.failed && record->sequence < INT64_MAX && stays_inside(record) &&
           extents == sf_divide_up(record->size, header->extent_bytes);
}
