/* The drive's table in memory, and the space that it gives out. */
#include "base/log.h"
#include "volume/raw/drive.h"

#include <search.h>

enum { LABEL_EXTENTS = 2 };

static int key_order(const void *a, const void *b)
{
    const struct sf_raw_key *x = a, *y = b;
    int order = strcmp(x->name, y->name);
    return order != 0 ? order : x->sealed - y->sealed;
}

static void *find_in(void *const *tree, const char *name, bool sealed)
{
    void **node = tfind(&(struct sf_raw_key){name, sealed}, tree, key_order);
    return node ? *node : NULL;
}

struct sf_raw_folder *sf_raw_find_folder(const struct sf_raw_drive *drive, const char *path)
{
    return find_in(&drive->folders, path, false);
}

struct sf_raw_entry *sf_raw_find(const struct sf_raw_folder *folder, const char *name, bool sealed)
{
    return folder ? find_in(&folder->entries, name, sealed) : NULL;
}

struct walk {
    void (*visit)(void *context, const void *item);
    void *context;
};

static void visit_node(const void *node, VISIT moment, void *context)
{
    const struct walk *walk = context;
    if (moment == postorder || moment == leaf)
        walk->visit(walk->context, *(void *const *)node);
}

void sf_raw_each(const void *tree, void (*visit)(void *context, const void *item), void *context)
{
    twalk_r(tree, visit_node, &(struct walk){visit, context});
}

/* ---- Space ---- */

static uint64_t length_of(struct sf_range range)
{
    return range.end - range.start;
}

static struct sf_range range_of(struct sf_raw_run run)
{
    return (struct sf_range){run.first, (uint64_t)run.first + run.count};
}

static struct sf_range slot_of(const struct sf_raw_record *record)
{
    return (struct sf_range){record->slot, record->slot + 1};
}

static uint64_t count_beyond(const struct sf_ranges *set, uint64_t reserve)
{
    uint64_t count = 0;
    for (size_t i = 0; i < set->count; i++)
        count += length_of(set->all[i]);
    return count - sf_min(count, reserve);
}

uint64_t sf_raw_free_bytes(const struct sf_raw_drive *drive)
{
    return drive->read_only.status != SF_OK || count_beyond(&drive->free_slots, 1) == 0
               ? 0
               : count_beyond(&drive->free_extents, LABEL_EXTENTS) * drive->header.extent_bytes;
}

static int shorter_first(const void *a, const void *b)
{
    const struct sf_range *x = a, *y = b;
    return length_of(*x) != length_of(*y) ? SF_COMPARE(length_of(*x), length_of(*y))
                                          : SF_COMPARE(x->start, y->start);
}

/* The largest holes, until one holds the rest; then the smallest that does, to spare the others. */
static bool choose_runs(struct sf_range *holes, size_t count, uint64_t wanted,
                        struct sf_raw_record *record)
{
    sf_sort(holes, count, sizeof *holes, shorter_first);
    for (record->run_count = 0; wanted > 0 && count > 0 && record->run_count < SF_RAW_MAX_RUNS;) {
        size_t at = --count;
        while (at > 0 && length_of(holes[at - 1]) >= wanted)
            at--;
        uint64_t length = sf_min(wanted, length_of(holes[at]));
        record->runs[record->run_count++] =
            (struct sf_raw_run){(uint32_t)holes[at].start, (uint32_t)length};
        wanted -= length;
    }
    return wanted == 0;
}

sf_status sf_raw_check_writable(const struct sf_raw_drive *drive)
{
    return drive->read_only.status == SF_OK
               ? SF_OK
               : sf_fail(SF_IO, "%s is only read until it is opened again: %s", drive->disk->name,
                         drive->read_only.message);
}

sf_status sf_raw_find_room(const struct sf_raw_drive *drive, struct sf_raw_record *record)
{
    SF_TRY(sf_raw_check_writable(drive));
    bool label = strncmp(record->name, SF_LABEL_PREFIX, strlen(SF_LABEL_PREFIX)) == 0;
    uint64_t free_bytes = sf_raw_free_bytes(drive);
    if (count_beyond(&drive->free_slots, !label) == 0)
        return sf_fail(SF_NO_SPACE,
                       "cannot make room for %s: the drive holds its most, %" PRIu64 " files",
                       *record->name ? record->name : record->folder, drive->header.slot_count);
    record->slot = drive->free_slots.all->start;
    size_t count = drive->free_extents.count;
    struct sf_range *holes = sf_duplicate(drive->free_extents.all, count, sizeof *holes);
    SF_CHECK_MEMORY(holes);
    bool found =
        (label || record->size <= free_bytes) &&
        choose_runs(holes, count, sf_divide_up(record->size, drive->header.extent_bytes), record);
    free(holes);
    if (found)
        return SF_OK;
    return sf_fail(SF_NO_SPACE, "cannot make room for %s: no space left (needs %s, %s free%s)",
                   record->name, sf_format_bytes(record->size).text,
                   sf_format_bytes(free_bytes).text,
                   free_bytes < record->size ? "" : " in too many small pieces");
}

/* What there is no memory to note stays unused until the drive is next mounted. */
static void give_back(struct sf_raw_drive *drive, const struct sf_raw_record *record, size_t runs)
{
    (void)sf_ranges_add(&drive->free_slots, slot_of(record));
    for (size_t i = 0; i < runs; i++)
        (void)sf_ranges_add(&drive->free_extents, range_of(record->runs[i]));
}

static sf_status take(struct sf_ranges *set, struct sf_range range)
{
    return sf_ranges_hold(set, range) ? sf_ranges_take(set, range)
                                      : sf_fail(SF_EXISTS, "its space is another's");
}

static sf_status take_space(struct sf_raw_drive *drive, const struct sf_raw_record *record)
{
    SF_TRY(take(&drive->free_slots, slot_of(record)));
    for (size_t i = 0; i < record->run_count; i++) {
        sf_status status = take(&drive->free_extents, range_of(record->runs[i]));
        if (status != SF_OK) {
            give_back(drive, record, i);
            return status;
        }
    }
    return SF_OK;
}

/* ---- Entries ---- */

static struct sf_raw_folder *folder_for(struct sf_raw_drive *drive, const char *path)
{
    struct sf_raw_folder *folder = sf_raw_find_folder(drive, path);
    if (folder || !(folder = sf_allocate(1, sizeof *folder + strlen(path) + 1)))
        return folder;
    folder->key.name = memcpy(folder->path, path, strlen(path) + 1);
    if (tsearch(folder, &drive->folders, key_order))
        return folder;
    free(folder);
    return NULL;
}

static void free_entry(void *item)
{
    struct sf_raw_entry *entry = item;
    free(entry->record.runs);
    free(entry->written.all);
    free(entry);
}

static sf_status list_as(struct sf_raw_entry *entry, bool sealed)
{
    entry->key.sealed = sealed;
    entry->listed = tsearch(entry, &entry->folder->entries, key_order);
    return entry->listed ? SF_OK : sf_fail_memory();
}

sf_status sf_raw_add(struct sf_raw_drive *drive, const struct sf_raw_record *record, bool sealed,
                     struct sf_raw_entry **added)
{
    struct sf_raw_folder *folder = folder_for(drive, record->folder);
    if (sf_raw_find(folder, record->name, sealed))
        return sf_fail(SF_EXISTS, "cannot create %s: it exists", record->name);
    size_t name_bytes = strlen(record->name) + 1;
    struct sf_raw_entry *entry = folder ? sf_allocate(1, sizeof *entry + name_bytes) : NULL;
    SF_CHECK_MEMORY(entry);
    entry->folder = folder;
    entry->failed_flushes = drive->failed_flushes;
    entry->record = *record;
    entry->record.folder = folder->path;
    entry->record.name = entry->key.name = memcpy(entry->name, record->name, name_bytes);
    entry->record.runs = sf_allocate(record->run_count, sizeof *record->runs);
    sf_status status = entry->record.runs ? take_space(drive, record) : sf_fail_memory();
    if (status == SF_OK && (status = list_as(entry, sealed)) != SF_OK)
        give_back(drive, record, record->run_count);
    if (status != SF_OK) {
        free_entry(entry);
        return status;
    }
    memcpy(entry->record.runs, record->runs, record->run_count * sizeof *record->runs);
    *added = entry;
    return SF_OK;
}

/* Nothing has been written there, so there is nothing to trim. */
void sf_raw_shorten(struct sf_raw_drive *drive, struct sf_raw_entry *entry, uint64_t size)
{
    struct sf_raw_record *record = &entry->record;
    uint64_t wanted = sf_divide_up(size, drive->header.extent_bytes);
    size_t runs_kept = 0;
    for (struct sf_raw_run *run = record->runs; run < record->runs + record->run_count; run++) {
        struct sf_range spare = range_of(*run);
        run->count = (uint32_t)sf_min(run->count, wanted);
        spare.start += run->count;
        wanted -= run->count;
        runs_kept += run->count > 0;
        if (length_of(spare) > 0)
            (void)sf_ranges_add(&drive->free_extents, spare);
    }
    record->run_count = runs_kept;
    record->size = size;
}

void sf_raw_unlist(struct sf_raw_entry *entry)
{
    if (entry->listed)
        tdelete(entry, &entry->folder->entries, key_order);
    entry->listed = false;
}

sf_status sf_raw_list_as_sealed(struct sf_raw_entry *entry)
{
    sf_raw_unlist(entry);
    return list_as(entry, true);
}

void sf_raw_list_instead(struct sf_raw_entry *old, struct sf_raw_entry *entry)
{
    sf_raw_unlist(entry);
    entry->key.sealed = entry->listed = true;
    old->listed = false;
    *(void **)tfind(old, &old->folder->entries, key_order) = entry;
}

void sf_raw_release(struct sf_raw_drive *drive, struct sf_raw_entry *entry)
{
    pthread_mutex_lock(&drive->lock);
    bool dead = --entry->users == 0 && !entry->listed, writable = drive->read_only.status == SF_OK;
    pthread_mutex_unlock(&drive->lock);
    if (dead && !writable)
        free_entry(entry);
    if (!dead || !writable)
        return;
    /* This may run after a failure, whose message must stay. */
    struct sf_error callers = {0};
    sf_error_keep(&callers, SF_IO);
    const struct sf_raw_record *record = &entry->record;
    /* The trim comes before the space is freed, or it could wipe what is written there next. */
    for (const struct sf_raw_run *run = record->runs; run < record->runs + record->run_count; run++)
        if (drive->disk->ops->trim(drive->disk, sf_raw_extent_offset(&drive->header, run->first),
                                   run->count * drive->header.extent_bytes) != SF_OK)
            sf_warn_once("freed space is reused without being trimmed: %s", sf_error_message());
    pthread_mutex_lock(&drive->lock);
    give_back(drive, record, record->run_count);
    pthread_mutex_unlock(&drive->lock);
    free_entry(entry);
    sf_error_raise(&callers);
}

static void free_folder(void *item)
{
    tdestroy(((struct sf_raw_folder *)item)->entries, free_entry);
    free(item);
}

void sf_raw_forget_all(struct sf_raw_drive *drive)
{
    tdestroy(drive->folders, free_folder);
    free(drive->free_extents.all);
    free(drive->free_slots.all);
}
