#include "save/incremental/chunk_history.h"

#include "base/system.h"

#include <string.h>

/* Or a chunk that rotted would stay in every second snapshot for as long as the job runs. */
#define TRUST_SECONDS 3600.0

void sf_heritage_free(struct sf_heritage *heritage)
{
    free(heritage->keys.all);
    free(heritage->heirlooms);
    memset(heritage, 0, sizeof *heritage);
}

uint64_t sf_tag_digest(const char *tag)
{
    return tag ? sf_digest_of(tag, strlen(tag)).low | 1 : 0;
}

/* ---- Before a snapshot ---- */

/* As retention will see it, for one of the two newest. */
static bool outlasts(const struct sf_ancestor *ancestor, const struct sf_terms *terms)
{
    if (terms->keep == 0 || (ancestor->tag && ancestor->tag != terms->tag))
        return true;
    return ancestor->id.step != terms->step &&
           (terms->keep > 1 ||
            (terms->keep_every > 0 && (uint64_t)ancestor->id.step % terms->keep_every == 0));
}

static bool starts_afresh(const struct sf_heritage *heritage, const struct sf_claim *claim)
{
    return claim->drops_older && heritage->ancestors[SF_OLDER].id.attempt > 0 &&
           heritage->has_elders;
}

static bool may_share(const struct sf_heritage *heritage, const struct sf_heirloom *heirloom,
                      enum sf_age age)
{
    const uint8_t *segments = heirloom->segments;
    if (segments[SF_NEWEST] == SF_NO_SEGMENT || segments[SF_OLDER] == SF_NO_SEGMENT)
        return segments[age] != SF_NO_SEGMENT;
    return sf_name_order(&heritage->ancestors[SF_NEWEST].segments[segments[SF_NEWEST]],
                         &heritage->ancestors[SF_OLDER].segments[segments[SF_OLDER]]) != 0;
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

static void mark_sources(const struct sf_heritage *heritage, struct sf_plan *plan,
                         const struct sf_claim *claim, bool same_step, size_t most_segments)
{
    uint64_t live[SF_MAX_RANK_SEGMENTS] = {0};
    for (size_t i = 0; i < plan->manifest.chunk_count; i++) {
        if (claim->heirlooms[i] == SF_NO_PARTNER || plan->manifest.chunk_segments[i] != 0)
            continue;
        const struct sf_heirloom *heirloom = &heritage->heirlooms[claim->heirlooms[i]];
        struct sf_source *source = &plan->sources[i];
        source->settled = heirloom->settled;
        source->offered_digest = heirloom->chunks[SF_NEWEST].digest;
        source->offered =
            (heirloom->settled || same_step) && may_share(heritage, heirloom, claim->age);
        if (source->offered)
            live[heirloom->segments[claim->age]] += heirloom->chunks[claim->age].stored_bytes;
    }
    choose_segments(&heritage->ancestors[claim->age], live, most_segments);
    for (size_t i = 0; i < plan->manifest.chunk_count; i++) {
        struct sf_source *source = &plan->sources[i];
        source->offered = source->offered &&
                          live[heritage->heirlooms[claim->heirlooms[i]].segments[claim->age]] > 0;
        plan->offered_count += source->offered;
    }
}

sf_status sf_heritage_offer(const struct sf_heritage *heritage, struct sf_plan *plan,
                            const struct sf_terms *terms, struct sf_claim *claim)
{
    bool same_step = terms->step == heritage->ancestors[SF_NEWEST].id.step;
    bool replaces = !outlasts(&heritage->ancestors[SF_NEWEST], terms);
    enum sf_age age = replaces ? SF_NEWEST : SF_OLDER;
    double proven_at = heritage->ancestors[age].proven_at;
    const struct sf_ancestor *older = &heritage->ancestors[SF_OLDER];
    bool older_stays = older->id.attempt > 0 && outlasts(older, terms);
    *claim = (struct sf_claim){.age = age,
                               .drops_older = replaces && !older_stays,
                               .leaves_elder = !replaces && older_stays,
                               .needs_proof =
                                   proven_at == 0 || sf_now_seconds() - proven_at > TRUST_SECONDS};
    /* The GPU idles meanwhile, and in most runs all that matters changes at every step. */
    if (!heritage->heirlooms || !(heritage->any_to_share || (same_step && replaces)))
        return SF_OK;
    struct sf_buffer_keys keys;
    sf_status status = sf_buffer_keys_of(&plan->manifest, &keys);
    if (status == SF_OK)
        status = sf_pair_chunks(&keys, &heritage->keys, &claim->heirlooms);
    free(keys.all);
    SF_TRY(status);
    mark_sources(heritage, plan, claim, same_step && replaces,
                 starts_afresh(heritage, claim) ? 0 : terms->most_segments);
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

/* `earlier` is the newest snapshot's chunk at that place, or NULL. `kept` may be SF_AGES: none. */
static struct sf_heirloom pass_down(const struct sf_chunk *chunk, uint8_t segment,
                                    const struct sf_heirloom *earlier, enum sf_age kept)
{
    struct sf_heirloom heirloom = {.chunks = {*chunk}, .segments = {segment, SF_NO_SEGMENT}};
    heirloom.settled = earlier && sf_digest_equal(earlier->chunks[SF_NEWEST].digest, chunk->digest);
    if (heirloom.settled && kept < SF_AGES) {
        heirloom.chunks[SF_OLDER] = earlier->chunks[kept];
        heirloom.segments[SF_OLDER] = earlier->segments[kept];
    }
    return heirloom;
}

static enum sf_cause cause_of(const struct sf_heritage *next, const struct sf_heirloom *heirloom,
                              const struct sf_heirloom *earlier, enum sf_age age)
{
    const struct sf_ancestor *newest = &next->ancestors[SF_NEWEST];
    if (sf_id_order(newest->segments[heirloom->segments[SF_NEWEST]].id, newest->id) != 0)
        return SF_UNCHANGED;
    return !heirloom->settled                                             ? SF_CHANGED
           : !earlier->settled || earlier->segments[age] == SF_NO_SEGMENT ? SF_SECOND_COPY
                                                                          : SF_REWRITTEN;
}

static void fill_heirlooms(const struct sf_heritage *heritage, const struct sf_manifest *manifest,
                           const uint32_t *partners, const struct sf_claim *claim,
                           struct sf_heritage *next, uint64_t *bytes_by_cause)
{
    enum sf_age age = claim->age;
    enum sf_age kept = age == SF_OLDER ? SF_NEWEST : claim->drops_older ? SF_AGES : SF_OLDER;
    bool same_step = next->ancestors[SF_NEWEST].id.step == heritage->ancestors[SF_NEWEST].id.step;
    uint64_t settled_bytes = 0, all_bytes = 0;
    size_t number = 0;
    if (kept < SF_AGES)
        next->ancestors[SF_OLDER] = heritage->ancestors[kept];
    for (size_t i = 0; i < manifest->buffer_count; i++) {
        for (uint64_t at = 0; at < manifest->buffer_bytes[i]; at += SF_CHUNK_BYTES, number++) {
            const struct sf_heirloom *earlier =
                partners[number] == SF_NO_PARTNER ? NULL : &heritage->heirlooms[partners[number]];
            uint8_t segment = number_in(&next->ancestors[SF_NEWEST],
                                        &manifest->segments[manifest->chunk_segments[number]]);
            struct sf_heirloom *heirloom = &next->heirlooms[number];
            *heirloom = pass_down(&manifest->chunks[number], segment, earlier, kept);
            if (segment == SF_NO_SEGMENT)
                continue;
            uint64_t size = sf_min(SF_CHUNK_BYTES, manifest->buffer_bytes[i] - at);
            enum sf_cause cause = cause_of(next, heirloom, earlier, age);
            bool for_safety = cause == SF_REWRITTEN && starts_afresh(heritage, claim);
            bytes_by_cause[for_safety ? SF_SECOND_COPY : cause] += size;
            /* That a step is like itself says nothing of the next. */
            if (same_step && age == SF_NEWEST && heirloom->settled)
                heirloom->settled = earlier->settled;
            settled_bytes += heirloom->settled ? size : 0;
            all_bytes += size;
        }
    }
    next->has_elders = heritage->has_elders || claim->leaves_elder;
    next->any_to_share = settled_bytes > all_bytes / SF_WORTH_SHARING;
}

sf_status sf_heritage_after(const struct sf_heritage *heritage, const struct sf_manifest *manifest,
                            const struct sf_claim *claim, struct sf_heritage *next,
                            uint64_t *bytes_by_cause)
{
    uint32_t *partners;
    SF_TRY(sf_buffer_keys_of(manifest, &next->keys));
    if (!(next->heirlooms = sf_allocate(manifest->chunk_count, sizeof *next->heirlooms)))
        return sf_fail_memory();
    SF_TRY(sf_pair_chunks(&next->keys, &heritage->keys, &partners));
    fill_heirlooms(heritage, manifest, partners, claim, next, bytes_by_cause);
    free(partners);
    return SF_OK;
}
