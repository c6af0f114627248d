/*
 * Cuts a segment's writes, which come in any order and size, into the equal parts of an upload. A
 * part that lies within one write is sent from the writer's own memory. The others are gathered in
 * buffers, and their writes end at once, since a writer may wait for one before it makes the next.
 */
#pragma once

#include "volume/s3/bucket.h"

sf_status sf_s3_parts_open(struct sf_s3_segment *segment);
void sf_s3_parts_write(struct sf_s3_parts *parts, struct sf_io *io);
void sf_s3_parts_shorten(struct sf_s3_parts *parts, uint64_t size);

/* A segment of one part becomes an object in one request, which is what fences. */
sf_status sf_s3_parts_seal(struct sf_s3_parts *parts, bool replaces);

/* Takes NULL. */
void sf_s3_parts_close(struct sf_s3_parts *parts);
