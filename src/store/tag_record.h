/*
 * What `stillframe tag` stores, since a commit never changes. The file's name has the snapshot that
 * gains or loses the tag, the record's number, and a digest of the tag.
 *
 *   u64 after, text tag, text commit (empty in a release)
 */
#pragma once

#include "base/bytes.h"
#include "store/commit.h"

struct sf_tag_record {
    struct sf_name name;
    char *tag;      /* NULL if the record cannot be read */
    char *problem;  /* why not, or NULL */
    uint64_t after; /* it overrules the tags of the commits up to this sf_id_age() */
};

/* What a record's name has in place of a part. */
uint32_t sf_tag_record_digest(const char *tag);

/* `commit` is NULL for a release. Its copy keeps the snapshot, should a prune take the original. */
sf_status sf_tag_record_write(struct sf_volume *volume, const struct sf_tag_record *record,
                              const struct sf_commit *commit);

/* The caller sets record->name first. With `commit`, it parses the copy too. */
sf_status sf_tag_record_read(struct sf_volume *volume, struct sf_tag_record *record,
                             struct sf_commit **commit);

/* Leaves only its name. */
void sf_tag_record_clear(struct sf_tag_record *record);
