/* Passes each operation on to a view of the images, or to the memory volume of the copies. */
#include "supervisor/ring/served.h"

#include "supervisor/ring/copies.h"
#include "volume/memory/memory.h"

struct file {
    struct sf_segment segment, *inner;
    struct sf_name name;
    struct sf_view *view; /* NULL unless it reads from images */
    struct sf_loans loans;
};

static struct sf_volume *copies_of(struct sf_volume *volume)
{
    return ((struct sf_served *)volume)->copies;
}

static void let_go(struct file *file, void (*end)(struct sf_segment *segment))
{
    end(file->inner);
    sf_volume_close((struct sf_volume *)file->view);
    free(file->loans.all);
    free(file);
}

static sf_status make_file(struct sf_volume *volume, const char *text, struct file **file)
{
    struct sf_name name;
    if (!sf_name_parse(text, &name) || name.kind > SF_KIND_RECEIPT)
        return sf_fail(SF_NOT_FOUND, "%s is no file of a snapshot", text);
    SF_CHECK_MEMORY(*file = malloc(sizeof **file));
    **file = (struct file){.segment.volume = volume, .name = name};
    return SF_OK;
}

static sf_status hand_over(struct file *file, sf_status status, struct sf_segment **segment)
{
    if (status != SF_OK) {
        let_go(file, sf_segment_close);
        return status;
    }
    file->segment.size = file->inner->size;
    memcpy(file->segment.name, file->inner->name, sizeof file->segment.name);
    *segment = &file->segment;
    return SF_OK;
}

static bool is_data(const struct file *file)
{
    return file->name.kind == SF_KIND_DATA && file->name.part == 0;
}

static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    struct sf_served *self = (struct sf_served *)volume;
    struct file *file;
    if (sf_volume_look_for(self->copies, name) == SF_OK)
        return sf_fail(SF_EXISTS, "it has %s already", name);
    SF_TRY(make_file(volume, name, &file));
    bool awaited = file->name.part == 0 && sf_shm_pins(self->shm, sf_serial_of(file->name.id));
    return hand_over(file,
                     awaited ? self->copies->ops->create(self->copies, name, size, &file->inner)
                             : sf_fail(SF_NOT_FOUND, "it awaits no copy of %s", name),
                     segment);
}

static sf_status open_inner(struct sf_served *self, const char *name, struct file *file)
{
    sf_status status = self->copies->ops->open(self->copies, name, &file->inner);
    if (status == SF_OK && is_data(file)) {
        SF_TRY(sf_loans_read(self->copies, file->name, &file->loans));
        return sf_view_open(self->shm, 0, &file->view);
    }
    if (status != SF_NOT_FOUND || file->name.part != 0)
        return status;
    SF_TRY(sf_view_open(self->shm, 0, &file->view));
    /* A commit's name has no rank, and rank 0's image has the one that counts. */
    const struct sf_image *image = sf_view_find(file->view, file->name.id, file->name.rank);
    if (!image)
        return sf_fail(SF_NOT_FOUND, "%s is not in its memory", name);
    file->view->entry = image->entry;
    return file->view->volume.ops->open(&file->view->volume, name, &file->inner);
}

static sf_status open_file(struct sf_volume *volume, const char *name, struct sf_segment **segment)
{
    struct file *file;
    SF_TRY(make_file(volume, name, &file));
    return hand_over(file, open_inner((struct sf_served *)volume, name, file), segment);
}

static sf_status resume(struct sf_volume *volume, const char *name, struct sf_segment **segment,
                        bool *sealed)
{
    struct sf_volume *copies = copies_of(volume);
    struct file *file;
    SF_TRY(make_file(volume, name, &file));
    sf_status status = copies->ops->resume(copies, name, &file->inner, sealed);
    if (status != SF_OK || !*sealed)
        return hand_over(file, status, segment);
    let_go(file, sf_segment_close);
    return open_file(volume, name, segment);
}

static sf_status transfer(const struct file *file, const struct sf_io *io)
{
    SF_TRY(sf_segment_transfer(file->inner, (struct sf_io){.write = io->write,
                                                           .data = io->data,
                                                           .offset = io->offset,
                                                           .size = io->size}));
    return file->loans.all ? sf_loans_fill(&file->loans, file->view, file->name.id, io) : SF_OK;
}

static void submit(struct sf_segment *segment, struct sf_io *io)
{
    io->done(io, transfer((struct file *)segment, io));
}

static sf_status shorten(struct sf_segment *segment, uint64_t size)
{
    (void)size;
    return sf_fail(SF_UNSUPPORTED, "cannot shorten %s, which is a copy", segment->name);
}

static sf_status seal(struct sf_segment *segment)
{
    struct file *file = (struct file *)segment;
    if (is_data(file))
        SF_TRY(sf_copy_complete(file->inner));
    return file->inner->volume->ops->seal(file->inner);
}

static void close_file(struct sf_segment *segment)
{
    let_go((struct file *)segment, sf_segment_close);
}

static void leave(struct sf_segment *segment)
{
    let_go((struct file *)segment, sf_segment_leave);
}

static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    return copies_of(volume)->ops->list(copies_of(volume), visit, context);
}

static sf_status remove_file(struct sf_volume *volume, const char *name, bool sealed)
{
    return sealed ? sf_fail(SF_DENIED, "only its holder removes %s", name)
                  : copies_of(volume)->ops->remove(copies_of(volume), name, false);
}

static uint64_t capacity_bytes(struct sf_volume *volume)
{
    return copies_of(volume)->ops->capacity_bytes(copies_of(volume));
}

/* A snapshot's name tells the runs apart, so they need no folders. */
static sf_status open_folder(struct sf_volume *volume, const char *path, enum sf_volume_mode mode,
                             struct sf_volume **folder)
{
    (void)path, (void)mode;
    *folder = sf_volume_share(volume);
    return SF_OK;
}

static void destroy(struct sf_volume *volume)
{
    sf_volume_close(copies_of(volume));
    free(volume);
}

static const struct sf_volume_ops served_ops = {.create = create,
                                                .open = open_file,
                                                .submit = submit,
                                                .shorten = shorten,
                                                .seal = seal,
                                                .close = close_file,
                                                .list = list,
                                                .remove = remove_file,
                                                .capacity_bytes = capacity_bytes,
                                                .destroy = destroy,
                                                .leave = leave,
                                                .resume = resume,
                                                .open_folder = open_folder};

sf_status sf_served_open(const struct sf_shm *shm, struct sf_served **served)
{
    static char location[] = "the copies in the memory of `stillframe run`";
    struct sf_volume *copies;
    SF_TRY(sf_memory_volume_open(0, &copies));
    if (!(*served = malloc(sizeof **served))) {
        sf_volume_close(copies);
        return sf_fail_memory();
    }
    **served = (struct sf_served){
        {.ops = &served_ops, .location = location, .grain_bytes = SF_PAGE_BYTES}, shm, copies};
    return SF_OK;
}
