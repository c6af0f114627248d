/* Makes a blank disk a raw drive. */
#include "base/bytes.h"
#include "base/system.h"
#include "volume/directory/path.h"
#include "volume/raw/drive.h"
#include "volume/raw/raw.h"

/* Of a large disk it reads the tables, both ends, where formats have their marks, and samples. */
#define PIECE_BYTES SF_MIB
#define END_BYTES (256 * SF_MIB)
enum { SAMPLES = 2048 };

static sf_status check_piece(struct sf_disk *disk, struct sf_io io)
{
    SF_TRY(sf_raw_transfer(disk, io));
    if (io.offset == 0 && memcmp(io.data, SF_RAW_MAGIC, strlen(SF_RAW_MAGIC)) == 0)
        return sf_fail(SF_EXISTS, "it is formatted already, and may hold snapshots");
    for (size_t at = 0; at < io.size; at += SF_RAW_PAGE)
        if (!sf_raw_is_blank(io.data + at))
            return sf_fail(SF_EXISTS, "it holds data, at byte %" PRIu64, io.offset + at);
    return SF_OK;
}

static sf_status check_blank(struct sf_disk *disk, const struct sf_raw_header *header,
                             uint8_t *buffer)
{
    uint64_t size = disk->size_bytes / SF_RAW_PAGE * SF_RAW_PAGE;
    uint64_t stride = sf_align_up(size / SAMPLES, PIECE_BYTES);
    for (uint64_t at = 0; at < size; at += PIECE_BYTES)
        if (at < END_BYTES + sf_raw_extent_offset(header, 0) || size - at <= END_BYTES ||
            at % stride == 0)
            SF_TRY(check_piece(disk, (struct sf_io){.data = buffer,
                                                    .offset = at,
                                                    .size = sf_min(PIECE_BYTES, size - at)}));
    return SF_OK;
}

static sf_status write_headers(struct sf_disk *disk, const struct sf_raw_header *header,
                               uint8_t *buffer)
{
    for (size_t i = 0; i < SF_RAW_TWINS; i++)
        sf_raw_put_header(header, buffer + i * SF_RAW_PAGE);
    SF_TRY(sf_raw_transfer(
        disk,
        (struct sf_io){.write = true, .data = buffer, .size = (size_t)SF_RAW_TWINS * SF_RAW_PAGE}));
    return disk->ops->flush(disk);
}

sf_status sf_raw_format(const char *location, uint64_t least_extent_bytes, bool trial,
                        struct sf_raw_header *header)
{
    struct sf_raw_place place = {0};
    if (!sf_raw_locate(location, &place))
        SF_TRY(sf_path_expand(location, place.disk));
    if (*place.folder)
        return sf_fail(SF_INVALID, "cannot format %s: that is a part of a drive. Name %s itself",
                       location, place.disk);
    struct sf_disk *disk;
    SF_TRY(sf_raw_open_disk(&place, &disk));
    uint8_t *buffer = sf_allocate_for_io(PIECE_BYTES);
    header->id = sf_random() | 1;
    sf_status status =
        buffer ? sf_raw_plan(disk->size_bytes, least_extent_bytes, header) : sf_fail_memory();
    if (status == SF_OK)
        status = check_blank(disk, header, buffer);
    if (status == SF_EXISTS)
        sf_error_append(". If all on it may go, erase it first with `blkdiscard`, or "
                        "`blkdiscard --zeroout`; or a file with `truncate`");
    if (status == SF_OK && !trial)
        status = write_headers(disk, header, buffer);
    if (status != SF_OK)
        sf_error_prefix("cannot format %s", disk->name);
    free(buffer);
    disk->ops->close(disk);
    return status;
}
