/* What the files of the S3 volume share. */
#pragma once

#include "volume/listing.h"
#include "volume/s3/client.h"
#include "volume/s3/workers.h"

enum sf_s3_checksum { SF_S3_UNPROBED, SF_S3_CRC32, SF_S3_MD5 };

struct sf_s3 {
    struct sf_volume base;
    struct sf_s3_client client;
    struct sf_s3_workers workers;
    pthread_mutex_t probing;
    _Atomic enum sf_s3_checksum checksum;
    atomic_bool deletes_singly; /* the store has no request that deletes many */

    pthread_mutex_t lock;
    struct sf_s3_segment *unsealed; /* a list of those that this volume has open */
};

/* It is being either written or read. */
struct sf_s3_segment {
    struct sf_segment base;
    struct sf_s3_parts *parts; /* NULL if it was opened */
    bool unsealed;
    struct sf_s3_segment *next;
    /* The end of the object comes with its size, and is all of a small one. */
    uint8_t *tail;
    size_t tail_bytes;
};

static inline struct sf_s3 *sf_s3_of(struct sf_volume *volume)
{
    return (struct sf_s3 *)volume;
}

/* ---- objects.c ---- */

struct sf_s3_key {
    char text[SF_S3_KEY_BYTES];
};

/* The keys are the names of a directory's files. */
struct sf_s3_key sf_s3_key_of(const struct sf_s3 *self, const char *name, bool sealed);

/* A header with which the store checks what it has received. */
struct sf_s3_sum {
    const char *header;
    char text[32];
};

struct sf_s3_sum sf_s3_sum_of(const struct sf_s3 *self, enum sf_s3_checksum kind,
                              const uint8_t *data, size_t size);

/* A label that no other write has. */
struct sf_s3_label {
    char text[SF_S3_LABEL_BYTES];
};

struct sf_s3_label sf_s3_new_label(void);

/* SF_OK if the object has that label, and `otherwise`, with the message kept, if it has not. */
sf_status sf_s3_check_label(struct sf_s3 *self, const char *key, const char *label,
                            sf_status otherwise);

/* Unless it `replaces`, SF_EXISTS if another's object has the key. */
sf_status sf_s3_put(struct sf_s3 *self, const char *key, const uint8_t *data, size_t size,
                    bool replaces);

sf_status sf_s3_delete(struct sf_s3 *self, const char *key, bool brief);
sf_status sf_s3_delete_many(struct sf_volume *volume, const struct sf_name_text *names,
                            size_t count);
sf_status sf_s3_stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms);

void sf_s3_put_xml_text(struct sf_encoder *out, const char *text);

/* ---- reading.c ---- */

/* A store limits each connection's rate, so a long read is split to use more of them. */
enum { SF_S3_RANGES_IN_READ = 2 };

/* Sets the segment's size and its tail. */
sf_status sf_s3_read_tail(struct sf_s3_segment *segment);
void sf_s3_read(struct sf_s3_segment *segment, struct sf_io *io);

/* ---- listings.c ---- */

/* Adds the segments that are right under the prefix. */
sf_status sf_s3_list(struct sf_s3 *self, struct sf_listing *listing);

/* Asks for the shortest listing. A missing bucket is SF_IO, which nobody takes for a new run. */
sf_status sf_s3_look(struct sf_s3 *self, bool brief);

/* Lists the ids of the unfinished uploads to exactly that key. */
sf_status sf_s3_list_uploads(struct sf_s3 *self, const char *key, bool brief,
                             struct sf_listing *ids);

/* ---- probe.c ---- */

/* Before the first write: refuses a store that could not fence jobs, and chooses the checksum. */
sf_status sf_s3_probe(struct sf_s3 *self);
