/* Reads a raw drive's table, once for each process. */
#include "base/log.h"
#include "volume/raw/drive.h"

enum { BATCH_PAGES = 1024, MOST_TORN_SLOTS = 8 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sf_raw_drive *mounted;

static void in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(NULL, NULL, in_child);
}

struct pages {
    uint8_t *data;
    bool unreadable[BATCH_PAGES];
};

static __attribute__((returns_nonnull)) const uint8_t *page_of(const struct pages *pages,
                                                               size_t number)
{
    return pages->data + number * SF_RAW_PAGE;
}

/* A bad sector costs only its own page, which comes back as zeros. */
static sf_status read_pages(struct sf_disk *disk, uint64_t offset, size_t count,
                            struct pages *pages)
{
    memset(pages->unreadable, 0, sizeof pages->unreadable);
    struct sf_io io = {.data = pages->data, .offset = offset, .size = count * SF_RAW_PAGE};
    sf_status status = sf_raw_transfer(disk, io);
    if (status != SF_DAMAGED)
        return status;
    io.size = SF_RAW_PAGE;
    for (size_t i = 0; i < count; i++, io.data += io.size, io.offset += io.size) {
        status = sf_raw_transfer(disk, io);
        if (status != SF_DAMAGED)
            SF_TRY(status);
        if ((pages->unreadable[i] = status != SF_OK))
            memset(io.data, 0, io.size);
    }
    return SF_OK;
}

static sf_status read_header(struct sf_raw_drive *drive, struct pages *pages)
{
    struct sf_disk *disk = drive->disk;
    sf_status status = SF_NOT_FOUND;
    if (disk->size_bytes >= (uint64_t)SF_RAW_TWINS * SF_RAW_PAGE) {
        SF_TRY(read_pages(disk, 0, SF_RAW_TWINS, pages));
        if (pages->unreadable[0] && pages->unreadable[1])
            return SF_DAMAGED;
        status = sf_raw_get_header(pages->data, disk->size_bytes, &drive->header);
        if (status == SF_OK || status == SF_UNSUPPORTED)
            return status;
        struct sf_error first = {0};
        sf_error_keep(&first, status);
        status = sf_raw_get_header(pages->data + SF_RAW_PAGE, disk->size_bytes, &drive->header);
        if (status == SF_NOT_FOUND)
            status = sf_error_raise(&first);
        if (status == SF_OK) {
            sf_warn("the first header of %s is damaged; using the second. Check the drive",
                    disk->name);
            return SF_OK;
        }
    }
    if (status == SF_NOT_FOUND)
        return sf_fail(SF_INVALID, "it is not formatted. If it is the drive that you mean, and "
                                   "blank, run `stillframe format` on it");
    return status;
}

/* A slot that has a record, or that needs writing in the tables that `stale` names. */
struct found {
    uint64_t slot, sequence;
    uint8_t *page; /* or NULL */
    bool stale[SF_RAW_TWINS];
};

struct findings {
    struct found *all;
    size_t count, capacity;
    size_t garbled; /* slots that are neither blank nor valid in either table */
};

static sf_status note_slot(const struct sf_raw_drive *drive, uint64_t slot, size_t at,
                           const struct pages *tables, struct findings *findings)
{
    if (tables[0].unreadable[at] && tables[1].unreadable[at])
        return sf_fail(SF_DAMAGED,
                       "slot %" PRIu64 " of both its tables is unreadable. Replace the drive",
                       slot);
    struct sf_raw_run runs[SF_RAW_MAX_RUNS];
    struct sf_raw_record record = {.slot = slot, .runs = runs};
    struct found found = {.slot = slot};
    const uint8_t *best = NULL;
    for (size_t i = 0; i < SF_RAW_TWINS; i++) {
        const uint8_t *page = page_of(&tables[i], at);
        if (sf_raw_get_record(&drive->header, page, &record) &&
            (!best || record.sequence > found.sequence)) {
            best = page;
            found.sequence = record.sequence;
        }
    }
    bool garbled = !best && !sf_raw_is_blank(page_of(&tables[0], at)) &&
                   !sf_raw_is_blank(page_of(&tables[1], at));
    if ((findings->garbled += garbled) > MOST_TORN_SLOTS)
        return sf_fail(
            SF_DAMAGED,
            "its table has been overwritten. Check what else used the drive, and replace it");
    for (size_t i = 0; i < SF_RAW_TWINS; i++)
        found.stale[i] = best ? memcmp(best, page_of(&tables[i], at), SF_RAW_PAGE) != 0
                              : garbled || tables[i].unreadable[at];
    if (!best && !found.stale[0] && !found.stale[1])
        return SF_OK;
    SF_TRY(sf_grow(&findings->all, findings->count, &findings->capacity, sizeof found));
    if (best && !(found.page = malloc(SF_RAW_PAGE)))
        return sf_fail_memory();
    if (best)
        memcpy(found.page, best, SF_RAW_PAGE);
    findings->all[findings->count++] = found;
    return SF_OK;
}

static int newest_first(const void *a, const void *b)
{
    const struct found *x = a, *y = b;
    return x->sequence != y->sequence ? SF_COMPARE(y->sequence, x->sequence)
                                      : SF_COMPARE(x->slot, y->slot);
}

static sf_status adopt(struct sf_raw_drive *drive, struct found *found)
{
    struct sf_raw_run runs[SF_RAW_MAX_RUNS];
    struct sf_raw_record record = {.slot = found->slot, .runs = runs};
    struct sf_raw_entry *entry = NULL;
    if (found->page && sf_raw_get_record(&drive->header, found->page, &record)) {
        drive->sequence = sf_max(drive->sequence, record.sequence);
        sf_status status = sf_raw_add(drive, &record, true, &entry);
        if (status != SF_EXISTS)
            SF_TRY(status);
        if (status == SF_EXISTS) {
            sf_warn("%s has a record of %s, whose name or space a later file has taken; it is "
                    "erased",
                    drive->disk->name, record.name);
            found->stale[0] = found->stale[1] = true;
        }
    }
    for (size_t table = 0; table < SF_RAW_TWINS; table++)
        if (found->stale[table] && drive->read_only.status == SF_OK)
            sf_error_keep(&drive->read_only,
                          sf_raw_write_slot(drive, table, found->slot, entry ? &record : NULL));
    return SF_OK;
}

static sf_status read_tables(struct sf_raw_drive *drive, struct pages *tables,
                             struct findings *findings)
{
    const struct sf_raw_header *header = &drive->header;
    SF_TRY(read_header(drive, tables));
    SF_TRY(sf_ranges_add(&drive->free_slots, (struct sf_range){0, header->slot_count}));
    SF_TRY(sf_ranges_add(&drive->free_extents, (struct sf_range){0, header->extent_count}));
    for (uint64_t first = 0; first < header->slot_count; first += BATCH_PAGES) {
        size_t count = sf_min(BATCH_PAGES, header->slot_count - first);
        for (size_t i = 0; i < SF_RAW_TWINS; i++)
            SF_TRY(
                read_pages(drive->disk, sf_raw_slot_offset(header, i, first), count, &tables[i]));
        for (size_t at = 0; at < count; at++)
            SF_TRY(note_slot(drive, first + at, at, tables, findings));
    }
    sf_sort(findings->all, findings->count, sizeof *findings->all, newest_first);
    for (size_t i = 0; i < findings->count; i++)
        SF_TRY(adopt(drive, &findings->all[i]));
    /* A process that was killed may have left an erasure in the cache, and its space looks free. */
    sf_error_keep(&drive->read_only, drive->disk->ops->flush(drive->disk));
    if (sf_raw_check_writable(drive) != SF_OK)
        sf_warn("%s", sf_error_message());
    if (findings->garbled > 0)
        sf_warn("%s has lost the record of a file. Unless its power was cut during a save, run "
                "`stillframe verify`",
                drive->disk->name);
    return SF_OK;
}

static sf_status load(struct sf_raw_drive *drive)
{
    struct findings findings = {0};
    struct pages tables[SF_RAW_TWINS];
    size_t batch_bytes = (size_t)BATCH_PAGES * SF_RAW_PAGE;
    uint8_t *memory = aligned_alloc(SF_IO_ALIGN, SF_RAW_TWINS * batch_bytes);
    for (size_t i = 0; memory && i < SF_RAW_TWINS; i++)
        tables[i].data = memory + i * batch_bytes;
    sf_status status = memory ? read_tables(drive, tables, &findings) : sf_fail_memory();
    for (size_t i = 0; i < findings.count; i++)
        free(findings.all[i].page);
    free(findings.all);
    free(memory);
    return sf_in_context(status, "cannot use %s", drive->disk->name);
}

static void free_drive(struct sf_raw_drive *drive)
{
    if (drive->disk)
        drive->disk->ops->close(drive->disk);
    sf_raw_forget_all(drive);
    pthread_mutex_destroy(&drive->lock);
    pthread_mutex_destroy(&drive->writing);
    pthread_mutex_destroy(&drive->entering);
    free(drive->spelling);
    free(drive);
}

static sf_status mount_anew(const struct sf_raw_place *place, struct sf_raw_drive **result)
{
    struct sf_raw_drive *drive = sf_allocate(1, sizeof *drive);
    SF_CHECK_MEMORY(drive);
    pthread_mutex_init(&drive->lock, NULL);
    pthread_mutex_init(&drive->writing, NULL);
    pthread_mutex_init(&drive->entering, NULL);
    drive->spelling = strdup(place->disk);
    drive->process = getpid();
    sf_status status = drive->spelling ? sf_raw_open_disk(place, &drive->disk) : sf_fail_memory();
    if (status == SF_OK)
        status = load(drive);
    if (status != SF_OK) {
        free_drive(drive);
        return status;
    }
    drive->next = mounted;
    *result = mounted = drive;
    return SF_OK;
}

sf_status sf_raw_mount(const struct sf_raw_place *place, struct sf_raw_drive **result)
{
    pthread_mutex_lock(&lock);
    struct sf_raw_drive *drive = mounted;
    while (drive && (drive->process != getpid() || (strcmp(drive->spelling, place->disk) != 0 &&
                                                    strcmp(drive->disk->name, place->disk) != 0)))
        drive = drive->next;
    sf_status status = drive ? SF_OK : mount_anew(place, &drive);
    if (status == SF_OK)
        drive->users++;
    pthread_mutex_unlock(&lock);
    *result = drive;
    return status;
}

void sf_raw_share(struct sf_raw_drive *drive)
{
    pthread_mutex_lock(&lock);
    drive->users++;
    pthread_mutex_unlock(&lock);
}

void sf_raw_unmount(struct sf_raw_drive *drive)
{
    pthread_mutex_lock(&lock);
    if (--drive->users == 0) {
        struct sf_raw_drive **link = &mounted;
        while (*link != drive)
            link = &(*link)->next;
        *link = drive->next;
        free_drive(drive);
    }
    pthread_mutex_unlock(&lock);
}
