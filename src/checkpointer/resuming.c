/* The calls that restore a state, and that set the job to go on from a snapshot. */
#include "base/log.h"
#include "checkpointer/checkpointer.h"
#include "restore/match.h"
#include "restore/peer_search.h"
#include "restore/reader.h"
#include "shm/usable.h"
#include "store/tensor.h"
#include "volume/directory/misnamed.h"

/* The restore may go by this listing, so it is taken only once the slowest rank has come. */
static sf_status catch_up(struct sf_checkpointer *self)
{
    SF_TRY(sf_ranks_vote(&self->ranks, SF_RESTORING, sf_wait(self, SF_UNTIL_PRUNED, SF_FOREVER)));
    return sf_ranks_vote(&self->ranks, SF_RESTORING, sf_look_at_run(self));
}

static sf_status list_images(void *context, const struct sf_catalog *store,
                             struct sf_catalog *usable)
{
    const struct sf_checkpointer *self = context;
    return sf_list_usable(&self->shm.shm, self->shm.number, self->ranks.team.ranks, store, usable);
}

static sf_status open_reader(struct sf_checkpointer *self, const struct sf_selector *selector,
                             sf_reader **reader)
{
    struct sf_peer_volume *peers = NULL;
    sf_status status = sf_search_peers(&self->ranks, &self->shm, self->first_here, &peers);
    const struct sf_tier tiers[] = {{sf_peer_volume_list_usable, peers, .has_all_parts = true},
                                    {list_images, self, .has_all_parts = false}};
    struct sf_reader_options options = {.ranks = &self->ranks,
                                        .volume = self->volume,
                                        .listed = &self->attempt.catalog,
                                        .tiers = tiers,
                                        .tier_count = self->shm.shm.header ? SF_COUNT(tiers) : 0,
                                        .spare_limit = self->spare_limit,
                                        .allow_non_finite = self->allow_non_finite};
    if (status == SF_OK)
        status = sf_reader_open_with(self->volume->location, selector, options, reader);
    sf_volume_close((struct sf_volume *)peers);
    return status;
}

/* With fresh=True only the first start begins anew. A restart resumes the job's own snapshots. */
static sf_status start_over(struct sf_checkpointer *self, sf_reader **opened)
{
    uint64_t since[SF_ROUND_VALUES] = {self->shm.restarted ? self->shm.entry->fresh_attempt : 0};
    SF_TRY(sf_ranks_max(&self->ranks, SF_RESTORING, since));
    sf_reader *reader = NULL;
    if (since[0] > 0)
        SF_TRY(open_reader(self, NULL, &reader));
    if (reader && reader->info.attempt >= since[0]) {
        *opened = reader;
        return SF_OK;
    }
    sf_reader_close(reader);
    return SF_EMPTY;
}

sf_status sf_resume_reader(sf_checkpointer *self, const struct sf_selector *selector,
                           sf_reader **reader)
{
    SF_TRY(catch_up(self));
    bool named = sf_names_one(selector);
    const struct sf_rank_entry *entry = self->shm.entry;
    if (named && self->shm.restarted && entry->claimed > 0 && entry->resumed_step < 0)
        sf_warn(
            "this job was restarted, and its first restore() names a step or a tag. To keep its "
            "progress, name none");
    bool fresh = self->start == SF_START_FRESH && !named;
    sf_status status = fresh ? start_over(self, reader) : open_reader(self, selector, reader);
    if (status == SF_OK)
        sf_reader_read_ahead(*reader,
                             sf_memory_share(sf_capture_staging(self->capture)->neighbours));
    if (status == SF_EMPTY)
        sf_error_set("%s", "");
    if (status == SF_EMPTY && !fresh && self->ranks.team.rank == 0)
        sf_suggest_run(self->volume->location);
    return status;
}

sf_status sf_origin_reader(sf_checkpointer *self, const char *location,
                           const struct sf_selector *selector, sf_reader **reader)
{
    struct sf_volume *volume = NULL;
    sf_status status = sf_ranks_vote(&self->ranks, SF_RESTORING,
                                     sf_volume_open(location, SF_VOLUME_EXISTING, &volume));
    struct sf_reader_options options = {.ranks = &self->ranks,
                                        .volume = volume,
                                        .spare_limit = self->spare_limit,
                                        .allow_non_finite = self->allow_non_finite};
    if (status == SF_OK)
        status = sf_reader_open_with(location, selector, options, reader);
    sf_volume_close(volume);
    return status;
}

void sf_start_from(struct sf_checkpointer *self, int64_t step, const struct sf_catalog *catalog,
                   const struct sf_commit *origin, int64_t safe_step, double safe_at)
{
    sf_writer_restart(self->writer, catalog, origin, safe_step, safe_at);
    self->first_step = self->schedule.last_step = self->figures.latest_step = step;
    self->schedule.taken_at = safe_at;
    self->started_at = sf_now_seconds();
    self->step_at = 0;
    sf_publish_figures(self);
}

/* Resuming from an image makes no work safer, so the work at risk still counts from the store's
 * newest snapshot. */
static void start_from_image(struct sf_checkpointer *self, const sf_reader *reader)
{
    const struct sf_listed *image = reader->selection->listed,
                           *stored = reader->tiers[SF_STORE_TIER].listed;
    if (stored && sf_commit_abandons(image->commit, stored->id))
        stored = NULL;
    double since = self->shm.entry->started_at, now = sf_now_seconds();
    if (stored)
        since = sf_later(since,
                         now - ((double)sf_wall_time_ms() - (double)stored->commit->time_ms) / 1e3);
    sf_start_from(self, image->id.step, &reader->tiers[SF_STORE_TIER].catalog, image->commit,
                  stored ? stored->id.step : 0, sf_earlier(since, now));
}

sf_status sf_resume(sf_checkpointer *self, const sf_reader *reader)
{
    const struct sf_selection *selection = reader ? reader->selection : NULL;
    const struct sf_commit *origin = selection ? selection->listed->commit : NULL;
    int64_t step = origin ? origin->id.step : 0;
    SF_TRY(sf_wait(self, SF_UNTIL_PRUNED, SF_FOREVER));
    SF_TRY(sf_origin_set(&self->attempt.origin, origin));
    if (selection) {
        SF_TRY(sf_tensor_set_add_unstable(sf_capture_unstable(self->capture),
                                          &selection->part.manifest));
        self->start = SF_START_RESUME;
    }
    self->chose_origin = selection
                             ? sf_names_one(&(struct sf_selector){selection->step, selection->tag})
                             : self->start == SF_START_FRESH;
    self->id = self->attempt.last = self->memory_writer.own = (struct sf_id){0};
    self->attempt.follow_newest = false;
    bool from_image = selection && selection != &reader->tiers[SF_STORE_TIER];
    enum sf_source_of_restore source = !from_image          ? SF_FROM_STORE
                                       : reader->from_peers ? SF_FROM_PEER
                                                            : SF_FROM_MEMORY;
    self->figures.resumed_from_memory = from_image;
    self->figures.resumed_from = selection ? sf_name_of_source(source) : NULL;
    if (from_image)
        start_from_image(self, reader);
    else
        sf_start_from(self, step, selection ? &selection->catalog : NULL, origin, step,
                      sf_now_seconds());
    self->may_write = true;
    self->partly_restored &= !selection;
    self->due = self->decision.made = false;
    sf_shm_note_resume(&self->shm, self->attempt.origin.id, source);
    return SF_OK;
}

static sf_status match(const struct sf_checkpointer *self, const sf_reader *reader,
                       const struct sf_state *state, struct sf_target *targets)
{
    SF_CHECK_MEMORY(targets);
    if (reader->info.ranks == self->ranks.team.ranks)
        return sf_match(state, sf_reader_contents(reader), targets);
    return sf_fail(SF_MISMATCH,
                   "the snapshot has %u ranks, and this job %u. Read the shards that each needs "
                   "with sf_reader_rank_read()",
                   reader->info.ranks, self->ranks.team.ranks);
}

/* A read waits without limit only for the default streams, so the caller's are waited for here. */
static sf_status await_streams(const struct sf_state *state)
{
    for (size_t i = 0; i < state->streams.count && i < SF_MAX_DEVICES; i++) {
        struct sf_device *device;
        if (!state->streams.handles[i])
            continue;
        SF_TRY(sf_device_get((int)i, &device));
        SF_TRY(device->ops->await_stream(device, state->streams.handles[i]));
    }
    return SF_OK;
}

static sf_status read_newest_intact(struct sf_checkpointer *self, sf_reader *reader,
                                    const struct sf_state *state, struct sf_target *targets)
{
    for (bool fell_back = false;; fell_back = true) {
        sf_status status = match(self, reader, state, targets);
        status = sf_reader_vote(reader, status, sf_error_message());
        if (status == SF_MISMATCH && fell_back) {
            sf_error_prefix("a damaged snapshot has partly filled the state, and the one before "
                            "cannot stand in");
            return SF_DAMAGED;
        }
        SF_TRY(status);
        self->partly_restored = true;
        status = await_streams(state);
        if (status == SF_OK)
            status = sf_reader_read(reader, targets, state->tensor_count);
        status = sf_reader_vote(reader, status, sf_error_message());
        if (status != SF_DAMAGED)
            return status;
        SF_TRY(sf_reader_fall_back(reader));
    }
}

sf_status sf_restore(sf_checkpointer *self, const struct sf_state *state,
                     const struct sf_selector *selector, int64_t *step)
{
    SF_TRY(sf_check_state(state));
    sf_reader *reader = NULL;
    sf_status status = sf_resume_reader(self, selector, &reader);
    if (status == SF_OK) {
        struct sf_target *targets = sf_allocate(state->tensor_count, sizeof *targets);
        status = read_newest_intact(self, reader, state, targets);
        free(targets);
    }
    if (status == SF_OK || (status == SF_EMPTY && !reader))
        status = sf_resume(self, reader);
    if (status == SF_OK)
        *step = self->schedule.last_step;
    if (status == SF_OK && self->ranks.team.rank == 0)
        sf_note("starting from step %" PRId64 " of %s, %s", *step, self->volume->location,
                reader ? "which is restored" : "with the state as the program built it");
    sf_reader_close(reader);
    return status;
}
