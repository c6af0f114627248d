/* Opening and closing a checkpointer, waiting for it, and its figures. */
#include "checkpointer/checkpointer.h"

#include "base/log.h"
#include "store/commit.h"

static bool appends(const struct sf_options *options)
{
    return options->start == SF_START_APPEND || options->start == SF_START_EXTEND;
}

static sf_status read_options(const struct sf_options *given, struct sf_options *options)
{
    if (given &&
        (given->size < offsetof(struct sf_options, address) || given->size > sizeof *options))
        return sf_fail(SF_INVALID,
                       "the options have the wrong size. Start from SF_OPTIONS_DEFAULT, "
                       "and run with the library that you built against, or a later one");
    *options = (struct sf_options)SF_OPTIONS_DEFAULT;
    if (given)
        memcpy(options, given, given->size);
    if (options->every == 0)
        return sf_fail(SF_INVALID, "every is 0. Give a number of steps, or SF_AUTO");
    if (!(options->every_seconds >= 0) || (options->every_seconds > 0 && options->every != SF_AUTO))
        return sf_fail(SF_INVALID, "every_seconds is %g. Give 0, or a time with every as SF_AUTO",
                       options->every_seconds);
    if (!(options->overhead >= 0 && options->overhead < 1))
        return sf_fail(SF_INVALID, "overhead is %g. Give a share below 1, such as 0.01 for 1%%",
                       options->overhead);
    if ((unsigned)options->compress > SF_COMPRESS_AUTO)
        return sf_fail(SF_INVALID, "compress is not valid. Give one of enum sf_compress");
    if (options->copies == 0)
        return sf_fail(SF_INVALID, "copies is 0. Give 1 or more");
    if (options->timeout_seconds == 0)
        return sf_fail(SF_INVALID, "timeout_seconds is 0. Give 1 or more");
    if (options->team && appends(options))
        return sf_fail(SF_INVALID,
                       "SF_START_APPEND and SF_START_EXTEND are for one process. Give no team");
    if ((unsigned)options->start > SF_START_EXTEND)
        return sf_fail(SF_INVALID, "start is not valid. Give one of enum sf_start");
    return sf_check_note("meta", options->meta);
}

/* Rank 0 opens it first, since several ranks must not create one location at once. */
static sf_status open_volume(struct sf_checkpointer *self, const char *location, uint64_t copies)
{
    struct sf_volume_options options = {.mode = SF_VOLUME_CREATE, .copies = copies};
    struct sf_round round = SF_OPENING;
    bool leads = self->ranks.team.rank == 0;
    SF_TRY(sf_ranks_vote(&self->ranks, round,
                         leads ? sf_volume_open_with(location, &options, &self->volume) : SF_OK));
    uint64_t found[SF_ROUND_VALUES] = {leads ? sf_volume_census(self->volume).generation : 0};
    SF_TRY(sf_ranks_max(&self->ranks, round, found));
    options.generation = found[0];
    return sf_ranks_vote(&self->ranks, round,
                         leads ? SF_OK : sf_volume_open_with(location, &options, &self->volume));
}

static sf_status agree_on_schedule(struct sf_checkpointer *self, const struct sf_options *options)
{
    struct sf_schedule *schedule = &self->schedule;
    uint64_t facts[] = {options->every, options->keep_every, options->start};
    uint64_t alike = sf_digest_of(facts, sizeof facts).low;
    uint64_t values[SF_ROUND_VALUES] = {alike, ~alike, ~self->shm.memory_every};
    SF_TRY(sf_ranks_max(&self->ranks, SF_OPENING, values));
    if (values[0] != ~values[1])
        return sf_fail(SF_INVALID,
                       "the ranks differ in every, keep_every or fresh. Give all the same");
    schedule->every = options->every;
    schedule->keep_every = options->keep_every;
    schedule->memory_every = ~values[2];
    schedule->every_seconds = options->every_seconds;
    schedule->overhead = options->overhead;
    schedule->spreads =
        self->ranks.team.rank == 0 && options->every == SF_AUTO && options->every_seconds == 0;
    schedule->metered = self->volume->in_bucket;
    schedule->daily_bytes_given = options->daily_bytes > 0;
    /* Drives are commonly rated for one write of their capacity a day. */
    schedule->daily_bytes = schedule->daily_bytes_given
                                ? options->daily_bytes
                                : self->volume->ops->capacity_bytes(self->volume);
    return SF_OK;
}

/* A new machine may outlast all those that saw the job's earlier attempts. */
static sf_status share_attempts(struct sf_checkpointer *self)
{
    struct sf_shm_rank *own = &self->shm;
    uint64_t known[SF_ROUND_VALUES] = {own->restarted ? own->entry->claimed : 0,
                                       own->restarted ? own->entry->fresh_attempt : 0};
    SF_TRY(sf_ranks_max(&self->ranks, SF_OPENING, known));
    sf_shm_note_claim(own, (uint32_t)sf_max(known[0], own->entry->claimed));
    sf_shm_note_fresh_attempt(own, (uint32_t)sf_max(known[1], own->entry->fresh_attempt));
    return SF_OK;
}

static sf_status open_capture(struct sf_checkpointer *self, const struct sf_options *options,
                              struct sf_neighbours neighbours)
{
    /* An append is a single save that is waited for, so a spare would gain it nothing. */
    bool single = appends(options) && options->spare_bytes == SF_AUTO;
    bool starved = self->shm.starved && options->staging_bytes == SF_AUTO;
    self->staging_limit = starved ? SF_STARVED_STAGING_BYTES : options->staging_bytes;
    SF_TRY(sf_capture_open(self->volume, self->staging_limit, single ? 0 : options->spare_bytes,
                           &self->capture));
    self->memory_writer.capture = self->capture;
    sf_memory_writer_open(&self->memory_writer, neighbours);
    return single ? SF_OK : sf_capture_open_gpu(self->capture);
}

static sf_status start(struct sf_checkpointer *self, const char *location,
                       const struct sf_options *options)
{
    struct sf_round round = SF_OPENING;
    uint32_t rank = self->ranks.team.rank;
    /* Appending is a single save, and not a job for the supervisor to watch or to resume. */
    if (sf_shm_rank_open(&self->shm, appends(options) ? NULL : location, rank, options) != SF_OK)
        sf_memory_writer_give_up(&self->memory_writer);
    SF_TRY(open_volume(self, location, options->copies));
    SF_TRY(agree_on_schedule(self, options));
    SF_TRY(share_attempts(self));
    const struct sf_shm_header *header = self->shm.shm.header;
    struct sf_neighbourhood around;
    SF_TRY(sf_find_neighbours(&self->ranks, header ? header->token : 0, &around));
    self->first_here = around.first_here;
    SF_TRY(sf_call_roll(self, &around, options->address));
    SF_TRY(sf_ranks_vote(&self->ranks, round, open_capture(self, options, around.neighbours)));
    SF_TRY(sf_copy_text(options->meta, &self->meta));
    SF_TRY(sf_copy_text(appends(options) ? location : NULL, &self->appends_to));
    self->attempt = (struct sf_attempt){.catalog.volume = self->volume,
                                        .follow_newest = appends(options),
                                        .keep = options->keep,
                                        .keep_every = options->keep_every,
                                        .rank = rank};
    SF_TRY(sf_ranks_vote(&self->ranks, round, appends(options) ? SF_OK : sf_look_at_run(self)));
    SF_TRY(sf_writer_open(&self->attempt, &self->shm, self->ranks.team.ranks, around.neighbours,
                          options, &self->writer));
    /* If the store cannot be listed now, the save will say so. */
    struct sf_catalog *catalog = &self->attempt.catalog;
    const struct sf_commit *newest = NULL;
    if (appends(options) && sf_catalog_refresh(catalog) == SF_OK)
        (void)sf_catalog_newest(catalog, &newest);
    sf_start_from(self, 0, catalog, newest, 0, sf_now_seconds());
    return SF_OK;
}

static void free_checkpointer(struct sf_checkpointer *self)
{
    /* A job that ends on a step may be unwinding from a crash, so its images stay. */
    bool saved = self->writer && self->decision.reason == SF_FOR_SAVE;
    struct sf_id durable = saved ? sf_writer_status(self->writer).healthy : (struct sf_id){0};
    sf_writer_close(self->writer);
    sf_capture_close(self->capture);
    sf_memory_writer_close(&self->memory_writer, durable);
    sf_shm_rank_close(&self->shm);
    sf_lease_release(&self->lease);
    sf_attempt_free(&self->attempt);
    sf_volume_close(self->volume);
    sf_plan_release(self->plan);
    sf_replicas_free(&self->replicas);
    pthread_mutex_destroy(&self->publishing);
    free(self->meta);
    free(self->appends_to);
    free(self);
}

sf_status sf_open(const char *location, const struct sf_options *given, sf_checkpointer **opened)
{
    struct sf_options options;
    struct sf_ranks ranks;
    SF_TRY(read_options(given, &options));
    SF_TRY(sf_ranks_init(&ranks, options.team));
    struct sf_checkpointer *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    *self = (struct sf_checkpointer){
        .ranks = ranks,
        .memory_writer = {.attempt = &self->attempt, .rank = &self->shm, .ranks = ranks.team.ranks},
        .timeout_seconds = (double)options.timeout_seconds,
        .check_collectives = options.check_collectives,
        .spare_limit = options.spare_bytes,
        .start = options.start,
        .chose_origin = options.start == SF_START_FRESH,
        .may_write = options.start != SF_START_RESUME,
        .allow_non_finite = options.allow_non_finite,
        .publishing = PTHREAD_MUTEX_INITIALIZER};
    if (ranks.team.rank == 0)
        self->end_cause =
            "sf_close() is not given the state. End with sf_finish(), which stores it";
    sf_memory_writer_init(&self->memory_writer);
    sf_status status = start(self, location, &options);
    if (status == SF_OK)
        *opened = self;
    else
        free_checkpointer(self);
    return status;
}

static sf_status check_none_dropped(struct sf_checkpointer *self)
{
    struct sf_writer_status writer = sf_writer_status(self->writer);
    int64_t step = writer.dropped_step;
    sf_status cause = writer.dropped_for;
    if (step < 0)
        return SF_OK;
    return sf_fail(cause == SF_MISMATCH ? SF_TORN : cause,
                   "step %" PRId64
                   " is not in %s: %s, and no later step retook it. End the run with save()%s",
                   step, self->volume->location,
                   cause == SF_TORN       ? "a tensor changed while it was being copied"
                   : cause == SF_MISMATCH ? "the ranks' tensors came apart"
                   : cause == SF_NO_SPACE ? "there was no space for it"
                   : cause == SF_LOST     ? "the store lost a part of it"
                                          : "the store was away",
                   cause == SF_TORN ? ", or call fence() before the change" : "");
}

/* A diverged snapshot leaves its steps at risk, but they are stored. */
static int64_t stored_step(struct sf_checkpointer *self)
{
    struct sf_writer_status writer = sf_writer_status(self->writer);
    return writer.durable_step > writer.safe_step ? writer.durable_step : writer.safe_step;
}

int64_t sf_unstored_step(sf_checkpointer *self)
{
    return self->schedule.last_step > stored_step(self) ? self->schedule.last_step : -1;
}

void sf_explain_end(sf_checkpointer *self, const char *cause)
{
    self->end_cause = cause;
}

/* `stillframe run` writes the newest image to the store, unless a restart goes on from it. */
static void tell_what_is_lost(struct sf_checkpointer *self)
{
    struct sf_stats stats;
    sf_memory_writer_add_stats(&self->memory_writer, &stats);
    int64_t last = self->schedule.last_step, safe = stored_step(self);
    safe = self->first_step > safe ? self->first_step : safe;
    safe = stats.kept_step > safe && sf_memory_writer_is_on(&self->memory_writer) ? stats.kept_step
                                                                                  : safe;
    if (self->end_cause && last > safe)
        sf_warn("the work after step %" PRId64 ", up to step %" PRId64 ", is not stored in %s: %s",
                safe, last, self->volume->location, self->end_cause);
}

sf_status sf_close(sf_checkpointer *self)
{
    if (!self)
        return SF_OK;
    sf_status status = sf_wait(self, SF_UNTIL_PRUNED, SF_FOREVER);
    if (status == SF_OK)
        status = check_none_dropped(self);
    if (status == SF_OK)
        tell_what_is_lost(self);
    free_checkpointer(self);
    return status;
}

sf_status sf_await_snapshot(struct sf_checkpointer *self, enum sf_until until, int timeout_ms)
{
    int stop_signal = self->stop_signal;
    if (!sf_memory_writer_wait(&self->memory_writer, timeout_ms))
        return SF_PENDING;
    sf_shm_note_waiting(&self->shm, true);
    sf_status status = sf_writer_wait(self->writer, until, timeout_ms);
    sf_shm_note_waiting(&self->shm, false);
    /* Even if the snapshot failed, the scheduler wants the job gone. */
    if (status != SF_PENDING && stop_signal)
        sf_shm_note_stopped_by(&self->shm, stop_signal, status == SF_OK);
    return status;
}

sf_status sf_wait(sf_checkpointer *self, enum sf_until until, int timeout_ms)
{
    double since = sf_now_seconds();
    sf_status status = sf_await_snapshot(self, until, timeout_ms);
    if (pthread_equal(pthread_self(), self->trainer))
        self->waited_seconds = self->waited_seconds + (sf_now_seconds() - since);
    return status;
}

void sf_publish_figures(struct sf_checkpointer *self)
{
    self->schedule.store = sf_writer_status(self->writer).load;
    self->figures.interval = sf_schedule_interval(&self->schedule);
    pthread_mutex_lock(&self->publishing);
    self->published = self->figures;
    pthread_mutex_unlock(&self->publishing);
}

void sf_get_stats(sf_checkpointer *self, struct sf_stats *out)
{
    struct sf_writer_status writer = sf_writer_status(self->writer);
    pthread_mutex_lock(&self->publishing);
    struct sf_training_figures training = self->published;
    pthread_mutex_unlock(&self->publishing);
    bool at_risk = training.latest_step > writer.safe_step;
    int64_t protected_step = self->shm.entry->protection.step;
    int64_t kept_step = protected_step > writer.safe_step ? protected_step : writer.safe_step;
    struct sf_goodput goodput = sf_shm_goodput(&self->shm);
    struct sf_stats stats = {
        .committed = writer.committed,
        .goodput = goodput.share,
        .progress_seconds = goodput.seconds[SF_PROGRESS],
        .startup_seconds = goodput.seconds[SF_STARTUP],
        .snapshot_seconds = goodput.seconds[SF_SNAPSHOTS],
        .restart_seconds = goodput.seconds[SF_RESTARTS],
        .redone_seconds = goodput.seconds[SF_REDONE],
        .dropped = writer.dropped,
        .failed = writer.failed,
        .durable_step = writer.durable_step,
        .durable_seconds = writer.durable_seconds,
        .written_bytes = writer.written_bytes,
        .unchanged_bytes = writer.unchanged_bytes,
        .compressed = writer.compressed,
        .state_bytes = training.state_bytes,
        .blocked_seconds = training.blocked_seconds,
        .stalled_seconds = training.stalled_seconds,
        .interval_seconds = training.interval.seconds,
        .interval_reason = training.interval.reason,
        .resumed_from_memory = training.resumed_from_memory,
        .resumed_from = training.resumed_from,
        .protected_step = protected_step,
        .machine_loss_steps =
            training.latest_step > kept_step ? (uint64_t)(training.latest_step - kept_step) : 0,
        .at_risk_steps = at_risk ? (uint64_t)(training.latest_step - writer.safe_step) : 0,
        .at_risk_seconds = at_risk ? sf_now_seconds() - writer.safe_at : 0};
    sf_capture_add_stats(self->capture, &stats);
    sf_memory_writer_add_stats(&self->memory_writer, &stats);
    sf_volume_describe_route(self->volume, &stats);
    stats.size = sf_min(out->size, sizeof stats);
    memcpy(out, &stats, stats.size);
}
