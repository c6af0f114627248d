/*
 * What a run's segments are called. The store ignores every other name.
 *
 *   step-STEP.ATTEMPT-SEQUENCE-NONCE.RANK.PART.data
 *   step-STEP.ATTEMPT-SEQUENCE-NONCE.RANK.manifest
 *   step-STEP.ATTEMPT-SEQUENCE-NONCE.commit
 *   step-STEP.ATTEMPT-SEQUENCE-NONCE.RANK.receipt
 *   step-STEP.ATTEMPT-SEQUENCE-NONCE.NUMBER.DIGEST.tag, or .untag   a tag set or released by hand
 *   step-STEP.ATTEMPT-SEQUENCE-NONCE.RANDOM.SECONDS.pin             empty: a tag is being set
 *   step-STEP.ATTEMPT-SEQUENCE-NONCE.0.0.pin                        empty: a notice of such a tag
 *   attempt-ATTEMPT      empty: a job took this number
 *   holder-ATTEMPT-NONCE-MACHINE   empty: that attempt's job has not closed
 *   committed-ATTEMPT    empty: the run has had a snapshot, so having none is damage
 */
#pragma once

#include "volume/batch.h"

struct sf_id {
    uint32_t attempt, sequence, nonce;
    int64_t step;
};

/* The first three are in the order in which a snapshot is removed. */
enum sf_kind {
    SF_KIND_COMMIT,
    SF_KIND_MANIFEST,
    SF_KIND_DATA,
    SF_KIND_RECEIPT,
    SF_KIND_ATTEMPT,
    SF_KIND_HOLDER, /* its id has the machine in place of a step */
    SF_KIND_COMMITTED,
    /* These have their two numbers in place of a rank and a part. */
    SF_KIND_UNTAG,
    SF_KIND_PIN,
    SF_KIND_TAG
};

static inline bool sf_is_tag_record(enum sf_kind kind)
{
    return kind == SF_KIND_TAG || kind == SF_KIND_UNTAG;
}

struct sf_name {
    enum sf_kind kind;
    uint32_t rank, part;
    struct sf_id id;
};

/* It tells a job that prunes between listings to list before it removes that snapshot. */
static inline struct sf_name sf_notice_name(struct sf_id id)
{
    return (struct sf_name){.kind = SF_KIND_PIN, .id = id};
}

static inline bool sf_is_notice(const struct sf_name *name)
{
    return name->kind == SF_KIND_PIN && name->rank == 0 && name->part == 0;
}

struct sf_name_text sf_name_format(const struct sf_name *name);
struct sf_name_text sf_name_of(enum sf_kind kind, struct sf_id id);
/* For trying a location out. It is private data of no attempt, so any job removes one that is left.
 */
struct sf_name_text sf_name_for_trial(uint64_t random);

static inline struct sf_lookup sf_lookup_of(struct sf_name name)
{
    return (struct sf_lookup){sf_name_format(&name), .status = SF_PENDING};
}

bool sf_name_parse(const char *text, struct sf_name *name);

/* Also for a stripe of such a segment, which is all that a server or a drive may see of it. */
bool sf_name_is(const char *text, enum sf_kind kind);

/* Oldest first. Steps never fall within an attempt, so this is by attempt and then by step. */
int sf_id_order(struct sf_id a, struct sf_id b);
int sf_name_order(const void *a, const void *b);

/* The attempt and the sequence as one number, for the ranks to compare. A later one is larger. */
static inline uint64_t sf_id_age(struct sf_id id)
{
    return (uint64_t)id.attempt << 32 | id.sequence;
}
