/* Creates a snapshot's segments, checks the older ones that it reuses, and fills its manifest. */
#include "save/placement.h"

#include "base/log.h"
#include "base/system.h"
#include "store/pruning.h"
#include "volume/audit.h"

#define DAY_MS 86400000

sf_status sf_placement_open(struct sf_placement *self)
{
    const struct sf_manifest *planned = &self->request->snapshot.plan->manifest;
    self->ancestor = (struct sf_ancestor){.id = self->request->id, .verified_at = sf_now_seconds()};
    self->manifest = *planned;
    self->manifest.values = self->request->values;
    self->manifest.segment_count = 0;
    self->manifest.segments =
        sf_allocate(SF_MAX_RANK_SEGMENTS + planned->segment_count, sizeof *planned->segments);
    SF_TRY(sf_manifest_allocate_chunks(&self->manifest));
    return self->manifest.segments ? SF_OK : sf_fail_memory();
}

void sf_placement_close(struct sf_placement *self)
{
    free(self->manifest.segments);
    free(self->manifest.chunks);
    free(self->manifest.chunk_segments);
}

static struct sf_name own_segment(const struct sf_placement *self, uint32_t part)
{
    struct sf_name name = self->request->snapshot.plan->manifest.segments[0];
    name.id = self->request->id;
    name.part = part;
    return name;
}

sf_status sf_placement_create(struct sf_placement *self, uint32_t part, uint64_t size,
                              struct sf_segment **segment)
{
    struct sf_volume *volume = self->volume;
    struct sf_name name = own_segment(self, part);
    sf_status status = volume->ops->create(volume, sf_name_format(&name).text, size, segment);
    if (status != SF_NO_SPACE || !self->attempt)
        return status;
    /* Under the default retention, another rank may have just removed the older snapshots. */
    bool may_fit = sf_prune_for_space(self->attempt) || self->attempt->keep == SF_AUTO;
    return may_fit ? volume->ops->create(volume, sf_name_format(&name).text, size, segment)
                   : status;
}

bool sf_wants_settled_part(const struct sf_snapshot *snapshot)
{
    const struct sf_plan *plan = snapshot->plan;
    uint64_t bytes = 0;
    for (size_t i = 0; i < plan->manifest.chunk_count; i++)
        if (snapshot->chunks[i].settled && !snapshot->chunks[i].candidate)
            bytes += plan->manifest.chunks[i].stored_bytes;
    return bytes >= SF_CHUNK_BYTES && bytes > plan->own_bytes / SF_WORTH_REUSING;
}

static const struct sf_known_chunk *known_chunk_of(const struct sf_placement *self, size_t chunk)
{
    return &self->history->known_chunks[self->request->reuse.known_chunks[chunk]];
}

/*
 * Adds up the bytes that the snapshot reuses from each of an ancestor's segments. Returns false if
 * the ancestor lacks an unchanged chunk.
 */
static bool count_reused(const struct sf_placement *self, enum sf_age age, uint64_t *bytes)
{
    for (size_t i = 0; i < self->manifest.chunk_count; i++) {
        if (!self->request->snapshot.chunks[i].unchanged)
            continue;
        const struct sf_known_chunk *known = known_chunk_of(self, i);
        if (known->segments[age] == SF_NO_SEGMENT)
            return false;
        bytes[known->segments[age]] += known->chunks[age].stored_bytes;
    }
    return true;
}

static sf_status check_index(struct sf_volume *volume, const struct sf_name *name, uint64_t size)
{
    struct sf_segment *segment;
    struct sf_index index = {0};
    SF_TRY(volume->ops->open(volume, sf_name_format(name).text, &segment));
    sf_status status = segment->size == size
                           ? sf_index_read(segment, &index)
                           : sf_fail(SF_DAMAGED, "%s has the wrong length", segment->name);
    free(index.chunks);
    sf_segment_close(segment);
    return status;
}

/*
 * Scratch file systems purge files by age, so reused data must look as new as its latest snapshot.
 * Returns false if the file is old and cannot be renewed, as when it is another user's.
 */
static bool renew(struct sf_volume *volume, const struct sf_name *name)
{
    int64_t time_ms;
    struct sf_name_text text = sf_name_format(name);
    return sf_volume_stamp(volume, text.text, true, &time_ms) == SF_OK ||
           sf_volume_stamp(volume, text.text, false, &time_ms) != SF_OK ||
           time_ms > sf_wall_time_ms() - DAY_MS;
}

/* A mirror is always audited, since it may have lost a copy of the segment. */
static sf_status check_segment(struct sf_volume *volume, const struct sf_ancestor *ancestor,
                               size_t number, bool read_back)
{
    const struct sf_name *name = &ancestor->segments[number];
    SF_TRY(check_index(volume, name, ancestor->segment_bytes[number]));
    return read_back || volume->redundant
               ? sf_ensure_copies(volume, sf_name_format(name).text, !read_back)
               : SF_OK;
}

/* Only an ancestor's commit keeps its data from being pruned. */
static sf_status check_commit(struct sf_volume *volume, const struct sf_ancestor *ancestor)
{
    return sf_volume_look_for(volume, sf_name_of(SF_KIND_COMMIT, ancestor->id).text);
}

/* Zeroes `reused` if the segment is not to be relied on. It fails only if the store is away. */
static sf_status verify_segment(const struct sf_placement *self, const struct sf_ancestor *ancestor,
                                size_t number, uint64_t *reused)
{
    if (sf_is_mostly_dead(*reused, ancestor->segment_bytes[number]) ||
        !renew(self->volume, &ancestor->segments[number])) {
        *reused = 0;
        return SF_OK;
    }
    sf_status status = check_commit(self->volume, ancestor);
    bool pruned = status == SF_NOT_FOUND;
    if (status == SF_OK)
        status =
            check_segment(self->volume, ancestor, number, self->request->reuse.needs_read_back);
    if (status == SF_OK || status == SF_UNREACHABLE)
        return status;
    if (!pruned)
        sf_warn("step %" PRId64 " of %s shares no data with step %" PRId64
                ": %s. Run `stillframe verify`",
                self->ancestor.id.step, self->volume->location, ancestor->id.step,
                sf_error_message());
    *reused = 0;
    return SF_OK;
}

sf_status sf_placement_verify_reused(struct sf_placement *self)
{
    enum sf_age age = self->request->reuse.age;
    const struct sf_ancestor *ancestor = &self->history->ancestors[age];
    uint64_t reused[SF_MAX_RANK_SEGMENTS] = {0};
    count_reused(self, age, reused);
    for (size_t i = 0; i < ancestor->segment_count; i++)
        SF_TRY(verify_segment(self, ancestor, i, &reused[i]));
    for (size_t i = 0; i < self->manifest.chunk_count; i++) {
        struct sf_chunk_state *chunk = &self->request->snapshot.chunks[i];
        chunk->unchanged = chunk->unchanged && reused[known_chunk_of(self, i)->segments[age]] > 0;
    }
    return SF_OK;
}

static sf_status check_ancestor(const struct sf_placement *self, enum sf_age age,
                                const uint64_t *reused)
{
    const struct sf_ancestor *ancestor = &self->history->ancestors[age];
    SF_TRY(check_commit(self->volume, ancestor));
    for (size_t i = 0; i < ancestor->segment_count; i++)
        if (reused[i] > 0) {
            SF_TRY(check_segment(self->volume, ancestor, i, false));
            renew(self->volume, &ancestor->segments[i]);
        }
    return SF_OK;
}

static sf_status choose_ancestor(struct sf_placement *self, enum sf_age *age, uint64_t *reused)
{
    *age = self->request->reuse.age;
    count_reused(self, *age, reused);
    if (sf_all_zero((const uint8_t *)reused, SF_MAX_RANK_SEGMENTS * sizeof *reused))
        return SF_OK;
    sf_status status = check_ancestor(self, *age, reused);
    if (status == SF_DAMAGED)
        sf_warn("step %" PRId64 " of %s is damaged: %s. Run `stillframe verify`",
                self->history->ancestors[*age].id.step, self->volume->location, sf_error_message());
    /* `stillframe prune` may have left only the newest snapshot, which has the same bytes. */
    bool gone = status == SF_NOT_FOUND || status == SF_DAMAGED;
    if (gone && *age == SF_OLDER && self->history->ancestors[SF_NEWEST].verified_at > 0) {
        *age = SF_NEWEST;
        memset(reused, 0, SF_MAX_RANK_SEGMENTS * sizeof *reused);
        if (count_reused(self, *age, reused))
            status = check_ancestor(self, *age, reused);
    }
    const struct sf_ancestor *ancestor = &self->history->ancestors[*age];
    if (status == SF_NOT_FOUND || status == SF_DAMAGED)
        return sf_fail(SF_LOST,
                       "step %" PRId64 ", whose unchanged data it shares, is gone or damaged. "
                       "The next snapshot writes it all",
                       ancestor->id.step);
    self->base = ancestor->id;
    if (*age != self->request->reuse.age || !self->request->reuse.needs_read_back)
        self->ancestor.verified_at = ancestor->verified_at;
    return status;
}

static uint32_t add_segment(struct sf_placement *self, struct sf_name name, uint64_t bytes)
{
    struct sf_ancestor *ancestor = &self->ancestor;
    ancestor->segments[ancestor->segment_count] = name;
    ancestor->segment_bytes[ancestor->segment_count++] = bytes;
    self->written_bytes += sf_id_order(name.id, ancestor->id) == 0 ? bytes : 0;
    self->manifest.segments[self->manifest.segment_count] = name;
    return (uint32_t)self->manifest.segment_count++;
}

static void add_peers(struct sf_placement *self)
{
    const struct sf_manifest *planned = &self->request->snapshot.plan->manifest;
    for (size_t i = 1; i < planned->segment_count; i++) {
        struct sf_name *name = &self->manifest.segments[self->manifest.segment_count++];
        *name = planned->segments[i];
        name->id = self->request->id;
    }
}

sf_status sf_placement_seal_as_planned(struct sf_placement *self, struct sf_segment *segment)
{
    const struct sf_snapshot *snapshot = &self->request->snapshot;
    struct sf_manifest *manifest = &self->manifest;
    struct sf_index index = {.chunks = sf_allocate(manifest->chunk_count, sizeof *index.chunks),
                             .data_bytes = snapshot->plan->data_bytes};
    SF_CHECK_MEMORY(index.chunks);
    add_segment(self, own_segment(self, 0), sf_plan_segment_bytes(snapshot->plan));
    add_peers(self);
    for (size_t i = 0; i < manifest->chunk_count; i++) {
        manifest->chunks[i] = sf_planned_chunk(snapshot, i);
        manifest->chunk_segments[i] = snapshot->plan->manifest.chunk_segments[i];
        if (manifest->chunk_segments[i] == 0)
            index.chunks[index.count++] = manifest->chunks[i];
    }
    sf_status status = sf_index_seal(segment, &index);
    free(index.chunks);
    return status;
}

sf_status sf_placement_finish(struct sf_placement *self)
{
    const struct sf_manifest *planned = &self->request->snapshot.plan->manifest;
    struct sf_manifest *manifest = &self->manifest;
    uint64_t reused[SF_MAX_RANK_SEGMENTS] = {0};
    uint32_t of_part[SF_PARTS] = {0}, of_older[SF_MAX_RANK_SEGMENTS] = {0};
    enum sf_age age;
    SF_TRY(choose_ancestor(self, &age, reused));
    const struct sf_ancestor *ancestor = &self->history->ancestors[age];
    size_t count = 0;
    for (size_t i = 0; i < ancestor->segment_count; i++)
        count += reused[i] > 0;
    if (count > SF_MAX_REUSED_SEGMENTS)
        return sf_fail(SF_LOST, "the snapshots whose data it shares were just removed. Save again");

    for (enum sf_part_kind part = 0; part < SF_PARTS; part++)
        if (self->part_bytes[part] > 0)
            of_part[part] = add_segment(self, own_segment(self, part + 1), self->part_bytes[part]);
    for (size_t i = 0; i < ancestor->segment_count; i++)
        if (reused[i] > 0)
            of_older[i] = add_segment(self, ancestor->segments[i], ancestor->segment_bytes[i]);
    uint32_t before_peers = (uint32_t)manifest->segment_count - 1;
    add_peers(self);

    for (size_t i = 0; i < manifest->chunk_count; i++) {
        if (planned->chunk_segments[i] != 0) {
            manifest->chunks[i] = sf_planned_chunk(&self->request->snapshot, i);
            manifest->chunk_segments[i] = before_peers + planned->chunk_segments[i];
        } else if (self->request->snapshot.chunks[i].unchanged) {
            manifest->chunks[i] = known_chunk_of(self, i)->chunks[age];
            manifest->chunk_segments[i] = of_older[known_chunk_of(self, i)->segments[age]];
        } else {
            manifest->chunk_segments[i] = of_part[manifest->chunk_segments[i]];
        }
    }
    return SF_OK;
}
