/* A bdev on a file or a block device. Its flush is fsync(), and its unmap punches a hole. */
#include "block/spdk/backend.h"
#include "block/spdk/complaints.h"
#include "block/spdk/loop.h"

#include <spdk/bdev.h>

/* From module/bdev/aio/bdev_aio.h, which SPDK does not install. */
int create_aio_bdev(const char *name, const char *filename, uint32_t block_size, bool readonly,
                    bool falloc, const struct spdk_uuid *uuid, bool nowait);
void bdev_aio_delete(const char *name, void (*done)(void *context, int result), void *context);

enum { FILE_BLOCK_BYTES = 512, THE_DEVICES_OWN = 0 };

static sf_status attach(const char *path, const char *label, char bdev[SF_BDEV_NAME_BYTES])
{
    struct stat about;
    if (stat(path, &about) != 0)
        return sf_fail_errno(errno, "cannot measure it");
    bool is_file = S_ISREG(about.st_mode);
    if (is_file && (about.st_size == 0 || about.st_size % FILE_BLOCK_BYTES != 0))
        return sf_fail(SF_INVALID,
                       "its size is not a positive multiple of %d bytes. Set it with `truncate`",
                       FILE_BLOCK_BYTES);
    int result = create_aio_bdev(label, path, is_file ? FILE_BLOCK_BYTES : THE_DEVICES_OWN, false,
                                 true, NULL, false);
    if (result != 0)
        return sf_spdk_fail(result, "SPDK makes no aio bdev of it");
    snprintf(bdev, SF_BDEV_NAME_BYTES, "%s", label);
    return SF_OK;
}

static void detach(const char *label)
{
    struct sf_outcome outcome = {0};
    bdev_aio_delete(label, sf_outcome_set, &outcome);
    sf_outcome_await(&outcome);
}

const struct sf_backend sf_aio_backend = {attach, detach};
