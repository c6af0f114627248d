/*
 * How a large segment lies in whole ones. Stripe N is in column N mod `width`.
 *
 *   NAME_sK       column K: its stripes one after another, then an index of their own
 *   NAME_stripes  a record: u64 version, u64 size, u64 stripe_bytes, u64 width
 *
 * The record is sealed last and removed first, so NAME is sealed for as long as it is. A server has
 * + for _, which no client can name, so that it can stripe a client's columns.
 */
#pragma once

#include "base/bytes.h"
#include "volume/mirror/group.h"

enum { SF_LAYOUT_RECORD = SF_MAX_MEMBERS, SF_NOT_STRIPED };

struct sf_layout {
    uint64_t size, stripe_bytes, width;
};

/* For a column, or SF_LAYOUT_RECORD. "" if that would be too long. */
struct sf_name_text sf_layout_name(const struct sf_mirror *mirror, const char *name, size_t file);

/* The reverse. A name that is neither gives itself, and SF_NOT_STRIPED. */
size_t sf_layout_parse(const struct sf_mirror *mirror, const char *text, struct sf_name_text *name);

/* A width of 1 means that the segment stays whole. */
struct sf_layout sf_layout_choose(struct sf_mirror *mirror, const char *name, uint64_t size);

uint64_t sf_layout_column_bytes(const struct sf_layout *layout, size_t column);

/* Every byte stays where it is. Columns that would be empty go, which may leave just one. */
void sf_layout_shorten(struct sf_layout *layout, uint64_t size);

/* The record, unsealed and yet to be written. */
sf_status sf_layout_create(struct sf_mirror *mirror, const char *name, struct sf_segment **record);
sf_status sf_layout_write(struct sf_segment *record, const struct sf_layout *layout);
sf_status sf_layout_parse_record(struct sf_decoder in, const char *name, struct sf_layout *layout);
sf_status sf_layout_read(struct sf_segment *record, struct sf_layout *layout);
sf_status sf_layout_find(struct sf_mirror *mirror, const char *name, struct sf_layout *layout);
