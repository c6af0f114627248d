/*
 * An image: one rank's files of one snapshot, in a shared arena. The data stays in the slots
 * that the capture filled. The rest goes into a description, whose header is written last.
 *
 *   arena:       | description 0 | 1 | 2 | 3 | slot 0 | slot 1 | ...
 *   description: | header | the data's index, manifest, receipt, commit | table of ranges |
 */
#pragma once

#include "shm/shm.h"
#include "store/name.h"

enum { SF_IMAGE_FILES = SF_KIND_RECEIPT + 1 };
#define SF_DESCRIPTION_BYTES (8 * SF_GIB)

static inline uint64_t sf_slots_offset(size_t entry)
{
    return sf_arena_offset(entry) + SF_IMAGES * SF_DESCRIPTION_BYTES;
}

/* Some bytes of one of the image's files, and their place in the shared memory. */
struct sf_image_range {
    enum sf_kind kind;
    uint64_t offset, size, place;
};

struct sf_image {
    int fd;
    size_t entry;
    uint64_t start, used_bytes; /* of the description */
    struct sf_id id;
    uint32_t rank, ranks;
    bool owed; /* it was on its way to the store as well */
    uint64_t file_bytes[SF_IMAGE_FILES];
    struct sf_image_range *ranges;
    size_t range_count, range_capacity;
};

/* An image with nothing in it, which changes nothing in the shared memory. */
struct sf_image sf_image_at(const struct sf_shm *shm, size_t entry, size_t number);
void sf_image_free(struct sf_image *image);

/* SF_NOT_FOUND unless a whole one is there. */
sf_status sf_image_load(struct sf_image *image);

/* After this nobody finds it, and its slots may be filled again. */
sf_status sf_image_revoke(struct sf_image *image);

sf_status sf_image_add(struct sf_image *image, struct sf_image_range range);

/* Copies the bytes into the description, and adds them. */
sf_status sf_image_write(struct sf_image *image, enum sf_kind kind, const struct sf_io *io);
sf_status sf_image_publish(struct sf_image *image);

sf_status sf_image_read(const struct sf_image *image, enum sf_kind kind, const struct sf_io *io);

/*
 * Frees an arena that no process uses, but for the images that are pinned or have the serial
 * `wanted`.
 */
void sf_arena_trim(const struct sf_shm *shm, size_t entry, uint64_t wanted);
