/* Plans what a snapshot may reuse, and records what it did store. */
#include "save/incremental/chunk_history.h"

#include "base/system.h"

/*
 * Reused data is read back this often, or a damaged chunk would stay in every second snapshot for
 * as long as the job runs.
 */
#define TRUST_SECONDS 3600.0
#define METERED_TRUST_SECONDS 86400.0

void sf_history_free(struct sf_chunk_history *history)
{
    free(history->keys.all);
    free(history->known_chunks);
    memset(history, 0, sizeof *history);
}

uint64_t sf_tag_digest(const char *tag)
{
    return tag ? sf_digest_of(tag, strlen(tag)).low | 1 : 0;
}

/* ---- Before a snapshot ---- */

/* Whether retention will keep one of the two newest snapshots once the next is committed. */
static bool outlasts(const struct sf_ancestor *ancestor, const struct sf_reuse_terms *terms)
{
    if (terms->keep == 0 || (ancestor->tag && ancestor->tag != terms->tag))
        return true;
    return ancestor->id.step != terms->step &&
           (terms->keep > 1 ||
            (terms->keep_every > 0 && (uint64_t)ancestor->id.step % terms->keep_every == 0));
}

static bool starts_afresh(const struct sf_chunk_history *history, const struct sf_reuse_plan *reuse)
{
    return reuse->drops_older && history->ancestors[SF_OLDER].id.attempt > 0 &&
           history->has_earlier;
}

static bool may_reuse(const struct sf_chunk_history *history, const struct sf_known_chunk *known,
                      enum sf_age age)
{
    const uint8_t *segments = known->segments;
    if (segments[SF_NEWEST] == SF_NO_SEGMENT || segments[SF_OLDER] == SF_NO_SEGMENT)
        return segments[age] != SF_NO_SEGMENT;
    return sf_name_order(&history->ancestors[SF_NEWEST].segments[segments[SF_NEWEST]],
                         &history->ancestors[SF_OLDER].segments[segments[SF_OLDER]]) != 0;
}

/* Zeroes the live bytes of the segments that are to be rewritten. */
static void choose_segments(const struct sf_ancestor *ancestor, uint64_t *live, size_t most)
{
    size_t count = 0;
    for (size_t i = 0; i < ancestor->segment_count; i++) {
        if (sf_is_mostly_dead(live[i], ancestor->segment_bytes[i]))
            live[i] = 0;
        count += live[i] > 0;
    }
    for (; count > most; count--) {
        size_t least = 0;
        for (size_t i = 0; i < ancestor->segment_count; i++)
            if (live[least] == 0 || (live[i] > 0 && live[i] < live[least]))
                least = i;
        live[least] = 0;
    }
}

static void mark_candidates(const struct sf_chunk_history *history, struct sf_snapshot *snapshot,
                            const struct sf_reuse_plan *reuse, bool same_step, size_t most_segments)
{
    const struct sf_plan *plan = snapshot->plan;
    uint64_t live[SF_MAX_RANK_SEGMENTS] = {0};
    for (size_t i = 0; i < plan->manifest.chunk_count; i++) {
        if (reuse->known_chunks[i] == SF_NO_PARTNER || plan->manifest.chunk_segments[i] != 0)
            continue;
        const struct sf_known_chunk *known = &history->known_chunks[reuse->known_chunks[i]];
        struct sf_chunk_state *chunk = &snapshot->chunks[i];
        chunk->settled = known->settled;
        chunk->candidate_digest = known->chunks[SF_NEWEST].digest;
        chunk->candidate = (known->settled || same_step) && may_reuse(history, known, reuse->age);
        if (chunk->candidate)
            live[known->segments[reuse->age]] += known->chunks[reuse->age].stored_bytes;
    }
    choose_segments(&history->ancestors[reuse->age], live, most_segments);
    for (size_t i = 0; i < plan->manifest.chunk_count; i++) {
        struct sf_chunk_state *chunk = &snapshot->chunks[i];
        chunk->candidate =
            chunk->candidate &&
            live[history->known_chunks[reuse->known_chunks[i]].segments[reuse->age]] > 0;
        snapshot->candidate_count += chunk->candidate;
    }
}

sf_status sf_history_plan_reuse(const struct sf_chunk_history *history,
                                struct sf_snapshot *snapshot, const struct sf_reuse_terms *terms,
                                struct sf_reuse_plan *reuse)
{
    bool same_step = terms->step == history->ancestors[SF_NEWEST].id.step;
    bool replaces = !outlasts(&history->ancestors[SF_NEWEST], terms);
    enum sf_age age = replaces ? SF_NEWEST : SF_OLDER;
    double verified_at = history->ancestors[age].verified_at;
    const struct sf_ancestor *older = &history->ancestors[SF_OLDER];
    bool older_stays = older->id.attempt > 0 && outlasts(older, terms);
    *reuse = (struct sf_reuse_plan){
        .age = age,
        .drops_older = replaces && !older_stays,
        .leaves_earlier = !replaces && older_stays,
        .needs_read_back =
            verified_at == 0 || sf_now_seconds() - verified_at >
                                    (terms->metered ? METERED_TRUST_SECONDS : TRUST_SECONDS)};
    /* The GPU idles during this call, so a run in which every chunk changes skips the pairing. */
    if (!history->known_chunks || !(history->any_to_reuse || (same_step && replaces)))
        return SF_OK;
    struct sf_buffer_keys keys;
    sf_status status = sf_buffer_keys_of(&snapshot->plan->manifest, &keys);
    if (status == SF_OK)
        status = sf_pair_chunks(&keys, &history->keys, &reuse->known_chunks);
    free(keys.all);
    SF_TRY(status);
    mark_candidates(history, snapshot, reuse, same_step && replaces,
                    starts_afresh(history, reuse) ? 0 : terms->most_segments);
    return SF_OK;
}

/* ---- After it ---- */

static uint8_t number_in(const struct sf_ancestor *ancestor, const struct sf_name *name)
{
    for (size_t i = 0; i < ancestor->segment_count; i++)
        if (sf_name_order(&ancestor->segments[i], name) == 0)
            return (uint8_t)i;
    return SF_NO_SEGMENT;
}

/*
 * `earlier` is the same chunk in the history, or NULL. `kept` is the ancestor that stays, or
 * SF_AGES for none.
 */
static struct sf_known_chunk next_known_chunk(const struct sf_chunk *chunk, uint8_t segment,
                                              const struct sf_known_chunk *earlier,
                                              enum sf_age kept)
{
    struct sf_known_chunk known = {.chunks = {*chunk}, .segments = {segment, SF_NO_SEGMENT}};
    known.settled = earlier && sf_digest_equal(earlier->chunks[SF_NEWEST].digest, chunk->digest);
    if (known.settled && kept < SF_AGES) {
        known.chunks[SF_OLDER] = earlier->chunks[kept];
        known.segments[SF_OLDER] = earlier->segments[kept];
    }
    return known;
}

static enum sf_cause cause_of(const struct sf_chunk_history *next,
                              const struct sf_known_chunk *known,
                              const struct sf_known_chunk *earlier, enum sf_age age)
{
    const struct sf_ancestor *newest = &next->ancestors[SF_NEWEST];
    if (sf_id_order(newest->segments[known->segments[SF_NEWEST]].id, newest->id) != 0)
        return SF_UNCHANGED;
    return !known->settled                                                ? SF_CHANGED
           : !earlier->settled || earlier->segments[age] == SF_NO_SEGMENT ? SF_SECOND_COPY
                                                                          : SF_REWRITTEN;
}

static void fill_known_chunks(const struct sf_chunk_history *history,
                              const struct sf_manifest *manifest, const uint32_t *partners,
                              const struct sf_reuse_plan *reuse, struct sf_chunk_history *next,
                              uint64_t *bytes_by_cause)
{
    enum sf_age age = reuse->age;
    enum sf_age kept = age == SF_OLDER ? SF_NEWEST : reuse->drops_older ? SF_AGES : SF_OLDER;
    bool same_step = next->ancestors[SF_NEWEST].id.step == history->ancestors[SF_NEWEST].id.step;
    uint64_t settled_bytes = 0, all_bytes = 0;
    size_t number = 0;
    if (kept < SF_AGES)
        next->ancestors[SF_OLDER] = history->ancestors[kept];
    for (size_t i = 0; i < manifest->buffer_count; i++) {
        for (uint64_t at = 0; at < manifest->buffer_bytes[i]; at += SF_CHUNK_BYTES, number++) {
            const struct sf_known_chunk *earlier =
                partners[number] == SF_NO_PARTNER ? NULL : &history->known_chunks[partners[number]];
            uint8_t segment = number_in(&next->ancestors[SF_NEWEST],
                                        &manifest->segments[manifest->chunk_segments[number]]);
            struct sf_known_chunk *known = &next->known_chunks[number];
            *known = next_known_chunk(&manifest->chunks[number], segment, earlier, kept);
            if (segment == SF_NO_SEGMENT)
                continue;
            uint64_t size = sf_min(SF_CHUNK_BYTES, manifest->buffer_bytes[i] - at);
            enum sf_cause cause = cause_of(next, known, earlier, age);
            bool for_safety = cause == SF_REWRITTEN && starts_afresh(history, reuse);
            bytes_by_cause[for_safety ? SF_SECOND_COPY : cause] += size;
            /* Saving one step twice says nothing about whether the chunk has stopped changing. */
            if (same_step && age == SF_NEWEST && known->settled)
                known->settled = earlier->settled;
            settled_bytes += known->settled ? size : 0;
            all_bytes += size;
        }
    }
    next->has_earlier = history->has_earlier || reuse->leaves_earlier;
    next->any_to_reuse = settled_bytes > all_bytes / SF_WORTH_REUSING;
}

sf_status sf_history_advance(const struct sf_chunk_history *history,
                             const struct sf_manifest *manifest, const struct sf_reuse_plan *reuse,
                             struct sf_chunk_history *next, uint64_t *bytes_by_cause)
{
    uint32_t *partners;
    SF_TRY(sf_buffer_keys_of(manifest, &next->keys));
    SF_CHECK_MEMORY(next->known_chunks =
                        sf_allocate(manifest->chunk_count, sizeof *next->known_chunks));
    SF_TRY(sf_pair_chunks(&next->keys, &history->keys, &partners));
    fill_known_chunks(history, manifest, partners, reuse, next, bytes_by_cause);
    free(partners);
    return SF_OK;
}
