#include "fuzz/memory_volume.h"

#include "volume/record.h"

#define RUN "tenant/project%2Frun"

struct file {
    char name[SF_SEGMENT_NAME_BYTES];
    uint8_t *data;
    uint64_t size;
    bool listed, sealed;
};

struct memory_segment {
    struct sf_segment base;
    struct file *file;
};

static struct file files[MAX_FILES];
static size_t file_count, open_count;
size_t memory_changes;

static struct file *find(const char *name, bool sealed)
{
    REQUIRE(sf_is_plain_name(name) && strlen(name) < SF_SEGMENT_NAME_BYTES);
    for (struct file *file = files; file < files + file_count; file++)
        if (file->listed && file->sealed == sealed && strcmp(file->name, name) == 0)
            return file;
    return NULL;
}

static struct file *file_of(struct sf_segment *segment)
{
    return ((struct memory_segment *)segment)->file;
}

static sf_status hand_out(struct file *file, struct sf_segment **opened)
{
    if (!file)
        return sf_fail(SF_NOT_FOUND, "it is not there");
    struct memory_segment *segment = malloc(sizeof *segment);
    REQUIRE(segment);
    *segment = (struct memory_segment){{.volume = &memory_volume, .size = file->size}, file};
    memcpy(segment->base.name, file->name, sizeof file->name);
    *opened = &segment->base;
    open_count++;
    return SF_OK;
}

static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    (void)volume;
    if (find(name, false))
        return sf_fail(SF_EXISTS, "it was started before");
    if (size > MAX_FILE_BYTES || file_count == MAX_FILES)
        return sf_fail(SF_NO_SPACE, "no space left");
    struct file *file = &files[file_count++];
    *file = (struct file){.data = sf_allocate(size, 1), .size = size, .listed = true};
    snprintf(file->name, sizeof file->name, "%s", name);
    memory_changes++;
    return hand_out(file, segment);
}

static sf_status open_segment(struct sf_volume *volume, const char *name,
                              struct sf_segment **segment)
{
    (void)volume;
    return hand_out(find(name, true), segment);
}

static sf_status resume(struct sf_volume *volume, const char *name, struct sf_segment **segment,
                        bool *sealed)
{
    (void)volume;
    *sealed = !find(name, false);
    return hand_out(find(name, *sealed), segment);
}

static void submit(struct sf_segment *segment, struct sf_io *io)
{
    REQUIRE((io->offset | io->size | (uintptr_t)io->data) % SF_IO_ALIGN == 0);
    sf_status status = sf_segment_check_range(segment, io->write, io->offset, io->size);
    if (status == SF_OK) {
        uint8_t *stored = file_of(segment)->data + io->offset;
        memcpy(io->write ? stored : io->data, io->write ? io->data : stored, io->size);
        memory_changes += io->write;
    }
    io->done(io, status);
}

static sf_status shorten(struct sf_segment *segment, uint64_t size)
{
    REQUIRE(size > 0 && size <= segment->size && size % SF_IO_ALIGN == 0);
    file_of(segment)->size = segment->size = size;
    memory_changes++;
    return SF_OK;
}

static sf_status seal(struct sf_segment *segment)
{
    if (find(segment->name, true))
        return sf_fail(SF_EXISTS, "it exists");
    file_of(segment)->sealed = true;
    memory_changes++;
    return SF_OK;
}

static sf_status remove_segment(struct sf_volume *volume, const char *name, bool sealed)
{
    (void)volume;
    struct file *file = find(name, sealed);
    if (file)
        file->listed = false;
    memory_changes++;
    return SF_OK;
}

static sf_status replace(struct sf_segment *segment)
{
    OK(remove_segment(segment->volume, segment->name, true));
    return seal(segment);
}

static void leave(struct sf_segment *segment)
{
    open_count--;
    free(segment);
}

static void close_segment(struct sf_segment *segment)
{
    file_of(segment)->listed &= file_of(segment)->sealed;
    leave(segment);
}

static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    (void)volume;
    for (const struct file *file = files; file < files + file_count; file++)
        if (file->listed)
            SF_TRY(visit(context, file->name, file->sealed));
    return SF_OK;
}

static uint64_t capacity_bytes(struct sf_volume *volume)
{
    (void)volume;
    return MAX_FILES * MAX_FILE_BYTES;
}

static sf_status stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms)
{
    (void)volume;
    if (!find(name, true))
        return sf_fail(SF_NOT_FOUND, "it is not there");
    memory_changes += renew;
    *time_ms = (int64_t)memory_changes;
    return SF_OK;
}

static void destroy(struct sf_volume *volume)
{
    (void)volume;
}

/* Every run is the volume itself, and all but RUN have yet to be made. */
static sf_status open_folder(struct sf_volume *volume, const char *path, enum sf_volume_mode mode,
                             struct sf_volume **folder)
{
    const char *run = strchr(path, '/');
    REQUIRE(run && run[1] != '\0' && run[1] != '.' && !strchr(run + 1, '/'));
    if (strcmp(path, RUN) != 0 && !(mode & SF_VOLUME_CREATE))
        return sf_fail(SF_NOT_FOUND, "there is no such run");
    memory_changes += mode & SF_VOLUME_CREATE;
    *folder = volume;
    return SF_OK;
}

static sf_status survey(struct sf_volume *volume, const char *tenant, sf_stored_visitor visit,
                        void *context)
{
    (void)volume, (void)tenant;
    visit(context, &(struct sf_stored){.folder = RUN, .name = ""});
    return SF_OK;
}

static sf_status examine(struct sf_volume *volume, uint64_t *free_bytes)
{
    *free_bytes = capacity_bytes(volume);
    return SF_OK;
}

struct sf_volume memory_volume = {
    .ops = &(const struct sf_volume_ops){.create = create,
                                         .open = open_segment,
                                         .submit = submit,
                                         .shorten = shorten,
                                         .seal = seal,
                                         .replace = replace,
                                         .close = close_segment,
                                         .list = list,
                                         .remove = remove_segment,
                                         .capacity_bytes = capacity_bytes,
                                         .stamp = stamp,
                                         .destroy = destroy,
                                         .leave = leave,
                                         .resume = resume,
                                         .open_folder = open_folder,
                                         .survey = survey,
                                         .examine = examine},
    .location = "memory",
    .grain_bytes = SF_IO_ALIGN,
};

void memory_clear(void)
{
    REQUIRE(open_count == 0);
    while (file_count > 0)
        free(files[--file_count].data);
}

bool put_record(const char *name, struct sf_decoder bytes)
{
    if (bytes.left > 0)
        OK(sf_record_write(&memory_volume, name, bytes.at, bytes.left));
    return bytes.left > 0;
}

void take_record(const char *name, struct sf_encoder *out)
{
    uint8_t *data;
    size_t size;
    OK(sf_record_read(&memory_volume, name, MAX_FILE_BYTES, &data, &size));
    sf_put_bytes(out, data, size);
    free(data);
    OK(remove_segment(&memory_volume, name, true));
}
