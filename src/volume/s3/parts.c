/* Gathers parts, has the workers send them, and bounds the memory that this takes. */
#include "volume/s3/parts.h"

#include "base/memory.h"
#include "volume/s3/upload.h"

#define LEAST_PART_BYTES (8 * SF_MIB)
#define MAX_PART_BYTES (5 * SF_GIB)
/* A snapshot may write two segments at once. */
#define BUFFERS_BYTES (192 * SF_MIB)

struct buffer {
    uint8_t *data;
    struct buffer *next;
    size_t pages_written;
    bool written[]; /* for each page */
};

struct part {
    struct sf_s3_task task;
    struct sf_s3_parts *all;
    struct buffer *buffer; /* or NULL */
    struct sf_io *io;      /* the write that it is sent from, or NULL */
    size_t size;           /* 0 until it is queued */
};

struct sf_s3_parts {
    struct sf_s3_segment *segment;
    size_t part_bytes, count; /* the second is as it was created */
    bool small; /* it was created with one part, so its buffer is no larger than it needs */
    struct part *parts;
    struct sf_s3_ticket *tickets;

    pthread_mutex_t beginning; /* guards the next two */
    struct sf_s3_upload upload;
    struct sf_error not_begun;

    struct sf_monitor monitor; /* guards the rest, the parts and the segment's size */
    struct buffer *free;
    size_t buffer_count, buffers_queued, queued;
    bool any_queued;
    struct sf_error error;
    atomic_bool stopped;
};

/* ---- Buffers ---- */

static sf_status make_buffer(struct sf_s3_parts *self)
{
    struct buffer *buffer = sf_allocate(1, sizeof *buffer + self->part_bytes / SF_IO_ALIGN);
    SF_CHECK_MEMORY(buffer);
    sf_status status = self->small ? SF_OK : sf_memory_map(self->part_bytes, &buffer->data);
    if (self->small && !(buffer->data = malloc(self->part_bytes)))
        status = sf_fail_memory();
    if (status != SF_OK) {
        free(buffer);
        return status;
    }
    self->free = buffer;
    self->buffer_count++;
    return SF_OK;
}

static void give_buffer(struct sf_s3_parts *self, struct part *part)
{
    if (!part->buffer)
        return;
    part->buffer->next = self->free;
    self->free = part->buffer;
    part->buffer = NULL;
}

/*
 * It waits only for a buffer that is on its way to the store. The others are each at the edge of a
 * write that is still to come, so they are as few as the writers. The caller holds the lock.
 */
static sf_status find_buffer(struct sf_s3_parts *self, struct part *part)
{
    while (!part->buffer && part->size == 0) {
        SF_TRY(sf_error_raise(&self->error));
        if (self->free) {
            part->buffer = self->free;
            self->free = part->buffer->next;
            part->buffer->pages_written = 0;
            memset(part->buffer->written, 0, self->part_bytes / SF_IO_ALIGN);
        } else if (self->buffers_queued > 0 &&
                   self->buffer_count * self->part_bytes >= BUFFERS_BYTES) {
            sf_await(&self->monitor);
        } else {
            SF_TRY(make_buffer(self));
        }
    }
    return SF_OK;
}

/* ---- Sending ---- */

static sf_status begin_once(struct sf_s3_parts *self)
{
    pthread_mutex_lock(&self->beginning);
    if (!self->upload.id && self->not_begun.status == SF_OK)
        sf_error_keep(&self->not_begun, sf_s3_upload_begin(&self->upload));
    sf_status status = sf_error_raise(&self->not_begun);
    pthread_mutex_unlock(&self->beginning);
    return status;
}

/* The first failure ends the other parts too, or each would wait out an outage in its turn. */
static void fail(struct sf_s3_parts *self, sf_status status)
{
    sf_error_keep(&self->error, sf_in_context(status, "cannot write %s", self->segment->base.name));
    if (status != SF_OK)
        self->stopped = true;
}

static void send_part(struct sf_s3_task *task)
{
    struct part *part = (struct part *)task;
    struct sf_s3_parts *self = part->all;
    struct sf_io *io = part->io;
    size_t number = (size_t)(part - self->parts);
    sf_status status = self->stopped ? SF_OK : begin_once(self);
    if (status == SF_OK && !self->stopped)
        status = sf_s3_upload_send(&self->upload, number, io ? io->data : part->buffer->data,
                                   part->size, &self->stopped, &self->tickets[number]);
    sf_lock(&self->monitor);
    fail(self, status);
    status = sf_error_raise(&self->error);
    self->buffers_queued -= !io;
    self->queued--;
    give_buffer(self, part);
    sf_notify_and_unlock(&self->monitor);
    if (io)
        io->done(io, status);
}

static size_t size_of_part(const struct sf_s3_parts *self, const struct part *part)
{
    return sf_min(self->part_bytes,
                  self->segment->base.size - (size_t)(part - self->parts) * self->part_bytes);
}

/* The caller holds the lock. */
static sf_status queue_part(struct sf_s3_parts *self, struct part *part, struct sf_io *io)
{
    part->task.run = send_part;
    part->all = self;
    part->io = io;
    part->size = size_of_part(self, part);
    SF_TRY(sf_s3_workers_add(&self->upload.volume->workers, &part->task));
    self->buffers_queued += !io;
    self->queued++;
    self->any_queued = true;
    return SF_OK;
}

/* ---- Writing ---- */

/* Sets `queued` if the piece is now the workers' to end. The caller holds the lock. */
static sf_status write_piece(struct sf_s3_parts *self, struct sf_io *piece, bool *queued)
{
    struct part *part = &self->parts[piece->offset / self->part_bytes];
    bool in_parts = self->segment->base.size > self->part_bytes;
    SF_TRY(sf_error_raise(&self->error));
    if (in_parts && part->size == 0 && piece->size == size_of_part(self, part)) {
        give_buffer(self, part);
        SF_TRY(queue_part(self, part, piece));
        *queued = true;
        return SF_OK;
    }
    SF_TRY(find_buffer(self, part));
    /* A page that is written twice has the same bytes both times. */
    if (part->size > 0)
        return SF_OK;
    struct buffer *buffer = part->buffer;
    size_t skip = piece->offset % self->part_bytes;
    memcpy(buffer->data + skip, piece->data, piece->size);
    for (size_t page = skip / SF_IO_ALIGN; page < (skip + piece->size) / SF_IO_ALIGN; page++) {
        buffer->pages_written += !buffer->written[page];
        buffer->written[page] = true;
    }
    bool full = buffer->pages_written * SF_IO_ALIGN == size_of_part(self, part);
    return in_parts && full ? queue_part(self, part, NULL) : SF_OK;
}

void sf_s3_parts_write(struct sf_s3_parts *self, struct sf_io *io)
{
    struct sf_io_parts *pieces = sf_io_split(io, io->size / self->part_bytes + 2);
    if (!pieces)
        return;
    for (size_t done = 0, size; done < io->size; done += size) {
        uint64_t offset = io->offset + done;
        size = sf_min(io->size - done, self->part_bytes - offset % self->part_bytes);
        struct sf_io *piece = sf_io_next_part(pieces, done, size, offset);
        bool queued = false;
        sf_lock(&self->monitor);
        fail(self, write_piece(self, piece, &queued));
        sf_status status = sf_error_raise(&self->error);
        sf_unlock(&self->monitor);
        if (!queued)
            piece->done(piece, status);
    }
    sf_io_join(pieces);
}

void sf_s3_parts_shorten(struct sf_s3_parts *self, uint64_t size)
{
    sf_lock(&self->monitor);
    self->segment->base.size = size;
    sf_unlock(&self->monitor);
}

/* ---- Sealing ---- */

/* What was never written is zeros, as in a file. The caller holds the lock. */
static sf_status fill_up(struct sf_s3_parts *self, struct part *part)
{
    SF_TRY(find_buffer(self, part));
    for (size_t page = 0; page < size_of_part(self, part) / SF_IO_ALIGN; page++)
        if (!part->buffer->written[page])
            memset(part->buffer->data + page * SF_IO_ALIGN, 0, SF_IO_ALIGN);
    return SF_OK;
}

sf_status sf_s3_parts_seal(struct sf_s3_parts *self, bool replaces)
{
    const struct sf_segment *segment = &self->segment->base;
    size_t count = sf_divide_up(segment->size, self->part_bytes);
    sf_lock(&self->monitor);
    bool in_parts = count > 1 || self->any_queued;
    for (struct part *part = self->parts; part < self->parts + count && !self->stopped; part++) {
        if (part->size > 0)
            continue;
        sf_status status = fill_up(self, part);
        fail(self, status == SF_OK && in_parts ? queue_part(self, part, NULL) : status);
    }
    while (self->queued > 0)
        sf_await(&self->monitor);
    sf_status status = sf_error_raise(&self->error);
    sf_unlock(&self->monitor);
    SF_TRY(status);
    struct sf_s3 *volume = self->upload.volume;
    const struct buffer *only = self->parts[0].buffer;
    status = in_parts ? sf_s3_upload_complete(&self->upload, self->tickets, count, replaces)
                      : sf_s3_put(volume, sf_s3_key_of(volume, segment->name, true).text,
                                  only ? only->data : NULL, segment->size, replaces);
    return sf_in_context(status, "cannot seal %s", segment->name);
}

/* ---- Opening and closing ---- */

sf_status sf_s3_parts_open(struct sf_s3_segment *segment)
{
    uint64_t size = segment->base.size;
    if (size > SF_S3_MAX_PARTS * MAX_PART_BYTES)
        return sf_fail(SF_NO_SPACE, "%s is larger than an object can be", segment->base.name);
    struct sf_s3_parts *self = segment->parts = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    self->segment = segment;
    self->small = size <= LEAST_PART_BYTES;
    self->part_bytes =
        self->small ? sf_max(size, SF_IO_ALIGN)
                    : sf_max(LEAST_PART_BYTES,
                             sf_align_up(sf_divide_up(size, SF_S3_MAX_PARTS), SF_HUGE_PAGE_BYTES));
    self->count = sf_divide_up(size, self->part_bytes);
    self->upload =
        (struct sf_s3_upload){.volume = sf_s3_of(segment->base.volume), .name = segment->base.name};
    pthread_mutex_init(&self->beginning, NULL);
    sf_monitor_init(&self->monitor);
    self->parts = sf_allocate(self->count, sizeof *self->parts);
    self->tickets = sf_allocate(self->count, sizeof *self->tickets);
    return self->parts && self->tickets ? SF_OK : sf_fail_memory();
}

void sf_s3_parts_close(struct sf_s3_parts *self)
{
    if (!self)
        return;
    sf_lock(&self->monitor);
    self->stopped = true;
    while (self->queued > 0)
        sf_await(&self->monitor);
    sf_unlock(&self->monitor);
    sf_s3_upload_end(&self->upload);
    for (size_t i = 0; self->parts && i < self->count; i++)
        give_buffer(self, &self->parts[i]);
    for (struct buffer *buffer; (buffer = self->free); free(buffer)) {
        self->free = buffer->next;
        if (self->small)
            free(buffer->data);
        else
            sf_memory_unmap(buffer->data, self->part_bytes);
    }
    pthread_mutex_destroy(&self->beginning);
    sf_monitor_destroy(&self->monitor);
    free(self->parts);
    free(self->tickets);
    free(self);
}
