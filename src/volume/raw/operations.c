/* The volume operations on a raw drive. */
#include "base/overlap.h"
#include "base/system.h"
#include "volume/listing.h"
#include "volume/raw/drive.h"
#include "volume/raw/raw.h"

enum { MAX_WRITTEN_RANGES = 1 << 14 };

struct raw_volume {
    struct sf_volume base;
    struct sf_raw_drive *drive;
    char folder[SF_FOLDER_BYTES];
};

struct raw_segment {
    struct sf_segment base;
    struct sf_raw_entry *entry;
};

static struct raw_volume *self_of(struct sf_volume *volume)
{
    return (struct raw_volume *)volume;
}

static struct sf_raw_drive *drive_of(const struct sf_segment *segment)
{
    return self_of(segment->volume)->drive;
}

static struct sf_raw_entry *entry_of(struct sf_segment *segment)
{
    return ((struct raw_segment *)segment)->entry;
}

/* NULL, or the entry with one more use. */
static struct sf_raw_entry *use(struct raw_volume *self, const char *name, bool sealed)
{
    pthread_mutex_lock(&self->drive->lock);
    struct sf_raw_entry *entry =
        sf_raw_find(sf_raw_find_folder(self->drive, self->folder), name, sealed);
    if (entry)
        entry->users++;
    pthread_mutex_unlock(&self->drive->lock);
    return entry;
}

/* Takes over the use of the entry. */
static sf_status hand_out(struct sf_volume *volume, struct sf_raw_entry *entry,
                          struct sf_segment **result)
{
    struct raw_segment *segment = sf_allocate(1, sizeof *segment);
    if (!segment) {
        sf_raw_release(self_of(volume)->drive, entry);
        return sf_fail_memory();
    }
    *segment = (struct raw_segment){{.volume = volume, .size = entry->record.size}, entry};
    snprintf(segment->base.name, sizeof segment->base.name, "%s", entry->name);
    *result = &segment->base;
    return SF_OK;
}

static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    struct sf_raw_drive *drive = self_of(volume)->drive;
    struct sf_raw_run runs[SF_RAW_MAX_RUNS];
    struct sf_raw_record record = {.size = size,
                                   .time_ms = sf_wall_time_ms(),
                                   .folder = self_of(volume)->folder,
                                   .name = name,
                                   .runs = runs};
    struct sf_raw_entry *entry;
    pthread_mutex_lock(&drive->lock);
    sf_status status = sf_raw_find_room(drive, &record);
    if (status == SF_OK && (status = sf_raw_add(drive, &record, false, &entry)) == SF_OK)
        entry->users++;
    pthread_mutex_unlock(&drive->lock);
    return status == SF_OK ? hand_out(volume, entry, segment) : status;
}

static sf_status open_segment(struct sf_volume *volume, const char *name,
                              struct sf_segment **segment)
{
    struct sf_raw_entry *entry = use(self_of(volume), name, true);
    return entry ? hand_out(volume, entry, segment)
                 : sf_fail(SF_NOT_FOUND, "cannot open %s: it is not there", name);
}

static void leave(struct sf_segment *segment)
{
    sf_raw_release(drive_of(segment), entry_of(segment));
    free(segment);
}

static void close_segment(struct sf_segment *segment)
{
    struct sf_raw_drive *drive = drive_of(segment);
    /* A reader need not wait for other segments' flushes. */
    pthread_mutex_lock(&drive->lock);
    bool sealed = entry_of(segment)->key.sealed;
    pthread_mutex_unlock(&drive->lock);
    if (!sealed)
        sf_raw_discard(drive, entry_of(segment));
    leave(segment);
}

static sf_status resume(struct sf_volume *volume, const char *name, struct sf_segment **segment,
                        bool *sealed)
{
    struct sf_raw_entry *entry = use(self_of(volume), name, false);
    *sealed = !entry;
    if (entry)
        return hand_out(volume, entry, segment);
    SF_TRY(open_segment(volume, name, segment));
    sf_status status = sf_raw_confirm(drive_of(*segment), entry_of(*segment));
    if (status != SF_OK)
        leave(*segment);
    return status;
}

static struct sf_range range_of(const struct sf_io *io)
{
    return (struct sf_range){io->offset, io->offset + io->size};
}

static sf_status check_transfer(struct sf_segment *segment, const struct sf_io *io)
{
    const struct sf_raw_entry *entry = entry_of(segment);
    SF_TRY(sf_segment_check_range(segment, io->write, io->offset, io->size));
    if (io->write && entry->key.sealed)
        return sf_fail(SF_INVALID, "cannot write %s: it is sealed", entry->name);
    if (io->write && entry->written.count >= MAX_WRITTEN_RANGES)
        return sf_fail(SF_INVALID, "cannot write %s: it is in over %d pieces. Write it in order",
                       entry->name, MAX_WRITTEN_RANGES);
    if (!io->write && !entry->key.sealed && !sf_ranges_hold(&entry->written, range_of(io)))
        return sf_fail(SF_DAMAGED, "%s is cut short", entry->name);
    return SF_OK;
}

static sf_status conclude(struct sf_io_parts *parts, sf_status status)
{
    struct sf_segment *segment = parts->context;
    if (status != SF_OK)
        sf_error_prefix("%s", segment->name);
    if (status != SF_OK || !parts->whole->write)
        return status;
    pthread_mutex_lock(&drive_of(segment)->lock);
    status = sf_ranges_add(&entry_of(segment)->written, range_of(parts->whole));
    pthread_mutex_unlock(&drive_of(segment)->lock);
    return status;
}

static void submit(struct sf_segment *segment, struct sf_io *io)
{
    struct sf_raw_drive *drive = drive_of(segment);
    const struct sf_raw_record *record = &entry_of(segment)->record;
    pthread_mutex_lock(&drive->lock);
    sf_status status = check_transfer(segment, io);
    pthread_mutex_unlock(&drive->lock);
    if (status != SF_OK) {
        io->done(io, status);
        return;
    }
    uint64_t extent_bytes = drive->header.extent_bytes;
    struct sf_io_parts *parts =
        sf_io_split(io, sf_min(record->run_count, io->size / extent_bytes + 2));
    if (!parts)
        return;
    parts->conclude = conclude;
    parts->context = segment;
    struct sf_range wanted = range_of(io);
    uint64_t start = 0;
    for (const struct sf_raw_run *run = record->runs; start < wanted.end; run++) {
        uint64_t end = start + run->count * extent_bytes;
        uint64_t from = sf_max(start, wanted.start), to = sf_min(end, wanted.end);
        if (from < to)
            drive->disk->ops->submit(
                drive->disk,
                sf_io_next_part(parts, from - wanted.start, to - from,
                                sf_raw_extent_offset(&drive->header, run->first) + from - start));
        start = end;
    }
    sf_io_join(parts);
}

static sf_status shorten(struct sf_segment *segment, uint64_t size)
{
    struct sf_raw_drive *drive = drive_of(segment);
    struct sf_raw_entry *entry = entry_of(segment);
    pthread_mutex_lock(&drive->lock);
    sf_status status = sf_segment_check_shortening(segment, !entry->key.sealed, size);
    /* The other holder could go on to write to extents that are someone else's by then. */
    if (status == SF_OK && entry->users > 1)
        status = sf_fail_open_twice(segment->name);
    if (status == SF_OK) {
        sf_raw_shorten(drive, entry, size);
        segment->size = size;
    }
    pthread_mutex_unlock(&drive->lock);
    return status;
}

static sf_status seal(struct sf_segment *segment)
{
    return sf_raw_seal(drive_of(segment), entry_of(segment), NULL);
}

static sf_status replace(struct sf_segment *segment)
{
    struct sf_raw_entry *old = use(self_of(segment->volume), segment->name, true);
    sf_status status =
        sf_raw_seal(drive_of(segment), entry_of(segment), old == entry_of(segment) ? NULL : old);
    if (old)
        sf_raw_release(drive_of(segment), old);
    return status;
}

static void add_to_listing(void *listing, const void *item)
{
    const struct sf_raw_entry *entry = item;
    if (*entry->name)
        (void)sf_listing_add(listing, entry->name, entry->key.sealed);
}

/* The listing comes whole first, so that the visitor holds no lock. */
static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    struct raw_volume *self = self_of(volume);
    struct sf_listing listing = {0};
    pthread_mutex_lock(&self->drive->lock);
    const struct sf_raw_folder *folder = sf_raw_find_folder(self->drive, self->folder);
    sf_raw_each(folder ? folder->entries : NULL, add_to_listing, &listing);
    pthread_mutex_unlock(&self->drive->lock);
    sf_status status = sf_listing_visit(&listing, visit, context);
    sf_listing_free(&listing);
    return status;
}

static sf_status remove_segment(struct sf_volume *volume, const char *name, bool sealed)
{
    struct sf_raw_drive *drive = self_of(volume)->drive;
    struct sf_raw_entry *entry = use(self_of(volume), name, sealed);
    if (!entry)
        return SF_OK;
    sf_status status = sealed ? sf_raw_erase(&(struct sf_raw_entries){drive, &entry, 1}) : SF_OK;
    if (!sealed)
        sf_raw_discard(drive, entry);
    sf_raw_release(drive, entry);
    return status;
}

static sf_status release_one(void *context, size_t number)
{
    const struct sf_raw_entries *entries = context;
    if (entries->all[number])
        sf_raw_release(entries->drive, entries->all[number]);
    return SF_OK;
}

static sf_status remove_many(struct sf_volume *volume, const struct sf_name_text *names,
                             size_t count)
{
    struct sf_raw_entries entries = {self_of(volume)->drive,
                                     sf_allocate(count, sizeof(struct sf_raw_entry *)), count};
    SF_CHECK_MEMORY(entries.all);
    for (size_t i = 0; i < count; i++)
        entries.all[i] = use(self_of(volume), names[i].text, true);
    struct sf_error error = {0};
    sf_error_keep(&error, sf_raw_erase(&entries));
    /* Each release waits for a trim. */
    (void)sf_overlap(count, sf_width_for_brief(count), release_one, &entries);
    free(entries.all);
    return sf_error_raise(&error);
}

static uint64_t capacity_bytes(struct sf_volume *volume)
{
    const struct sf_raw_header *header = &self_of(volume)->drive->header;
    return header->extent_count * header->extent_bytes;
}

static uint64_t room_bytes(struct sf_volume *volume)
{
    struct sf_raw_drive *drive = self_of(volume)->drive;
    pthread_mutex_lock(&drive->lock);
    uint64_t bytes = sf_raw_free_bytes(drive);
    pthread_mutex_unlock(&drive->lock);
    return bytes;
}

static sf_status stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms)
{
    struct raw_volume *self = self_of(volume);
    pthread_mutex_lock(&self->drive->lock);
    struct sf_raw_entry *entry =
        sf_raw_find(sf_raw_find_folder(self->drive, self->folder), name, true);
    if (entry && renew)
        entry->renewed_ms = sf_wall_time_ms();
    if (entry)
        *time_ms = entry->renewed_ms ? entry->renewed_ms : entry->record.time_ms;
    pthread_mutex_unlock(&self->drive->lock);
    return entry ? SF_OK : sf_fail(SF_NOT_FOUND, "cannot find %s: it is not there", name);
}

static const char *describe(struct sf_volume *volume)
{
    struct sf_disk *disk = self_of(volume)->drive->disk;
    return disk->ops->describe(disk);
}

static void describe_route(struct sf_volume *volume, struct sf_stats *stats)
{
    (void)volume;
    snprintf(stats->route, sizeof stats->route, "a raw drive of this machine");
}

static void destroy(struct sf_volume *volume)
{
    sf_raw_unmount(self_of(volume)->drive);
    free(volume->location);
    free(volume);
}

/* Its slots must last as long as its space. */
static uint64_t grain_of(const struct sf_raw_drive *drive)
{
    return sf_divide_up(drive->header.extent_count, drive->header.slot_count) *
           drive->header.extent_bytes;
}

struct survey {
    const struct sf_raw_drive *drive;
    const char *tenant;
    sf_stored_visitor visit;
    void *context;
};

static void survey_entry(void *context, const void *item)
{
    const struct survey *survey = context;
    const struct sf_raw_entry *entry = item;
    survey->visit(survey->context,
                  &(struct sf_stored){
                      .folder = entry->folder->path,
                      .name = entry->key.sealed ? entry->name : "",
                      .bytes = sf_align_up(sf_max(entry->record.size, 1), grain_of(survey->drive)),
                      .time_ms = entry->record.time_ms});
}

static void survey_folder(void *context, const void *item)
{
    const char *tenant = ((const struct survey *)context)->tenant;
    const struct sf_raw_folder *folder = item;
    if (!tenant ? *folder->path
                : strncmp(folder->path, tenant, strlen(tenant)) == 0 &&
                      folder->path[strlen(tenant)] == '/')
        sf_raw_each(folder->entries, survey_entry, context);
}

static sf_status survey(struct sf_volume *volume, const char *tenant, sf_stored_visitor visit,
                        void *context)
{
    struct sf_raw_drive *drive = self_of(volume)->drive;
    pthread_mutex_lock(&drive->lock);
    sf_raw_each(drive->folders, survey_folder, &(struct survey){drive, tenant, visit, context});
    pthread_mutex_unlock(&drive->lock);
    return SF_OK;
}

static sf_status examine(struct sf_volume *volume, uint64_t *free_bytes)
{
    struct sf_raw_drive *drive = self_of(volume)->drive;
    pthread_mutex_lock(&drive->lock);
    *free_bytes = sf_raw_free_bytes(drive);
    pthread_mutex_unlock(&drive->lock);
    /* The table is in memory, and would go on answering for a drive that has been pulled. */
    _Alignas(SF_IO_ALIGN) uint8_t page[SF_RAW_PAGE];
    struct sf_io io = {.data = page, .size = sizeof page};
    if (sf_raw_transfer(drive->disk, io) == SF_OK)
        return SF_OK;
    io.offset = SF_RAW_PAGE;
    return sf_raw_transfer(drive->disk, io) == SF_OK ? SF_OK : SF_IO;
}

static sf_status open_folder(struct sf_volume *volume, const char *path, enum sf_volume_mode mode,
                             struct sf_volume **folder);

static const struct sf_volume_ops raw_ops = {
    .create = create,
    .open = open_segment,
    .submit = submit,
    .shorten = shorten,
    .seal = seal,
    .replace = replace,
    .close = close_segment,
    .list = list,
    .remove = remove_segment,
    .remove_many = remove_many,
    .capacity_bytes = capacity_bytes,
    .room_bytes = room_bytes,
    .stamp = stamp,
    .describe = describe,
    .destroy = destroy,
    .leave = leave,
    .resume = resume,
    .open_folder = open_folder,
    .survey = survey,
    .examine = examine,
    .describe_route = describe_route,
};

static sf_status enter(struct raw_volume *self, enum sf_volume_mode mode)
{
    struct sf_segment *mark;
    bool sealed;
    pthread_mutex_lock(&self->drive->entering);
    sf_status status = resume(&self->base, "", &mark, &sealed);
    sealed &= status == SF_OK;
    if (status == SF_NOT_FOUND && mode & SF_VOLUME_CREATE)
        status = create(&self->base, "", 0, &mark);

    if (status == SF_OK) {
        status = sealed ? SF_OK : seal(mark);
        close_segment(mark);
    }
    pthread_mutex_unlock(&self->drive->entering);
    if (status != SF_NOT_FOUND)
        return status;
    /* Its files count even if its own record has been lost. */
    pthread_mutex_lock(&self->drive->lock);
    const struct sf_raw_folder *folder = sf_raw_find_folder(self->drive, self->folder);
    bool has_files = folder && folder->entries;
    pthread_mutex_unlock(&self->drive->lock);
    return has_files ? SF_OK
                     : sf_fail(status, "cannot open %s: the drive has no such run. Check the name",
                               self->base.location);
}

/* Takes over a use of the drive. */
static sf_status open_on(struct sf_raw_drive *drive, const char *folder, enum sf_volume_mode mode,
                         struct sf_volume **volume)
{
    struct raw_volume *self = sf_allocate(1, sizeof *self);
    if (!self) {
        sf_raw_unmount(drive);
        return sf_fail_memory();
    }
    self->drive = drive;
    self->base = (struct sf_volume){
        .ops = &raw_ops,
        .location = sf_join(drive->disk->name, *folder ? "/" : "", folder),
        .hardware = drive->disk->hardware,
        .served = mode & SF_VOLUME_SERVE,
        .grain_bytes = grain_of(drive),
    };
    sf_status status =
        !self->base.location ? sf_fail_memory()
        : snprintf(self->folder, sizeof self->folder, "%s", folder) >= SF_FOLDER_BYTES
            ? sf_fail(SF_INVALID,
                      "cannot use %.600s: the run's name is longer than %d bytes. Shorten it",
                      self->base.location, SF_FOLDER_BYTES - 1)
        : *folder ? enter(self, mode)
                  : SF_OK;
    if (status == SF_OK)
        *volume = &self->base;
    else
        destroy(&self->base);
    return status;
}

static sf_status open_folder(struct sf_volume *volume, const char *path, enum sf_volume_mode mode,
                             struct sf_volume **folder)
{
    sf_raw_share(self_of(volume)->drive);
    return open_on(self_of(volume)->drive, path, mode | SF_VOLUME_SERVE, folder);
}

sf_status sf_raw_open(const char *location, enum sf_volume_mode mode, struct sf_volume **volume)
{
    struct sf_raw_place place;
    struct sf_raw_drive *drive;
    if (!sf_raw_locate(location, &place))
        return sf_fail(SF_NOT_FOUND, "%s is not a raw drive. Check the path", location);
    if (mode & SF_VOLUME_SERVE && *place.folder)
        return sf_fail(SF_INVALID, "cannot serve %s: that is a part of a drive. Name %s itself",
                       location, place.disk);
    SF_TRY(sf_raw_mount(&place, &drive));
    return open_on(drive, place.folder, mode, volume);
}
