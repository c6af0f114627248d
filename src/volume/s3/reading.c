/* Ranged reads. */
#include "base/util.h"
#include "volume/s3/bucket.h"

/* It holds a commit, a receipt or a small manifest, or the index of about 8 GB of data. */
#define TAIL_BYTES (256 * SF_KIB)
#define UNSPLIT_BYTES (4 * SF_MIB)

static sf_status get(struct sf_s3_segment *segment, const char *range, uint8_t *into,
                     size_t capacity, struct sf_s3_reply *reply)
{
    struct sf_s3 *self = sf_s3_of(segment->base.volume);
    struct sf_s3_key key = sf_s3_key_of(self, segment->base.name, true);
    struct sf_s3_request request = {
        .method = "GET", .key = key.text, .headers = {{"range", range}}, .capacity = capacity};
    request.into = into;
    return sf_s3_send(&self->client, &request, reply);
}

static sf_status check_range(const struct sf_s3_reply *reply, uint64_t offset, uint64_t size)
{
    return reply->first_byte == offset && reply->received_bytes == size
               ? SF_OK
               : sf_fail(SF_IO, "the store sent other bytes than were asked for. Check what lies "
                                "between it and this machine");
}

sf_status sf_s3_read_tail(struct sf_s3_segment *segment)
{
    char range[32];
    struct sf_s3_reply reply;
    SF_CHECK_MEMORY(segment->tail = malloc(TAIL_BYTES));
    snprintf(range, sizeof range, "bytes=-%" PRIu64, TAIL_BYTES);
    sf_status status = get(segment, range, segment->tail, TAIL_BYTES, &reply);
    /* Some stores find no range in an empty object, and a short one must never pass for that. */
    if (reply.status == 416)
        status = get(segment, NULL, segment->tail, TAIL_BYTES, &reply);
    SF_TRY(status);
    if (reply.whole_bytes > INT64_MAX)
        return sf_fail(SF_IO, "the store gives it a size that no object can have. Check what lies "
                              "between the store and this machine");
    segment->base.size = reply.status == 200 ? reply.received_bytes : reply.whole_bytes;
    segment->tail_bytes = sf_min(TAIL_BYTES, segment->base.size);
    return check_range(&reply, segment->base.size - segment->tail_bytes, segment->tail_bytes);
}

struct read {
    struct sf_s3_task task;
    struct sf_s3_segment *segment;
    struct sf_io *io;
};

static void run_read(struct sf_s3_task *task)
{
    struct read self = *(struct read *)task;
    struct sf_io *io = self.io;
    char range[64];
    struct sf_s3_reply reply;
    free(task);
    snprintf(range, sizeof range, "bytes=%" PRIu64 "-%" PRIu64, io->offset,
             io->offset + io->size - 1);
    sf_status status = get(self.segment, range, io->data, io->size, &reply);
    if (status == SF_NOT_FOUND)
        status = sf_fail(SF_DAMAGED, "it was removed while it was being read");
    else if (reply.status == 416 || (status == SF_OK && reply.status == 206 &&
                                     reply.whole_bytes != self.segment->base.size))
        status = sf_fail(SF_DAMAGED, "it was replaced while it was being read");
    else if (status == SF_OK)
        status = check_range(&reply, io->offset, io->size);
    io->done(io, sf_in_context(status, "cannot read %s", self.segment->base.name));
}

static void queue_read(struct sf_s3_segment *segment, struct sf_io *io)
{
    struct read *read = sf_allocate(1, sizeof *read);
    if (read)
        *read = (struct read){.task.run = run_read, .segment = segment, .io = io};
    sf_status status =
        read ? sf_s3_workers_add(&sf_s3_of(segment->base.volume)->workers, &read->task)
             : sf_fail_memory();
    if (status == SF_OK)
        return;
    free(read);
    io->done(io, status);
}

void sf_s3_read(struct sf_s3_segment *segment, struct sf_io *io)
{
    uint64_t tail_at = segment->base.size - segment->tail_bytes;
    if (io->offset >= tail_at || io->size == 0) {
        if (io->size > 0)
            memcpy(io->data, segment->tail + (io->offset - tail_at), io->size);
        io->done(io, SF_OK);
        return;
    }
    size_t count = io->size > UNSPLIT_BYTES ? SF_S3_RANGES_IN_READ : 1,
           size = sf_divide_up(io->size, count);
    struct sf_io_parts *ranges = sf_io_split(io, count);
    if (!ranges)
        return;
    for (size_t done = 0; done < io->size; done += size)
        queue_read(segment,
                   sf_io_next_part(ranges, done, sf_min(size, io->size - done), io->offset + done));
    sf_io_join(ranges);
}
