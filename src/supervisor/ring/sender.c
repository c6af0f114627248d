/* Reads the next machine's offer, and writes the pages that it lacks. */
#include "supervisor/ring/sender.h"

#include "net/wire.h"
#include "shm/peer_memory.h"
#include "supervisor/ring/copies.h"
#include "supervisor/ring/offer.h"
#include "volume/memory/pages.h"

#include <signal.h>

#define FIRST_PAUSE_SECONDS 0.0005
#define LONGEST_PAUSE_SECONDS 0.1
/* The rest are for the job. */
enum { CPUS_FOR_A_THREAD = 4, FEWEST_THREADS = 2, PAGES_AT_ONCE = SF_SLOT_BYTES / SF_PAGE_BYTES };

struct sending {
    struct sf_sender *sender;
    struct sf_segment *from, *to;
    bool *left_out; /* of each page */
    size_t page_count;
    atomic_size_t threads, next_page;
    pthread_mutex_t lock;
    struct sf_error error;
};

static bool is_cancelled(void *sender)
{
    return ((struct sf_sender *)sender)->cancelled;
}

static sf_status check_wanted(struct sf_sender *self)
{
    return self->cancelled ? sf_fail(SF_CANCELLED, "the copy is no longer wanted") : SF_OK;
}

static sf_status send_pages(struct sending *self, size_t first, size_t end,
                            struct sf_region *buffer)
{
    if (!buffer->data)
        SF_TRY(sf_region_open_host(buffer, SF_SLOT_BYTES, NULL));
    struct sf_io io = {.data = buffer->data, .region = buffer, .offset = first * SF_PAGE_BYTES};
    io.size = sf_min(end * SF_PAGE_BYTES, self->from->size) - io.offset;
    SF_TRY(check_wanted(self->sender));
    SF_TRY(sf_segment_transfer(self->from, io));
    io.write = true;
    self->sender->sent_bytes += io.size;
    return sf_segment_transfer(self->to, io);
}

static void *send_stretches(void *context)
{
    struct sending *self = context;
    struct sf_region *buffer = &self->sender->buffers[self->threads++];
    sf_status status = SF_OK;
    for (size_t at; status == SF_OK &&
                    (at = atomic_fetch_add(&self->next_page, PAGES_AT_ONCE)) < self->page_count;) {
        size_t limit = sf_min(at + PAGES_AT_ONCE, self->page_count);
        for (size_t end = at; status == SF_OK && at < limit; at = ++end) {
            while (end < limit && !self->left_out[end])
                end++;
            status = end > at ? send_pages(self, at, end, buffer) : SF_OK;
        }
    }
    pthread_mutex_lock(&self->lock);
    sf_error_keep(&self->error, status);
    pthread_mutex_unlock(&self->lock);
    if (status != SF_OK)
        self->next_page = self->page_count;
    return NULL;
}

/* A page is left out if every chunk that touches it is offered. The index is always sent. */
static sf_status leave_out_offered(struct sending *self, const struct sf_offer *offer,
                                   uint32_t rank)
{
    struct sf_index index;
    SF_TRY(sf_index_read(self->from, &index));
    memset(self->left_out, true, index.data_bytes / SF_PAGE_BYTES);
    for (size_t i = 0; i < index.count; i++) {
        size_t first = index.chunks[i].offset / SF_PAGE_BYTES;
        size_t end =
            sf_divide_up(index.chunks[i].offset + sf_padded_bytes(&index, i), SF_PAGE_BYTES);
        if (!sf_offer_find(offer, rank, &index, i))
            memset(self->left_out + first, false, end - first);
    }
    free(index.chunks);
    return SF_OK;
}

static sf_status send_on_threads(struct sending *self)
{
    pthread_t threads[SF_MAX_SENDING_THREADS];
    size_t started = 0, wanted = sf_max(sf_cpu_count() / CPUS_FOR_A_THREAD, FEWEST_THREADS);
    wanted = sf_min(sf_min(wanted, SF_MAX_SENDING_THREADS),
                    sf_divide_up(self->page_count, PAGES_AT_ONCE));
    /* This thread is one of them, and does the rest if another cannot start. */
    if (wanted > 1)
        (void)sf_threads_start(threads, wanted - 1, &started, "sf-copy", send_stretches, self);
    send_stretches(self);
    sf_threads_join(threads, started);
    return sf_error_raise(&self->error);
}

static sf_status write_file(struct sending *self, const struct sf_name *name,
                            const struct sf_offer *offer)
{
    struct sf_volume *next = self->sender->connection;
    const char *text = self->from->name;
    self->page_count = sf_divide_up(self->from->size, SF_PAGE_BYTES);
    SF_CHECK_MEMORY(self->left_out = sf_allocate(self->page_count, sizeof(bool)));
    if (name->kind == SF_KIND_DATA)
        SF_TRY(leave_out_offered(self, offer, name->rank));
    sf_status status = next->ops->create(next, text, self->from->size, &self->to);
    /* An earlier try may have sealed it, or have left a part of it. */
    if (status == SF_EXISTS && sf_volume_look_for(next, text) == SF_OK)
        return SF_OK;
    if (status == SF_EXISTS && (status = next->ops->remove(next, text, false)) == SF_OK)
        status = next->ops->create(next, text, self->from->size, &self->to);
    SF_TRY(status);
    SF_TRY(send_on_threads(self));
    return next->ops->seal(self->to);
}

static sf_status send_file(struct sf_sender *sender, struct sf_view *view,
                           const struct sf_name *name, const struct sf_offer *offer)
{
    struct sending self = {.sender = sender, .lock = PTHREAD_MUTEX_INITIALIZER};
    SF_TRY(view->volume.ops->open(&view->volume, sf_name_format(name).text, &self.from));
    sf_status status = write_file(&self, name, offer);
    sf_segment_close(self.to);
    sf_segment_close(self.from);
    free(self.left_out);
    return status;
}

/* The receipt goes last, so it shows that the part is whole. Only rank 0's commit counts. */
static sf_status send_part(struct sf_sender *self, struct sf_view *view,
                           const struct sf_image *image, const struct sf_offer *offer)
{
    static const enum sf_kind kinds[] = {SF_KIND_COMMIT, SF_KIND_DATA, SF_KIND_MANIFEST,
                                         SF_KIND_RECEIPT};
    view->entry = image->entry;
    for (size_t i = image->rank > 0; i < SF_COUNT(kinds); i++)
        SF_TRY(send_file(self, view,
                         &(struct sf_name){.kind = kinds[i], .rank = image->rank, .id = image->id},
                         offer));
    return SF_OK;
}

static void disconnect(struct sf_sender *self)
{
    sf_volume_close(self->connection);
    self->connection = NULL;
}

static sf_status connect_to_next(struct sf_sender *self)
{
    if (memcmp(&self->connected_to.v6, &self->next.v6, sizeof self->next.v6) != 0)
        disconnect(self);
    if (self->connection)
        return SF_OK;
    struct sf_volume *next;
    SF_TRY(sf_peer_memory_open(self->served->shm, &self->next, SF_TO_COPY, &next));
    next->may_give_up = is_cancelled;
    next->holder = self;
    self->connection = next;
    self->connected_to = self->next;
    return SF_OK;
}

static sf_status await_offer(struct sf_sender *self, struct sf_offer *offer)
{
    for (double since = sf_now_seconds();;) {
        sf_status status = sf_offer_read(self->connection, self->id, offer);
        if (status != SF_NOT_FOUND)
            return status;
        SF_TRY(check_wanted(self));
        sf_sleep(sf_earlier(FIRST_PAUSE_SECONDS + (sf_now_seconds() - since) / 8,
                            LONGEST_PAUSE_SECONDS));
    }
}

static sf_status copy(struct sf_sender *self, struct sf_view *view, struct sf_offer *offer)
{
    const struct sf_image *image = view->images, *end = image + view->image_count;
    while (image < end && sf_serial_of(image->id) != self->serial)
        image++;
    if (image == end)
        return sf_fail(SF_NOT_FOUND, "its images are gone");
    self->id = image->id;
    SF_TRY(sf_copies_offer(self->served->copies, view, self->id, self->previous));
    SF_TRY(connect_to_next(self));
    SF_TRY(await_offer(self, offer));
    for (; image < end; image++)
        if (sf_serial_of(image->id) == self->serial)
            SF_TRY(send_part(self, view, image, offer));
    struct sf_stats route;
    sf_volume_describe_route(self->connection, &route);
    self->transport = route.transport;
    return SF_OK;
}

static void *run(void *context)
{
    struct sf_sender *self = context;
    struct sf_view *view = NULL;
    struct sf_offer offer = {0};
    sf_status status = sf_view_open(self->served->shm, 0, &view);
    sf_error_keep(&self->error, status == SF_OK ? copy(self, view, &offer) : status);
    if (self->error.status != SF_OK && self->error.status != SF_CANCELLED)
        disconnect(self);
    sf_volume_close((struct sf_volume *)view);
    free(offer.chunks);
    self->ended = true;
    kill(getpid(), SIGCHLD);
    return NULL;
}

sf_status sf_sender_start(struct sf_sender *self)
{
    self->cancelled = self->ended = false;
    self->error.status = SF_OK;
    self->sent_bytes = 0;
    SF_TRY(sf_thread_start(&self->thread, "sf-copy", run, self));
    self->running = true;
    return SF_OK;
}

bool sf_sender_collect(struct sf_sender *self)
{
    if (!self->running || !self->ended)
        return false;
    pthread_join(self->thread, NULL);
    self->running = false;
    return true;
}

void sf_sender_close(struct sf_sender *self)
{
    self->cancelled = true;
    if (self->running)
        pthread_join(self->thread, NULL);
    disconnect(self);
    for (size_t i = 0; i < SF_MAX_SENDING_THREADS; i++)
        sf_region_close(&self->buffers[i]);
}
