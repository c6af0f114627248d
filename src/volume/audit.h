/* Checking every stored copy of a segment, and making up for those that are bad or missing. */
#pragma once

#include "volume/index.h"

#define SF_AUDIT_BUFFER_BYTES (8 * SF_MIB)

/* From best to worst. These numbers never change. */
enum sf_health {
    SF_WHOLE = 0,
    SF_SHORT = 1, /* every byte can be read, but a copy is damaged or missing */
    SF_BROKEN = 2
};

struct sf_verdict {
    enum sf_health health; /* after any repair */
    uint32_t repaired;     /* copies made */
    char finding[600];     /* the worst thing that was found, or "" */
};

struct sf_audit {
    bool repair;
    bool shallow;             /* count the copies, and read only what must be copied */
    struct sf_region *buffer; /* of SF_AUDIT_BUFFER_BYTES or more */
    /* May be NULL. It is told of the bytes read, and may wait, or fail to end the audit. */
    sf_status (*advance)(void *context, uint64_t bytes);
    void *context;
    struct sf_verdict verdict;
};

/* Adds to the verdict. Damage is no failure; a segment that is not there is SF_NOT_FOUND. */
sf_status sf_audit_segment(struct sf_volume *volume, const char *name, struct sf_audit *audit);

/* Repairs it, and fails with SF_DAMAGED or SF_NOT_FOUND unless it then has all its copies. */
sf_status sf_ensure_copies(struct sf_volume *volume, const char *name, bool shallow);

/* The finding is kept if it is the first of its gravity. */
void sf_verdict_add(struct sf_verdict *verdict, enum sf_health health, uint32_t repaired,
                    const char *finding);

static inline sf_status sf_audit_advance(const struct sf_audit *audit, uint64_t bytes)
{
    return audit->advance ? audit->advance(audit->context, bytes) : SF_OK;
}
