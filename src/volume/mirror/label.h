/*
 * The record label-GENERATION, which each member holds so that a missing one never looks empty.
 *
 *   u64 version, u64 set, u64 generation, u64 this member's id, u64 stripe_bytes, u32 copies,
 *   u32 assured, u64 count, and for each member u64 id, u32 place, text location
 */
#pragma once

#include "base/util.h"
#include "volume/mirror/mirror.h"

enum { SF_LABEL_LOCATION_BYTES = 512 };

struct sf_label_entry {
    uint64_t id;
    uint32_t place; /* below SF_MAX_MEMBERS; shared by members that would fail together */
    char location[SF_LABEL_LOCATION_BYTES]; /* how it was last named */
};

struct sf_label {
    uint64_t set;
    uint64_t
        generation; /* 0 until every member has had a label; the mirror holds nothing till then */
    uint64_t stripe_bytes;
    uint32_t copies;  /* in as many places, of whatever is written now */
    uint32_t assured; /* the fewest that anything has, so one less may be absent */
    size_t count;
    struct sf_label_entry entries[SF_MAX_MEMBERS];
};

struct sf_short_text sf_label_name(uint64_t generation);

/* The newest intact one; SF_NOT_FOUND if there is none. `blank` if it holds nothing else. */
sf_status sf_label_read(struct sf_volume *volume, struct sf_label *label, uint64_t *id,
                        bool *blank);

/* That one alone, with no listing. */
sf_status sf_label_read_one(struct sf_volume *volume, const char *name, struct sf_label *label,
                            uint64_t *id);

/* Then removes the older ones. If there is one of that generation already, all stay as they are. */
sf_status sf_label_write(struct sf_volume *volume, const struct sf_label *label, uint64_t id);

/* With NULL, all. */
sf_status sf_label_remove_before(struct sf_volume *volume, const char *name);

/* NULL if no member has that id. */
const struct sf_label_entry *sf_label_find(const struct sf_label *label, uint64_t id);
bool sf_label_entry_is_at(const struct sf_label_entry *entry, const char *location);

static inline bool sf_stripe_size_is_valid(uint64_t bytes)
{
    return bytes > 0 && bytes <= SF_GIB && bytes % SF_IO_ALIGN == 0;
}

/* For a name that someone who was killed may have left unsealed. */
sf_status sf_create_past_leftover(struct sf_volume *volume, const char *name, uint64_t size,
                                  struct sf_segment **segment);
