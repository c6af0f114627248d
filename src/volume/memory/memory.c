/* The operations of a volume in memory. */
#include "volume/memory/memory.h"

#include "volume/listing.h"

#define MAX_SEGMENT_BYTES ((uint64_t)1 << 42)
enum { MAX_FILES = 4096 };

struct file {
    char name[SF_SEGMENT_NAME_BYTES];
    uint64_t size;
    uint32_t *pages; /* 0 where nothing is written */
    int64_t time_ms;
    size_t handles;
    bool sealed, listed;
    struct file *next;
};

struct memory {
    struct sf_volume volume;
    pthread_mutex_t lock; /* guards the rest, and the files */
    struct sf_pages pages;
    struct file *files;
    size_t file_count;
};

struct handle {
    struct sf_segment segment;
    struct file *file;
};

static struct memory *lock(struct sf_volume *volume)
{
    struct memory *self = (struct memory *)volume;
    pthread_mutex_lock(&self->lock);
    return self;
}

static sf_status unlock(struct memory *self, sf_status status)
{
    pthread_mutex_unlock(&self->lock);
    return status;
}

static struct file *file_of(struct sf_segment *segment)
{
    return ((struct handle *)segment)->file;
}

static size_t pages_for(uint64_t bytes)
{
    return sf_divide_up(bytes, SF_PAGE_BYTES);
}

/* ---- The callers of these hold the lock ---- */

static struct file *find(const struct memory *self, const char *name, bool sealed)
{
    struct file *file = self->files;
    while (file && (file->sealed != sealed || strcmp(file->name, name) != 0))
        file = file->next;
    return file;
}

static sf_status fail_missing(const char *name)
{
    return sf_fail(SF_NOT_FOUND, "%s is not in memory", name);
}

static void cut(struct memory *self, struct file *file, uint64_t size)
{
    for (size_t i = pages_for(size); i < pages_for(file->size); i++)
        sf_page_give(&self->pages, file->pages[i]);
    file->size = size;
}

static void free_if_unused(struct memory *self, struct file *file)
{
    if (file->listed || file->handles > 0)
        return;
    cut(self, file, 0);
    free(file->pages);
    free(file);
}

/* Takes NULL, and a file that is open and no longer listed. */
static void unlist(struct memory *self, struct file *file)
{
    if (!file || !file->listed)
        return;
    struct file **link = &self->files;
    while (*link != file)
        link = &(*link)->next;
    *link = file->next;
    self->file_count--;
    file->listed = false;
    free_if_unused(self, file);
}

static sf_status open_handle(struct memory *self, struct file *file, struct sf_segment **segment)
{
    struct handle *handle = malloc(sizeof *handle);
    SF_CHECK_MEMORY(handle);
    *handle = (struct handle){{.volume = &self->volume, .size = file->size}, file};
    memcpy(handle->segment.name, file->name, sizeof file->name);
    file->handles++;
    *segment = &handle->segment;
    return SF_OK;
}

static sf_status add_file(struct memory *self, const char *name, uint64_t size,
                          struct sf_segment **segment)
{
    if (find(self, name, false))
        return sf_fail(SF_EXISTS, "%s is being written already", name);
    if (size > MAX_SEGMENT_BYTES || self->file_count == MAX_FILES)
        return sf_fail(SF_NO_SPACE, "memory holds at most %d segments, of up to %s each", MAX_FILES,
                       sf_format_bytes(MAX_SEGMENT_BYTES).text);
    struct file *file = malloc(sizeof *file);
    SF_CHECK_MEMORY(file);
    *file = (struct file){.size = size,
                          .pages = sf_allocate(pages_for(size), sizeof *file->pages),
                          .listed = true,
                          .next = self->files};
    snprintf(file->name, sizeof file->name, "%s", name);
    sf_status status = file->pages ? open_handle(self, file, segment) : sf_fail_memory();
    if (status != SF_OK) {
        free(file->pages);
        free(file);
        return status;
    }
    self->files = file;
    self->file_count++;
    return SF_OK;
}

static sf_status find_page(struct memory *self, struct file *file, bool write, uint64_t offset,
                           size_t size, uint32_t *found)
{
    uint32_t *page = &file->pages[offset / SF_PAGE_BYTES];
    if (offset >= file->size)
        return sf_fail_open_twice(file->name);
    if (write && (file->sealed || (*page && self->pages.all[*page - 1].users > 1)))
        return sf_fail(SF_INVALID, "%s is not open for writing", file->name);
    if (write && !*page)
        SF_TRY(sf_page_take(&self->pages, size < SF_PAGE_BYTES, page));
    *found = *page;
    return SF_OK;
}

/* ---- The operations ---- */

static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    struct memory *self = lock(volume);
    return unlock(self, add_file(self, name, size, segment));
}

static sf_status open_segment(struct sf_volume *volume, const char *name,
                              struct sf_segment **segment)
{
    struct memory *self = lock(volume);
    struct file *file = find(self, name, true);
    return unlock(self, file ? open_handle(self, file, segment) : fail_missing(name));
}

static sf_status resume(struct sf_volume *volume, const char *name, struct sf_segment **segment,
                        bool *sealed)
{
    struct memory *self = lock(volume);
    struct file *file = find(self, name, false);
    *sealed = !file;
    file = file ? file : find(self, name, true);
    return unlock(self, file ? open_handle(self, file, segment) : fail_missing(name));
}

static sf_status transfer(struct sf_segment *segment, const struct sf_io *io)
{
    SF_TRY(sf_segment_check_range(segment, io->write, io->offset, io->size));
    for (size_t done = 0, size; done < io->size; done += size) {
        size_t skip = (io->offset + done) % SF_PAGE_BYTES;
        size = sf_min(io->size - done, SF_PAGE_BYTES - skip);
        uint32_t page = 0;
        struct memory *self = lock(segment->volume);
        SF_TRY(unlock(
            self, find_page(self, file_of(segment), io->write, io->offset + done, size, &page)));
        if (page)
            SF_TRY(sf_page_move(&self->pages, page, skip, io->write, io->data + done, size));
        else
            memset(io->data + done, 0, size);
    }
    return SF_OK;
}

static void submit(struct sf_segment *segment, struct sf_io *io)
{
    io->done(io, transfer(segment, io));
}

static sf_status shorten(struct sf_segment *segment, uint64_t size)
{
    struct memory *self = lock(segment->volume);
    struct file *file = file_of(segment);
    sf_status status = file->handles > 1 && !file->sealed
                           ? sf_fail_open_twice(file->name)
                           : sf_segment_check_shortening(segment, !file->sealed, size);
    if (status == SF_OK)
        cut(self, file, segment->size = size);
    return unlock(self, status);
}

static sf_status publish(struct sf_segment *segment, bool replaces)
{
    struct memory *self = lock(segment->volume);
    struct file *file = file_of(segment), *other = find(self, file->name, true);
    if (!file->listed)
        return unlock(self, fail_missing(file->name));
    if (other && other != file && !replaces)
        return unlock(self, sf_fail(SF_EXISTS, "%s is in memory already", file->name));
    file->sealed = true;
    file->time_ms = sf_wall_time_ms();
    unlist(self, other == file ? NULL : other);
    return unlock(self, SF_OK);
}

static sf_status seal(struct sf_segment *segment)
{
    return publish(segment, false);
}

static sf_status replace(struct sf_segment *segment)
{
    return publish(segment, true);
}

static void let_go(struct sf_segment *segment, bool discards)
{
    struct memory *self = lock(segment->volume);
    struct file *file = file_of(segment);
    file->handles--;
    if (discards && file->listed && !file->sealed)
        unlist(self, file);
    else
        free_if_unused(self, file);
    unlock(self, SF_OK);
    free(segment);
}

static void close_segment(struct sf_segment *segment)
{
    let_go(segment, true);
}

static void leave(struct sf_segment *segment)
{
    let_go(segment, false);
}

/* The visitor runs without the lock, since it may wait for a socket or remove what it is shown. */
static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    struct sf_listing listing = {0};
    sf_status status = SF_OK;
    struct memory *self = lock(volume);
    for (const struct file *file = self->files; file && status == SF_OK; file = file->next)
        status = sf_listing_add(&listing, file->name, file->sealed);
    if (unlock(self, status) == SF_OK)
        status = sf_listing_visit(&listing, visit, context);
    sf_listing_free(&listing);
    return status;
}

static sf_status remove_segment(struct sf_volume *volume, const char *name, bool sealed)
{
    struct memory *self = lock(volume);
    unlist(self, find(self, name, sealed));
    return unlock(self, SF_OK);
}

static sf_status stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms)
{
    struct memory *self = lock(volume);
    struct file *file = find(self, name, true);
    if (file)
        *time_ms = file->time_ms = renew ? sf_wall_time_ms() : file->time_ms;
    return unlock(self, file ? SF_OK : fail_missing(name));
}

static uint64_t capacity_bytes(struct sf_volume *volume)
{
    struct memory *self = lock(volume);
    uint64_t bytes = self->pages.limit_bytes;
    unlock(self, SF_OK);
    return bytes;
}

static uint64_t room_bytes(struct sf_volume *volume)
{
    struct memory *self = lock(volume);
    uint64_t limit = self->pages.limit_bytes, taken = self->pages.taken * SF_PAGE_BYTES;
    unlock(self, SF_OK);
    return limit - sf_min(limit, taken);
}

static const char *describe(struct sf_volume *volume)
{
    (void)volume;
    return "memory";
}

static void destroy(struct sf_volume *volume)
{
    struct memory *self = (struct memory *)volume;
    while (self->files)
        unlist(self, self->files);
    sf_pages_close(&self->pages);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static const struct sf_volume_ops memory_ops = {.create = create,
                                                .open = open_segment,
                                                .submit = submit,
                                                .shorten = shorten,
                                                .seal = seal,
                                                .replace = replace,
                                                .close = close_segment,
                                                .list = list,
                                                .remove = remove_segment,
                                                .capacity_bytes = capacity_bytes,
                                                .room_bytes = room_bytes,
                                                .stamp = stamp,
                                                .describe = describe,
                                                .destroy = destroy,
                                                .leave = leave,
                                                .resume = resume};

sf_status sf_memory_volume_open(uint64_t bytes, struct sf_volume **volume)
{
    static char location[] = "memory";
    struct memory *self = malloc(sizeof *self);
    SF_CHECK_MEMORY(self);
    *self = (struct memory){
        .volume = {.ops = &memory_ops, .location = location, .grain_bytes = SF_PAGE_BYTES},
        .lock = PTHREAD_MUTEX_INITIALIZER};
    sf_status status = sf_pages_open(&self->pages, bytes);
    if (status == SF_OK)
        *volume = &self->volume;
    else
        destroy(&self->volume);
    return status;
}

void sf_memory_volume_resize(struct sf_volume *volume, uint64_t bytes)
{
    struct memory *self = lock(volume);
    self->pages.limit_bytes = bytes;
    unlock(self, SF_OK);
}

uint64_t sf_memory_volume_held_bytes(struct sf_volume *volume)
{
    struct memory *self = lock(volume);
    uint64_t bytes = self->pages.count * SF_PAGE_BYTES;
    unlock(self, SF_OK);
    return bytes;
}

bool sf_memory_segment_has(struct sf_segment *segment, uint64_t offset, uint64_t size)
{
    struct memory *self = lock(segment->volume);
    const struct file *file = file_of(segment);
    bool has = offset + size <= file->size;
    for (size_t i = offset / SF_PAGE_BYTES; has && i < pages_for(offset + size); i++)
        has = file->pages[i];
    unlock(self, SF_OK);
    return has;
}

void sf_memory_segment_share(struct sf_segment *to, struct sf_segment *from, uint64_t offset,
                             uint64_t size)
{
    struct memory *self = lock(to->volume);
    uint32_t *ours = file_of(to)->pages, *theirs = file_of(from)->pages;
    for (size_t i = offset / SF_PAGE_BYTES; i < pages_for(offset + size); i++) {
        if (ours[i] || !theirs[i])
            continue;
        ours[i] = theirs[i];
        self->pages.all[ours[i] - 1].users++;
    }
    unlock(self, SF_OK);
}
