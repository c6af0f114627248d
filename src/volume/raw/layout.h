/*
 * What a raw drive holds, whichever driver wrote it.
 *
 *   | header | header | table | table | ... | extent 0 | extent 1 | ...
 *   0        4096     8192                  ^ the next multiple of the extent size
 *
 * A table has a page for each slot, and the two are alike. A slot holds one sealed segment's
 * record.
 *
 *   header: "stillraw", u64 version, u64 id, u64 extent_bytes, u64 extent_count, u64 slot_count
 *   record: u64 id, u64 slot, u64 sequence, u64 size, i64 time_ms, text folder, text name,
 *           u64 count, and for each run of extents u32 first, u32 count
 *
 * Both are filled up with zeros, and end with the digest of the page up to there.
 */
#pragma once

#include "volume/volume.h"

#define SF_RAW_MAGIC "stillraw"
enum {
    SF_RAW_VERSION = 1,
    SF_RAW_PAGE = SF_IO_ALIGN,
    SF_RAW_TWINS = 2, /* of the header, and of the table */
    SF_RAW_MAX_EXTENTS = 1 << 21,
    SF_RAW_MAX_SLOTS = 1 << 17,
    SF_RAW_MAX_RUNS = 432,
};

struct sf_raw_header {
    uint64_t id; /* in every record, so that none outlives a format */
    uint64_t extent_bytes, extent_count, slot_count;
};

struct sf_raw_run {
    uint32_t first, count;
};

struct sf_raw_record {
    uint64_t slot, sequence, size;
    int64_t time_ms;
    const char *folder, *name; /* a record with no name makes its folder exist */
    struct sf_raw_run *runs;
    size_t run_count;
};

/* Fills in all but the id. Extents are larger on a drive that would have too many. */
sf_status sf_raw_plan(uint64_t disk_bytes, uint64_t least_extent_bytes,
                      struct sf_raw_header *header);

uint64_t sf_raw_slot_offset(const struct sf_raw_header *header, size_t table, uint64_t slot);
uint64_t sf_raw_extent_offset(const struct sf_raw_header *header, uint64_t extent);

bool sf_raw_is_blank(const uint8_t *page);

void sf_raw_put_header(const struct sf_raw_header *header, uint8_t *page);
/* SF_NOT_FOUND if the page is no header at all. */
sf_status sf_raw_get_header(const uint8_t *page, uint64_t disk_bytes, struct sf_raw_header *header);

void sf_raw_put_record(const struct sf_raw_header *header, const struct sf_raw_record *record,
                       uint8_t *page);
/* `record` brings the slot, and room for SF_RAW_MAX_RUNS. Its texts point into the page. */
bool sf_raw_get_record(const struct sf_raw_header *header, const uint8_t *page,
                       struct sf_raw_record *record);
