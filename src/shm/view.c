/* The volume operations of a view. */
#include "shm/view.h"

static char view_location[] = "the memory of `stillframe run`";

struct file {
    struct sf_segment segment;
    struct sf_image *image;
    enum sf_kind kind;
};

struct sf_image *sf_view_find(const struct sf_view *view, struct sf_id id, uint32_t rank)
{
    for (size_t i = 0; i < view->image_count; i++)
        if (view->images[i].rank == rank && sf_id_order(view->images[i].id, id) == 0)
            return &view->images[i];
    return NULL;
}

static struct sf_image *image_for(const struct sf_view *view, const struct sf_name *name)
{
    if (name->kind != SF_KIND_COMMIT)
        return sf_view_find(view, name->id, name->rank);
    for (size_t i = 0; i < view->image_count; i++)
        if (view->images[i].entry == view->entry && sf_id_order(view->images[i].id, name->id) == 0)
            return &view->images[i];
    return NULL;
}

static sf_status open_file(struct sf_volume *volume, const char *text, struct sf_segment **segment)
{
    struct sf_name name;
    struct sf_image *image = sf_name_parse(text, &name) && name.kind <= SF_KIND_RECEIPT
                                 ? image_for((struct sf_view *)volume, &name)
                                 : NULL;
    if (!image)
        return sf_fail(SF_NOT_FOUND, "%s is not in %s", text, volume->location);
    struct file *file = sf_allocate(1, sizeof *file);
    SF_CHECK_MEMORY(file);
    *file =
        (struct file){{.volume = volume, .size = image->file_bytes[name.kind]}, image, name.kind};
    snprintf(file->segment.name, sizeof file->segment.name, "%s", text);
    *segment = &file->segment;
    return SF_OK;
}

static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    SF_TRY(open_file(volume, name, segment));
    struct file *file = (struct file *)*segment;
    file->segment.size = file->image->file_bytes[file->kind] = size;
    return SF_OK;
}

static void submit(struct sf_segment *segment, struct sf_io *io)
{
    struct file *file = (struct file *)segment;
    io->done(io, io->write ? sf_image_write(file->image, file->kind, io)
                           : sf_image_read(file->image, file->kind, io));
}

/* An image's files all come to exist at once, when it is published. */
static sf_status seal(struct sf_segment *segment)
{
    (void)segment;
    return SF_OK;
}

static void close_file(struct sf_segment *segment)
{
    free(segment);
}

static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    const struct sf_view *view = (struct sf_view *)volume;
    for (const struct sf_image *at = view->images; at < view->images + view->image_count; at++) {
        for (enum sf_kind kind = at->entry == view->entry ? SF_KIND_COMMIT : SF_KIND_DATA;
             kind <= SF_KIND_DATA; kind++) {
            struct sf_name name = {.kind = kind, .rank = at->rank, .id = at->id};
            SF_TRY(visit(context, sf_name_format(&name).text, true));
        }
    }
    return SF_OK;
}

static void destroy(struct sf_volume *volume)
{
    struct sf_view *view = (struct sf_view *)volume;
    for (size_t i = 0; i < view->image_count; i++)
        sf_image_free(&view->images[i]);
    free(view->images);
    free(view);
}

static const struct sf_volume_ops view_ops = {.create = create,
                                              .open = open_file,
                                              .submit = submit,
                                              .seal = seal,
                                              .close = close_file,
                                              .list = list,
                                              .destroy = destroy};

struct sf_view sf_view_to_fill(struct sf_image *image)
{
    return (struct sf_view){{.ops = &view_ops, .location = view_location}, image->entry, image, 1};
}

sf_status sf_view_open(const struct sf_shm *shm, size_t entry, struct sf_view **opened)
{
    struct sf_view *view = sf_allocate(1, sizeof *view);
    SF_CHECK_MEMORY(view);
    *view = (struct sf_view){
        .volume = {.ops = &view_ops, .location = view_location},
        .entry = entry,
        .images = sf_allocate((size_t)SF_RANK_ENTRIES * SF_IMAGES, sizeof *view->images)};
    sf_status status = view->images ? SF_OK : sf_fail_memory();
    for (size_t i = 0; status == SF_OK && i < (size_t)SF_RANK_ENTRIES * SF_IMAGES; i++) {
        if (!shm->header->entries[i / SF_IMAGES].used)
            continue;
        struct sf_image *image = &view->images[view->image_count];
        *image = sf_image_at(shm, i / SF_IMAGES, i % SF_IMAGES);
        status = sf_image_load(image);
        view->image_count += status == SF_OK;
        status = status == SF_NOT_FOUND ? SF_OK : status;
    }
    if (status == SF_OK)
        *opened = view;
    else
        destroy(&view->volume);
    return status;
}
