/*
 * Sealing is data, flush, record, flush, so a record on the disk names only data that is there.
 * Removing is erase, flush, and only then is the space trimmed or given to another.
 */
#include "base/overlap.h"
#include "base/system.h"
#include "volume/raw/drive.h"

sf_status sf_raw_write_slot(struct sf_raw_drive *drive, size_t table, uint64_t slot,
                            const struct sf_raw_record *record)
{
    uint8_t *page = sf_allocate_for_io(SF_RAW_PAGE);
    SF_CHECK_MEMORY(page);
    if (record)
        sf_raw_put_record(&drive->header, record, page);
    sf_status status = sf_raw_transfer(
        drive->disk, (struct sf_io){.write = true,
                                    .data = page,
                                    .offset = sf_raw_slot_offset(&drive->header, table, slot),
                                    .size = SF_RAW_PAGE});
    free(page);
    return status;
}

static sf_status flush(struct sf_raw_drive *drive)
{
    sf_status status = drive->disk->ops->flush(drive->disk);
    pthread_mutex_lock(&drive->lock);
    drive->failed_flushes += status != SF_OK;
    pthread_mutex_unlock(&drive->lock);
    return status;
}

static sf_status change_slot(struct sf_raw_drive *drive, struct sf_raw_entry *entry,
                             const struct sf_raw_record *record)
{
    SF_TRY(sf_raw_check_writable(drive));
    entry->doubtful = true;
    for (size_t table = 0; table < SF_RAW_TWINS; table++)
        SF_TRY(sf_raw_write_slot(drive, table, entry->record.slot, record));
    SF_TRY(flush(drive));
    entry->doubtful = false;
    return SF_OK;
}

static sf_status check_sealable(const struct sf_raw_drive *drive, const struct sf_raw_entry *entry,
                                const struct sf_raw_entry *replaced)
{
    SF_TRY(sf_raw_check_writable(drive));
    if (!entry->listed)
        return sf_fail(SF_NOT_FOUND, "cannot seal %s: it has been removed", entry->name);
    if (sf_raw_find(entry->folder, entry->name, true) != replaced)
        return sf_fail(SF_EXISTS, "cannot seal %s: it exists", entry->name);
    if (!sf_ranges_hold(&entry->written, (struct sf_range){0, entry->record.size}))
        return sf_fail(SF_INVALID, "cannot seal %s: a part of it was never written", entry->name);
    /* The failure is reported once, and may be about anyone's bytes. */
    if (entry->record.size > 0 && entry->failed_flushes != drive->failed_flushes)
        return sf_fail(SF_IO,
                       "cannot seal %s: %s failed to flush. Check the drive and the kernel log",
                       entry->name, drive->disk->name);
    return SF_OK;
}

static sf_status seal(struct sf_raw_drive *drive, struct sf_raw_entry *entry,
                      struct sf_raw_entry *replaced)
{
    if (entry->record.size > 0)
        SF_TRY(flush(drive));
    pthread_mutex_lock(&drive->lock);
    sf_status status = check_sealable(drive, entry, replaced);
    /*
     * It is listed first, so that it keeps its space even if the record only may have been written.
     */
    if (status == SF_OK) {
        entry->record.sequence = ++drive->sequence;
        entry->record.time_ms = sf_wall_time_ms();
        if (replaced)
            sf_raw_list_instead(replaced, entry);
        else
            status = sf_raw_list_as_sealed(entry);
    }
    pthread_mutex_unlock(&drive->lock);
    SF_TRY(status);
    status = change_slot(drive, entry, &entry->record);
    if (status == SF_OK && replaced)
        status = change_slot(drive, replaced, NULL);
    /* Its record may be the one that lasts, so nothing may take its space or remove the other. */
    if (status != SF_OK && replaced) {
        pthread_mutex_lock(&drive->lock);
        sf_error_keep(&drive->read_only, status);
        pthread_mutex_unlock(&drive->lock);
    }
    return status;
}

sf_status sf_raw_seal(struct sf_raw_drive *drive, struct sf_raw_entry *entry,
                      struct sf_raw_entry *replaced)
{
    pthread_mutex_lock(&drive->writing);
    sf_status status = seal(drive, entry, replaced);
    pthread_mutex_unlock(&drive->writing);
    return status;
}

sf_status sf_raw_confirm(struct sf_raw_drive *drive, struct sf_raw_entry *entry)
{
    pthread_mutex_lock(&drive->writing);
    sf_status status =
        entry->listed && entry->doubtful ? change_slot(drive, entry, &entry->record) : SF_OK;
    pthread_mutex_unlock(&drive->writing);
    return status;
}

static void unlist(struct sf_raw_drive *drive, struct sf_raw_entry *entry)
{
    pthread_mutex_lock(&drive->lock);
    sf_raw_unlist(entry);
    pthread_mutex_unlock(&drive->lock);
}

static sf_status erase_slot(void *context, size_t number)
{
    const struct sf_raw_entries *entries = context;
    struct sf_raw_entry *entry = entries->all[number];
    for (size_t table = 0; entry && entry->listed && table < SF_RAW_TWINS; table++)
        SF_TRY(sf_raw_write_slot(entries->drive, table, entry->record.slot, NULL));
    return SF_OK;
}

static sf_status erase(struct sf_raw_entries *entries)
{
    struct sf_raw_entry **all = entries->all;
    size_t listed = 0;
    for (size_t i = 0; i < entries->count; i++)
        listed += all[i] && all[i]->listed;
    if (listed == 0)
        return SF_OK;
    SF_TRY(sf_raw_check_writable(entries->drive));
    for (size_t i = 0; i < entries->count; i++)
        if (all[i])
            all[i]->doubtful = true;
    SF_TRY(sf_overlap(entries->count, sf_width_for_brief(listed), erase_slot, entries));
    SF_TRY(flush(entries->drive));
    for (size_t i = 0; i < entries->count; i++)
        if (all[i])
            unlist(entries->drive, all[i]);
    return SF_OK;
}

sf_status sf_raw_erase(struct sf_raw_entries *entries)
{
    pthread_mutex_lock(&entries->drive->writing);
    sf_status status = erase(entries);
    pthread_mutex_unlock(&entries->drive->writing);
    return status;
}

void sf_raw_discard(struct sf_raw_drive *drive, struct sf_raw_entry *entry)
{
    pthread_mutex_lock(&drive->writing);
    if (!entry->key.sealed)
        unlist(drive, entry);
    pthread_mutex_unlock(&drive->writing);
}
