/* Rank 0 gathers the receipts and commits, and the other ranks wait for its verdict. */
#include "store/group_commit.h"

#include "base/log.h"
#include "base/system.h"

#define PAUSE_SECONDS_PER_RANK 0.001
#define LAST_WAIT_SECONDS 5.0
enum { RANKS_SHOWN = 16, RECEIPTS_AT_ONCE = 1024, GUESSES_AT_ONCE = 256 };

/* Each rank looks less often as more of them do the same. */
static double usual_pause_seconds(const struct sf_group_commit *group)
{
    return sf_earlier(2, (group->ranks - 1) * PAUSE_SECONDS_PER_RANK);
}

/* Looks less often as the wait grows. */
static void pause_after(const struct sf_group_commit *group, double waited, double usual_seconds)
{
    double seconds = usual_seconds + sf_earlier(0.05, waited / 20);
    sf_sleep(sf_volume_pause_seconds(group->attempt->catalog.volume, seconds, waited));
}

static bool has_given_up(const struct sf_group_commit *group, double since)
{
    double given_up_at = group->given_up_at;
    return given_up_at > 0 && sf_now_seconds() - sf_later(given_up_at, since) > LAST_WAIT_SECONDS;
}

static const char *remedy(const struct sf_group_commit *group)
{
    return group->given_up_at > 0 || group->by_supervisor ? "" : ", or raise timeout_seconds";
}

static sf_status fail_for_absent(const struct sf_group_commit *group, const bool *present,
                                 double waited)
{
    size_t count = 0;
    sf_error_set("no part came within %.0f s from rank",
                 sf_earlier(waited, group->timeout_seconds));
    for (uint32_t rank = 1; rank < group->ranks; rank++)
        if (!present[rank] && count++ < RANKS_SHOWN)
            sf_error_append("%s %" PRIu32, count > 1 ? "," : "", rank);
    if (count > RANKS_SHOWN)
        sf_error_append(" and %zu more", count - RANKS_SHOWN);
    sf_error_append(". Look at their logs%s", remedy(group));
    return SF_RANKS;
}

/* What the commit says of all the ranks. */
struct tally {
    struct sf_commit commit;
    struct sf_digest replicated;
    char diverged[2 * SF_RECEIPT_TEXT_BYTES];
    struct sf_id *bases;
    size_t base_capacity, segment_capacity;
    bool *present;
    uint32_t count;
    uint32_t turn; /* the rank that was last asked for without a listing */
};

static sf_status add_segments(struct tally *tally, const struct sf_receipt *receipt)
{
    struct sf_commit *commit = &tally->commit;
    for (size_t i = 0; i < receipt->segment_count; i++) {
        SF_TRY(sf_grow(&commit->segments, commit->segment_count, &tally->segment_capacity,
                       sizeof *commit->segments));
        commit->segments[commit->segment_count++] = receipt->segments[i];
    }
    if (receipt->base.attempt == 0)
        return SF_OK;
    SF_TRY(sf_grow(&tally->bases, commit->base_count, &tally->base_capacity, sizeof *tally->bases));
    tally->bases[commit->base_count++] = receipt->base;
    commit->bases = tally->bases;
    return SF_OK;
}

static sf_status add_receipt(struct tally *tally, uint32_t rank, const struct sf_receipt *receipt)
{
    struct sf_commit *commit = &tally->commit;
    if (receipt->status != SF_OK)
        return sf_fail(receipt->status, "on rank %" PRIu32 ", %s", rank, receipt->text);
    tally->replicated.low += receipt->replicated.low;
    tally->replicated.high += receipt->replicated.high;
    struct sf_name name = {.kind = SF_KIND_MANIFEST, .rank = rank, .id = commit->id};
    commit->manifests[rank] = (struct sf_manifest_link){name, receipt->manifest};
    SF_TRY(add_segments(tally, receipt));
    sf_receipt_count(receipt, commit);
    if (*receipt->text && !commit->diverged) {
        snprintf(tally->diverged, sizeof tally->diverged, "on rank %" PRIu32 ", %s", rank,
                 receipt->text);
        commit->diverged = tally->diverged;
    }
    tally->present[rank] = true;
    tally->count++;
    return SF_OK;
}

/* Reads those ranks' receipts together. */
static sf_status read_receipts(struct sf_volume *volume, struct tally *tally, const uint32_t *ranks,
                               size_t count)
{
    struct sf_id id = tally->commit.id;
    struct sf_lookup *lookups = sf_allocate(count, sizeof *lookups);
    SF_CHECK_MEMORY(lookups);
    for (size_t i = 0; i < count; i++)
        lookups[i] = sf_lookup_of(sf_receipt_name(id, ranks[i]));
    sf_status status = sf_volume_look_up(volume, lookups, count, true);
    for (size_t i = 0; status == SF_OK && i < count; i++) {
        struct sf_receipt receipt;
        if (lookups[i].status == SF_OK &&
            (status = sf_receipt_parse(&lookups[i], id, ranks[i], &receipt)) == SF_OK)
            status = add_receipt(tally, ranks[i], &receipt);
    }
    sf_lookups_free(lookups, count);
    return status;
}

static sf_status read_listed(const struct sf_group_commit *group, struct tally *tally)
{
    const struct sf_catalog *catalog = &group->attempt->catalog;
    for (uint32_t rank = 1; rank < group->ranks;) {
        uint32_t ranks[RECEIPTS_AT_ONCE];
        size_t count = 0;
        for (; rank < group->ranks && count < RECEIPTS_AT_ONCE; rank++) {
            struct sf_name name = sf_receipt_name(tally->commit.id, rank);
            if (!tally->present[rank] && sf_catalog_has(catalog, &name, true))
                ranks[count++] = rank;
        }
        SF_TRY(read_receipts(catalog->volume, tally, ranks, count));
    }
    return SF_OK;
}

/* Asks for the absent ones in turn, and stops once some are not there yet. */
static sf_status read_unlisted(const struct sf_group_commit *group, struct tally *tally)
{
    for (bool all_came = true; all_came && tally->count < group->ranks;) {
        uint32_t ranks[GUESSES_AT_ONCE], before = tally->count;
        size_t count = 0;
        while (count < sf_min(GUESSES_AT_ONCE, group->ranks - before)) {
            tally->turn = (tally->turn + 1) % group->ranks;
            if (!tally->present[tally->turn])
                ranks[count++] = tally->turn;
        }
        SF_TRY(read_receipts(group->attempt->catalog.volume, tally, ranks, count));
        all_came = tally->count == before + count;
    }
    return SF_OK;
}

/* The last look is a listing, so that a failure names just the ranks that are absent. */
static sf_status look(struct sf_group_commit *group, struct tally *tally, bool last)
{
    sf_status status = last ? SF_PENDING : sf_attempt_spot_check(group->attempt);
    if (status != SF_PENDING)
        return status == SF_OK ? read_unlisted(group, tally) : status;
    SF_TRY(sf_attempt_check_standing(group->attempt));
    return read_listed(group, tally);
}

/* Rank 0 is alone in looking for receipts, so it need pause no longer than a look takes. */
static sf_status gather(struct sf_group_commit *group, struct tally *tally)
{
    double since = sf_now_seconds(), look_seconds = PAUSE_SECONDS_PER_RANK;
    while (tally->count < group->ranks) {
        double waited = sf_now_seconds() - since;
        pause_after(group, waited, sf_earlier(look_seconds, usual_pause_seconds(group)));
        bool last = waited > group->timeout_seconds || has_given_up(group, since);
        double look_at = sf_now_seconds();
        SF_TRY(look(group, tally, last));
        look_seconds = sf_now_seconds() - look_at;
        if (tally->count < group->ranks && last)
            return fail_for_absent(group, tally->present, waited);
    }
    return SF_OK;
}

sf_status sf_group_commit_write(struct sf_group_commit *group, struct sf_commit commit,
                                const struct sf_receipt *own)
{
    commit.tensor_count = commit.bytes = commit.stored_bytes = commit.segment_count = 0;
    memset(commit.bytes_by_cause, 0, sizeof commit.bytes_by_cause);
    commit.diverged = NULL;
    commit.segments = NULL;
    commit.manifest_count = group->ranks;
    commit.manifests = sf_allocate(group->ranks, sizeof *commit.manifests);
    struct tally tally = {.commit = commit, .present = sf_allocate(group->ranks, sizeof(bool))};
    sf_status status =
        commit.manifests && tally.present ? add_receipt(&tally, 0, own) : sf_fail_memory();
    if (status == SF_OK)
        status = gather(group, &tally);
    if (status == SF_OK && !sf_digest_equal(tally.replicated, (struct sf_digest){0}))
        status = sf_fail(SF_MISMATCH, "tensors that were the same on several ranks now differ");
    if (status == SF_OK)
        status = sf_attempt_seal(group->attempt, &tally.commit);
    group->stored_bytes = tally.commit.stored_bytes;
    free(commit.manifests);
    free(tally.commit.segments);
    free(tally.bases);
    free(tally.present);
    return status;
}

static void owe(struct sf_group_commit *group, struct sf_id id, const struct sf_receipt *receipt)
{
    group->receipt_pending = true;
    group->pending_id = id;
    group->pending = *receipt;
}

static sf_status write_own(struct sf_group_commit *group, struct sf_id id,
                           const struct sf_receipt *receipt)
{
    sf_status status =
        sf_receipt_write(group->attempt->catalog.volume, id, group->attempt->rank, receipt);
    group->receipt_pending = false;
    if (status == SF_OK || status == SF_EXISTS)
        return SF_OK;
    owe(group, id, receipt);
    return status;
}

void sf_group_commit_retry_receipt(struct sf_group_commit *group)
{
    if (!group->receipt_pending)
        return;
    struct sf_volume *volume = group->attempt->catalog.volume;
    struct sf_name name = sf_receipt_name(group->pending_id, group->attempt->rank);
    struct sf_receipt pending = group->pending;
    if (volume->ops->answers && !volume->ops->answers(volume))
        return;
    (void)volume->ops->remove(volume, sf_name_format(&name).text, false);
    (void)write_own(group, group->pending_id, &pending);
}

static sf_status raise_receipt(const struct sf_receipt *receipt)
{
    return receipt->status == SF_OK ? SF_OK : sf_fail(receipt->status, "%s", receipt->text);
}

/* It outwaits rank 0, whose verdict can say who is missing. */
static sf_status await_verdict(struct sf_group_commit *group, struct sf_id id)
{
    double since = sf_now_seconds(), list_after = 1;
    for (;;) {
        struct sf_receipt verdict;
        sf_status status = sf_receipt_read(group->attempt->catalog.volume, id, 0, &verdict);
        if (status == SF_OK)
            group->stored_bytes = verdict.stored_bytes;
        if (status == SF_OK && verdict.status == SF_OK)
            group->attempt->confirmed = id;
        if (status != SF_NOT_FOUND)
            return status == SF_OK ? raise_receipt(&verdict) : status;
        double waited = sf_now_seconds() - since;
        if (waited > 2 * group->timeout_seconds || has_given_up(group, since))
            return sf_fail(SF_RANKS, "rank 0 did not commit it within %.0f s. Look at its log%s",
                           waited, remedy(group));
        if (waited > list_after) {
            list_after = 2 * waited;
            SF_TRY(sf_attempt_check_standing(group->attempt));
        }
        pause_after(group, waited, usual_pause_seconds(group));
    }
}

static sf_status follow(struct sf_group_commit *group, struct sf_id id,
                        const struct sf_receipt *own)
{
    struct sf_receipt outcome = *own, verdict;
    if (own->status == SF_UNREACHABLE) {
        owe(group, id, own);
        return raise_receipt(own);
    }
    sf_status status = write_own(group, id, own);
    if (own->status == SF_OK && status == SF_OK)
        return await_verdict(group, id);
    if (own->status == SF_OK)
        sf_receipt_fail(&outcome, status);
    /* Once rank 0 has given a snapshot up, it clears away what the others are still writing. */
    bool given_up =
        (outcome.status == SF_NOT_FOUND || outcome.status == SF_IO || outcome.status == SF_LOST) &&
        sf_receipt_read(group->attempt->catalog.volume, id, 0, &verdict) == SF_OK;
    return raise_receipt(given_up ? &verdict : &outcome);
}

sf_status sf_group_commit_conclude(struct sf_group_commit *group, struct sf_commit commit,
                                   const struct sf_receipt *own)
{
    if (group->attempt->rank > 0)
        return follow(group, commit.id, own);
    struct sf_receipt verdict = {0};
    sf_receipt_fail(&verdict, sf_group_commit_write(group, commit, own));
    verdict.stored_bytes = group->stored_bytes;
    if (write_own(group, commit.id, &verdict) != SF_OK && verdict.status == SF_OK)
        sf_warn("step %" PRId64 " of %s is durable, but the other ranks cannot be told yet: %s",
                commit.id.step, group->attempt->catalog.volume->location, sf_error_message());
    return raise_receipt(own->status != SF_OK ? own : &verdict);
}
