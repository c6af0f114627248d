/* What every volume must do. */
#ifndef SF_TESTS_CONTRACT_H
#define SF_TESTS_CONTRACT_H

#include "volume/volume.h"

enum { CONTRACT_BULK_BYTES = 20 << 20 };

/* `where` must not exist yet. Returns `io`, `transport` and `route`. */
struct sf_stats check_volume_contract(const char *where);

/* The same for a new volume, which it closes. */
struct sf_stats check_contract_of(struct sf_volume *volume);

/* Requires all to succeed. */
void transfer_all_at_once(struct sf_segment *segment, struct sf_io *ios, size_t count);

#endif
