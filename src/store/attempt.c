/* Takes an attempt's number, commits within it, and notices when a later attempt has begun. */
#include "store/attempt.h"

#include "base/log.h"
#include "base/system.h"
#include "store/lease.h"
#include "store/spot_check.h"
#include "store/tags.h"
#include "volume/record.h"

sf_status sf_origin_set(struct sf_origin *origin, const struct sf_commit *commit)
{
    free(origin->gaps);
    *origin = (struct sf_origin){0};
    if (!commit)
        return SF_OK;
    origin->gaps = sf_duplicate(commit->gaps, commit->gap_count, sizeof *origin->gaps);
    SF_CHECK_MEMORY(origin->gaps);
    origin->gap_count = commit->gap_count;
    origin->id = commit->id;
    origin->began_ms = commit->began_ms;
    origin->resumed = true;
    return SF_OK;
}

sf_status sf_attempt_look(struct sf_attempt *attempt)
{
    SF_TRY(sf_catalog_refresh(&attempt->catalog));
    attempt->watchful = true;
    attempt->seen = attempt->catalog.highest_attempt;
    attempt->newest_seen = sf_catalog_last(&attempt->catalog);
    return SF_OK;
}

/*
 * Whether another job has the marker that this one could not write. One that is unsealed may be
 * this job's own, from before a broken connection. On a mirror, each of two jobs may have sealed a
 * copy.
 */
static bool was_beaten(const struct sf_catalog *catalog, struct sf_id id)
{
    struct sf_name marker = {.kind = SF_KIND_ATTEMPT, .id.attempt = id.attempt};
    return sf_catalog_has(catalog, &marker, true) && sf_volume_census(catalog->volume).members == 1;
}

static sf_status fail_as_superseded(const struct sf_catalog *catalog)
{
    return sf_fail(SF_SUPERSEDED,
                   "another job has taken over this run since this one started (attempt %" PRIu32
                   "). Stop this job, or give it a location of its own",
                   catalog->highest_attempt);
}

sf_status sf_attempt_choose(const struct sf_attempt *attempt, uint32_t *number)
{
    const struct sf_catalog *catalog = &attempt->catalog;
    if (catalog->highest_attempt == UINT32_MAX)
        return sf_fail(SF_INVALID, "the run has used every attempt number. Use a new location");
    if (attempt->watchful && catalog->highest_attempt > attempt->seen)
        return fail_as_superseded(catalog);
    *number = catalog->highest_attempt + 1;
    return SF_OK;
}

static sf_status write_marker(struct sf_attempt *attempt, struct sf_id id)
{
    struct sf_catalog *catalog = &attempt->catalog;
    attempt->seen = id.attempt;
    sf_status status =
        sf_record_write(catalog->volume, sf_name_of(SF_KIND_ATTEMPT, id).text, NULL, 0);
    if (status != SF_EXISTS || !attempt->watchful)
        return status;
    SF_TRY(sf_catalog_refresh(catalog));
    return was_beaten(catalog, id) ? fail_as_superseded(catalog) : status;
}

/* Adds this attempt's gap, and forgets the gaps that hold no snapshot. */
static sf_status update_gaps(struct sf_origin *origin, const struct sf_catalog *catalog,
                             uint32_t attempt)
{
    size_t count = origin->gap_count;
    size_t capacity = count;
    SF_TRY(sf_grow(&origin->gaps, count, &capacity, sizeof *origin->gaps));
    origin->gaps[count++] = (struct sf_gap){origin->id.attempt, origin->id.sequence, attempt};
    origin->gap_count = 0;
    for (size_t i = 0; i < count; i++) {
        bool used = false;
        for (size_t j = 0; !used && j < catalog->snapshot_count; j++)
            used = sf_gap_holds(origin->gaps[i], catalog->snapshots[j].id);
        if (used)
            origin->gaps[origin->gap_count++] = origin->gaps[i];
    }
    return SF_OK;
}

static sf_status look_for_marker(struct sf_volume *volume, uint32_t number)
{
    return sf_volume_look_for(volume,
                              sf_name_of(SF_KIND_ATTEMPT, (struct sf_id){.attempt = number}).text);
}

/*
 * A later job takes the next marker, and prunes from the oldest up. If it skipped a number, this
 * sees it only from its first prune. That delays nothing but an error: only rank 0 commits.
 */
static sf_status check_markers(struct sf_volume *volume, uint32_t number)
{
    sf_status status = look_for_marker(volume, number + 1);
    return status == SF_NOT_FOUND ? look_for_marker(volume, number)
           : status == SF_OK      ? SF_SUPERSEDED
                                  : status;
}

static sf_status check_not_superseded(struct sf_attempt *attempt, uint32_t number)
{
    /* A listing grows with the ranks, so ranks other than 0 take one only if they are in doubt. */
    sf_status status =
        attempt->rank > 0 ? check_markers(attempt->catalog.volume, number) : SF_PENDING;
    if (status == SF_OK || status == SF_UNREACHABLE)
        return status;
    SF_TRY(sf_catalog_refresh(&attempt->catalog));
    if (attempt->catalog.highest_attempt <= number) {
        const struct sf_name *holder = sf_lease_holder(&attempt->catalog);
        attempt->holder = holder && attempt->leased ? *holder : (struct sf_name){0};
        return SF_OK;
    }
    return sf_fail(SF_SUPERSEDED,
                   "another job has taken over this run (attempt %" PRIu32 "; this is %" PRIu32
                   "). Stop this job, or give it a location of its own",
                   attempt->catalog.highest_attempt, number);
}

sf_status sf_attempt_check_standing(struct sf_attempt *attempt)
{
    return check_not_superseded(attempt, attempt->last.attempt);
}

static sf_status spot_check(const struct sf_attempt *attempt, const struct sf_commit *commit,
                            bool written)
{
    const struct sf_catalog *catalog = &attempt->catalog;
    uint32_t number = attempt->last.attempt;
    return catalog->snapshot_count > SF_FEW_SNAPSHOTS && attempt->holder.id.attempt == number &&
                   catalog->highest_attempt == number
               ? sf_spot_check(catalog, &attempt->holder, commit, written)
               : SF_PENDING;
}

sf_status sf_attempt_spot_check(const struct sf_attempt *attempt)
{
    return spot_check(attempt, NULL, false);
}

bool sf_attempt_sees(const struct sf_attempt *attempt, struct sf_id id)
{
    struct sf_name name = {.kind = SF_KIND_COMMIT, .id = id};
    return attempt->rank == 0
               ? sf_catalog_find(&attempt->catalog, id) != NULL
               : sf_volume_look_for(attempt->catalog.volume, sf_name_format(&name).text) == SF_OK;
}

/* Later steps end up abandoned, so that retention never takes them for older ones. */
static sf_status follow(struct sf_attempt *attempt, const struct sf_commit *newest, int64_t step)
{
    struct sf_catalog *catalog = &attempt->catalog;
    if (newest->id.step > step)
        sf_warn("step %" PRId64 " comes before step %" PRId64
                " of %s, and is now the one that loads. "
                "The later steps stay, and load by name",
                step, newest->id.step, catalog->volume->location);
    for (size_t i = catalog->snapshot_count; i-- > 0;) {
        struct sf_listed *listed = &catalog->snapshots[i];
        if (listed->id.step > step || sf_commit_abandons(newest, listed->id))
            continue;
        SF_TRY(sf_catalog_load(catalog, listed));
        if (listed->commit)
            return sf_origin_set(&attempt->origin, listed->commit);
    }
    return SF_OK;
}

/* What a killed job left half written may be the very space that this one needs. */
static sf_status clear_leftovers(const struct sf_catalog *catalog, uint32_t attempt)
{
    struct sf_volume *volume = catalog->volume;
    sf_status status = SF_OK;
    for (size_t i = 0; status == SF_OK && i < catalog->entry_count; i++) {
        const struct sf_entry *entry = &catalog->entries[i];
        if (!entry->sealed && entry->name.id.attempt < attempt)
            status = volume->ops->remove(volume, sf_name_format(&entry->name).text, false);
    }
    /* A server that lacks a drive deletes nothing sealed, and can save all the same. */
    if (status == SF_IO)
        sf_warn("what a killed job left stays in %s for now: %s", volume->location,
                sf_error_message());
    return status == SF_IO ? SF_OK : status;
}

sf_status sf_attempt_begin(struct sf_attempt *attempt, uint32_t number, int64_t step)
{
    struct sf_catalog *catalog = &attempt->catalog;
    struct sf_id id = {.attempt = number, .nonce = (uint32_t)sf_random()};
    SF_TRY(write_marker(attempt, id));
    /* From here on an older job reports nothing, so this listing has all that it ever will. */
    bool fenced_late;
    SF_TRY(check_not_superseded(attempt, id.attempt));
    SF_TRY(sf_fence_holders(catalog, id.attempt, &fenced_late));
    if (fenced_late)
        SF_TRY(check_not_superseded(attempt, id.attempt));

    const struct sf_commit *newest;
    SF_TRY(sf_catalog_newest(catalog, &newest));
    attempt->run = newest ? newest->run : sf_random();
    if (attempt->follow_newest && newest)
        SF_TRY(follow(attempt, newest, step));
    SF_TRY(update_gaps(&attempt->origin, catalog, id.attempt));
    if (attempt->origin.began_ms == 0)
        attempt->origin.began_ms = sf_wall_time_ms();

    SF_TRY(clear_leftovers(catalog, id.attempt));
    attempt->last = id;
    attempt->unfinished = false;
    return SF_OK;
}

/* All that is listed of a snapshot but the verdict, which other ranks may have yet to read. */
static sf_status remove_listed(const struct sf_catalog *catalog, struct sf_id id)
{
    const struct sf_entry *first = catalog->entries;
    size_t count = 0;
    for (size_t i = 0; i < catalog->entry_count; i++) {
        const struct sf_name *name = &catalog->entries[i].name;
        if (sf_id_order(name->id, id) == 0 && !(name->kind == SF_KIND_RECEIPT && name->rank == 0)) {
            count++;
            continue;
        }
        SF_TRY(sf_remove_entries(catalog->volume, first, count));
        first = &catalog->entries[i + 1];
        count = 0;
    }
    return sf_remove_entries(catalog->volume, first, count);
}

static bool is_committed_or_pinned(const struct sf_catalog *catalog, struct sf_id id)
{
    return sf_catalog_find(catalog, id) || sf_tags_pinned(catalog, id);
}

/* What stayed on a server that was away may be the space that the next snapshot needs. */
static sf_status clear_unfinished(struct sf_attempt *attempt)
{
    struct sf_catalog *catalog = &attempt->catalog;
    SF_TRY(sf_catalog_refresh(catalog));
    if (is_committed_or_pinned(catalog, attempt->last))
        return SF_OK;
    sf_status status = remove_listed(catalog, attempt->last);
    /* A mirror that lacks a member deletes nothing, and can save all the same. */
    if (status == SF_IO)
        sf_warn("what was written of step %" PRId64 " stays in %s for now: %s", attempt->last.step,
                catalog->volume->location, sf_error_message());
    return status == SF_IO ? SF_OK : status;
}

sf_status sf_attempt_start(struct sf_attempt *attempt, struct sf_id id)
{
    if (attempt->unfinished && attempt->rank == 0)
        SF_TRY(clear_unfinished(attempt));
    attempt->unfinished = true;
    attempt->in_doubt = false;
    attempt->last = id;
    return SF_OK;
}

/* A purge by age that took the marker would let the loss of the rest pass for a new run. */
static void renew_marker(const struct sf_catalog *catalog)
{
    int64_t time_ms;
    for (size_t i = 0; i < catalog->entry_count; i++) {
        const struct sf_entry *entry = &catalog->entries[i];
        if (entry->name.kind == SF_KIND_COMMITTED &&
            sf_volume_stamp(catalog->volume, sf_name_format(&entry->name).text, true, &time_ms) ==
                SF_OK)
            break;
    }
}

sf_status sf_mark_committed(struct sf_catalog *catalog, uint32_t attempt)
{
    if (catalog->marked_committed) {
        renew_marker(catalog);
        return SF_OK;
    }
    struct sf_name_text name = sf_name_of(SF_KIND_COMMITTED, (struct sf_id){.attempt = attempt});
    sf_status status = sf_record_write(catalog->volume, name.text, NULL, 0);
    catalog->marked_committed = status == SF_OK || status == SF_EXISTS;
    return catalog->marked_committed ? SF_OK : status;
}

void sf_attempt_describe(const struct sf_attempt *attempt, struct sf_commit *commit,
                         struct sf_name_text *origin)
{
    *origin = sf_name_of(SF_KIND_COMMIT, attempt->origin.id);
    commit->run = attempt->run;
    commit->time_ms = sf_wall_time_ms();
    commit->began_ms = attempt->origin.began_ms;
    commit->has_policy = commit->heeds_tag_records = true;
    commit->keep = attempt->keep;
    commit->keep_every = attempt->keep_every;
    commit->resumed_from = attempt->origin.resumed ? origin->text : NULL;
    commit->gaps = attempt->origin.gaps;
    commit->gap_count = attempt->origin.gap_count;
}

sf_status sf_manifest_write(struct sf_volume *volume, const struct sf_manifest *manifest,
                            struct sf_id id, uint32_t rank, struct sf_receipt *receipt)
{
    struct sf_name name = {.kind = SF_KIND_MANIFEST, .rank = rank, .id = id};
    struct sf_encoder out = {0};
    sf_status status = sf_manifest_encode(manifest, &out);
    if (status == SF_OK) {
        receipt->manifest = sf_digest_of(out.data, out.size);
        receipt->stored_bytes += sf_record_stored_bytes(out.size);
        receipt->tensor_count = manifest->tensor_count;
        receipt->segment_count = sf_manifest_data_segments(manifest);
        for (size_t i = 0; i < receipt->segment_count; i++)
            receipt->segments[i] = manifest->segments[i];
        status = sf_record_write(volume, sf_name_format(&name).text, out.data, out.size);
    }
    free(out.data);
    return status;
}

void sf_commit_one_part(struct sf_commit *commit, uint32_t rank, struct sf_receipt *receipt,
                        struct sf_manifest_link *link)
{
    *link = (struct sf_manifest_link){{.kind = SF_KIND_MANIFEST, .rank = rank, .id = commit->id},
                                      receipt->manifest};
    commit->manifests = link;
    commit->manifest_count = 1;
    commit->segments = receipt->segments;
    commit->segment_count = receipt->segment_count;
    commit->bases = &receipt->base;
    commit->base_count = receipt->base.attempt > 0;
    sf_receipt_count(receipt, commit);
    commit->diverged = *receipt->text ? receipt->text : NULL;
}

/* Between two requests, a server may have come back on another drive. */
static sf_status check_whole(struct sf_attempt *attempt, const struct sf_commit *commit,
                             bool written)
{
    SF_TRY(sf_attempt_check_standing(attempt));
    for (size_t i = !written; i < sf_commit_file_count(commit); i++) {
        struct sf_name name = sf_commit_file(commit, i);
        if (!sf_catalog_has(&attempt->catalog, &name, true))
            return sf_fail(SF_LOST, "a file of it is gone already. Check the drive, and what else "
                                    "uses the location");
    }
    return SF_OK;
}

/*
 * A prune removes commits, lists again, and only then removes data. A job commits, and then looks
 * for its bases. So at least one of them sees what the other did.
 */
static sf_status check_bases(const struct sf_attempt *attempt, const struct sf_commit *commit)
{
    for (size_t i = 0; i < commit->base_count; i++)
        if (!sf_catalog_has(&attempt->catalog,
                            &(struct sf_name){.kind = SF_KIND_COMMIT, .id = commit->bases[i]},
                            true))
            return sf_fail(SF_LOST,
                           "step %" PRId64 ", whose unchanged data it shares, was removed just "
                           "then. Save again",
                           commit->bases[i].step);
    return SF_OK;
}

sf_status sf_attempt_seal(struct sf_attempt *attempt, const struct sf_commit *commit)
{
    struct sf_volume *volume = attempt->catalog.volume;
    /* Checking before the commit as well nearly always spares readers a stale job's commit. */
    sf_status status = spot_check(attempt, commit, false);
    bool lists = status == SF_PENDING;
    SF_TRY(lists ? check_whole(attempt, commit, false) : status);
    SF_TRY(lists ? check_bases(attempt, commit) : SF_OK);
    /* The commit goes last: a reader that finds it may assume that all it names is durable. */
    SF_TRY(sf_commit_write(volume, commit));
    status = lists ? SF_PENDING : spot_check(attempt, commit, true);
    lists = status == SF_PENDING;
    SF_TRY(lists ? check_whole(attempt, commit, true) : status);
    SF_TRY(lists ? SF_OK : sf_catalog_append(&attempt->catalog, commit->id));
    attempt->unlisted = !lists;
    attempt->unfinished = false;
    attempt->in_doubt = lists && check_bases(attempt, commit) != SF_OK;
    if (attempt->in_doubt)
        return SF_LOST;
    attempt->confirmed = commit->id;
    if (sf_mark_committed(&attempt->catalog, commit->id.attempt) != SF_OK)
        sf_warn("step %" PRId64 " of %s is durable, but %s", commit->id.step, volume->location,
                sf_error_message());
    return SF_OK;
}

sf_status sf_attempt_commit(struct sf_attempt *attempt, const struct sf_manifest *manifest,
                            struct sf_commit commit, struct sf_receipt *receipt)
{
    struct sf_name_text origin;
    struct sf_manifest_link link;
    SF_TRY(sf_manifest_write(attempt->catalog.volume, manifest, commit.id, 0, receipt));
    sf_attempt_describe(attempt, &commit, &origin);
    sf_commit_one_part(&commit, 0, receipt, &link);
    return sf_attempt_seal(attempt, &commit);
}

sf_status sf_attempt_discard(struct sf_attempt *attempt, struct sf_id id)
{
    struct sf_volume *volume = attempt->catalog.volume;
    sf_status standing = check_not_superseded(attempt, id.attempt);
    struct sf_error superseded = {0};
    sf_error_keep(&superseded, standing == SF_SUPERSEDED ? standing : SF_OK);
    /* A later job may have resumed from this very commit, or a prune have left it alone. */
    struct sf_name commit = {.kind = SF_KIND_COMMIT, .id = id};
    if (attempt->rank > 0 || attempt->in_doubt ||
        (standing == SF_SUPERSEDED && sf_catalog_has(&attempt->catalog, &commit, true)))
        return sf_error_raise(&superseded);

    sf_status status = volume->ops->remove(volume, sf_name_format(&commit).text, true);
    /* Someone may have tagged a commit that was there, so this looks again, as a prune does. */
    if (status == SF_OK && is_committed_or_pinned(&attempt->catalog, id) &&
        (status = sf_catalog_refresh(&attempt->catalog)) == SF_OK &&
        is_committed_or_pinned(&attempt->catalog, id))
        return sf_error_raise(&superseded);
    for (enum sf_kind kind = SF_KIND_MANIFEST; kind <= SF_KIND_DATA && status == SF_OK; kind++)
        status = volume->ops->remove(volume, sf_name_of(kind, id).text, true);
    if (status == SF_OK && standing == SF_OK)
        status = remove_listed(&attempt->catalog, id);
    if (status != SF_OK)
        sf_warn("what was written of step %" PRId64 " stays in %s for now: %s", id.step,
                volume->location, sf_error_message());
    return sf_error_raise(&superseded);
}

void sf_attempt_free(struct sf_attempt *attempt)
{
    sf_catalog_free(&attempt->catalog);
    sf_origin_set(&attempt->origin, NULL);
}
