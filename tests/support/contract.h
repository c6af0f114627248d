/* What every volume must do. */
#pragma once

#include "volume/audit.h"

enum { CONTRACT_BULK_BYTES = 20 << 20 };

/* `where` must not exist yet. Returns `io`, `transport` and `route`. */
struct sf_stats check_volume_contract(const char *where);

/* The same for a new volume, which it closes. */
struct sf_stats check_contract_of(struct sf_volume *volume);

/* The steps of a segment that is shortened: `data_bytes` of known bytes, and then their index. */
sf_status write_front(struct sf_segment *segment, uint64_t data_bytes);
bool has_front(struct sf_segment *segment, uint64_t data_bytes);
uint64_t shortened_bytes(uint64_t data_bytes);
sf_status write_end(struct sf_segment *segment, uint64_t data_bytes);

/* Requires that "short" is such a segment, and whole after an audit that mends. Then removes it. */
struct sf_verdict check_shortened(struct sf_volume *volume, uint64_t data_bytes);

/* Requires all to succeed. */
void transfer_all_at_once(struct sf_segment *segment, struct sf_io *ios, size_t count);
