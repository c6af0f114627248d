/* The public face of saving: the order of calls, the schedule, and what the training thread loses.
 */
#include "snapshot/match.h"
#include "snapshot/reader.h"
#include "snapshot/schedule.h"
#include "snapshot/writer.h"
#include "store/tensor.h"
#include "tier/board.h"
#include "volume/mirror/mirror.h"

#include <inttypes.h>
#include <string.h>

struct sf_checkpointer {
    struct sf_volume *volume;
    struct sf_capture *capture;
    struct sf_writer writer;
    struct sf_schedule schedule;
    uint64_t staging_limit, spare_limit;
    enum sf_start start;
    bool may_write;
    bool partly_restored;
    struct sf_board board;
    struct sf_seat *seat; /* or NULL */
    int64_t first_step;   /* that this process started from */

    /* The snapshot that sf_due() asked for. */
    bool due;
    int64_t due_step;
    enum sf_reason due_reason;
    double due_at;
};

static sf_status copy_text(const char *text, char **copy)
{
    *copy = text ? strdup(text) : NULL;
    return !text || *copy ? SF_OK : sf_fail_memory();
}

static sf_status read_options(const struct sf_options *given, struct sf_options *options)
{
    *options = (struct sf_options)SF_OPTIONS_DEFAULT;
    if (given && given->size != sizeof *options)
        return sf_fail(SF_INVALID,
                       "the options have the wrong size. Start from SF_OPTIONS_DEFAULT, "
                       "and run with the library that you built against, or a later one");
    if (given)
        *options = *given;
    if (options->every == 0)
        return sf_fail(SF_INVALID, "every is 0. Give a number of steps, or SF_AUTO");
    if (options->copies == 0)
        return sf_fail(SF_INVALID, "copies is 0. Give 1 or more");
    if ((unsigned)options->start > SF_START_APPEND)
        return sf_fail(SF_INVALID, "start is not valid. Give one of enum sf_start");
    return sf_check_note("meta", options->meta);
}

static sf_status start(struct sf_checkpointer *self, const char *location,
                       const struct sf_options *options)
{
    SF_TRY(sf_volume_open_with(
        location, &(struct sf_mirror_options){.mode = SF_VOLUME_CREATE, .copies = options->copies},
        &self->volume));
    SF_TRY(sf_capture_open(self->volume, options->staging_bytes, options->spare_bytes,
                           &self->capture));
    self->staging_limit = options->staging_bytes;
    self->spare_limit = options->spare_bytes;
    self->writer.outage.limit_seconds = (double)options->outage_seconds;
    self->start = options->start;
    self->may_write = options->start != SF_START_RESUME;
    self->schedule.every = options->every;
    self->schedule.keep_every = options->keep_every;
    self->schedule.capacity_bytes = self->volume->ops->capacity_bytes(self->volume);
    self->writer.capture = self->capture;
    self->writer.policy =
        (struct sf_policy){.keep = options->keep, .keep_every = options->keep_every};
    self->writer.attempt.catalog.volume = self->volume;
    self->writer.attempt.follow_newest = options->start == SF_START_APPEND;
    size_t seat;
    SF_TRY(sf_board_open(&self->board));
    if (self->board.header) {
        SF_TRY(sf_board_sit(&self->board, location, 0, &seat));
        self->seat = &self->board.header->seats[seat];
    }
    SF_TRY(copy_text(options->meta, &self->writer.meta));
    return sf_writer_start(&self->writer);
}

static void free_checkpointer(struct sf_checkpointer *self)
{
    sf_capture_close(self->capture);
    if (self->seat)
        self->seat->pid = 0;
    sf_board_close(&self->board);
    sf_volume_close(self->volume);
    free(self->writer.meta);
    free(self);
}

sf_status sf_open(const char *location, const struct sf_options *given, sf_checkpointer **opened)
{
    struct sf_options options;
    SF_TRY(read_options(given, &options));
    struct sf_checkpointer *self = sf_allocate(1, sizeof *self);
    if (!self)
        return sf_fail_memory();
    sf_status status = start(self, location, &options);
    if (status == SF_OK)
        *opened = self;
    else
        free_checkpointer(self);
    return status;
}

static sf_status check_none_dropped(struct sf_checkpointer *self)
{
    sf_lock(&self->writer.monitor);
    int64_t step = self->writer.dropped_step;
    sf_status cause = self->writer.dropped_for;
    sf_unlock(&self->writer.monitor);
    if (step < 0)
        return SF_OK;
    return sf_fail(
        cause,
        "step %" PRId64 " is not in %s: %s, and no later step retook it. End the run with save()%s",
        step, self->volume->location,
        cause == SF_TORN ? "a tensor changed while it was being copied" : "the server was away",
        cause == SF_TORN ? ", or call fence() before the change" : "");
}

sf_status sf_close(sf_checkpointer *self)
{
    if (!self)
        return SF_OK;
    sf_status status = sf_wait(self, SF_UNTIL_PRUNED, SF_FOREVER);
    if (status == SF_OK)
        status = check_none_dropped(self);
    sf_writer_stop(&self->writer);
    free_checkpointer(self);
    return status;
}

sf_status sf_wait(sf_checkpointer *self, enum sf_until until, int timeout_ms)
{
    return sf_writer_wait(&self->writer, until, timeout_ms);
}

/* ---- Saving ---- */

static sf_status check_may_write(struct sf_checkpointer *self)
{
    if (self->partly_restored)
        return sf_fail(SF_INVALID,
                       "a restore failed and left the state partly filled, so it is not "
                       "saved. Restore another step first");
    if (self->may_write)
        return SF_OK;
    struct sf_catalog catalog = {.volume = self->volume};
    SF_TRY(sf_catalog_refresh(&catalog));
    self->may_write = !sf_catalog_ever_committed(&catalog);
    sf_catalog_free(&catalog);
    return self->may_write ? SF_OK
                           : sf_fail(SF_INVALID,
                                     "%s already has snapshots. Call restore() to continue from "
                                     "them, or pass fresh=True to start over",
                                     self->volume->location);
}

static void charge(struct sf_checkpointer *self, double blocked_seconds, double stalled_seconds)
{
    self->schedule.cost_seconds += blocked_seconds;
    sf_lock(&self->writer.monitor);
    self->writer.stats.blocked_seconds = self->schedule.cost_seconds;
    self->writer.stats.stalled_seconds += stalled_seconds;
    self->writer.stats.interval_seconds = sf_schedule_interval(&self->schedule);
    sf_unlock(&self->writer.monitor);
}

static bool step_is_due(struct sf_checkpointer *self, int64_t step, double now, bool busy)
{
    sf_lock(&self->writer.monitor);
    busy |= self->writer.offline;
    bool retake = !busy && self->writer.dropped_step >= 0;
    sf_unlock(&self->writer.monitor);
    return step != self->schedule.last_step &&
           (retake || sf_schedule_due(&self->schedule, step, now, busy));
}

sf_status sf_due(sf_checkpointer *self, int64_t step, enum sf_reason reason, int timeout_ms,
                 bool *due)
{
    struct sf_schedule *schedule = &self->schedule;
    *due = self->due = false;
    sf_capture_forget_ahead(self->capture);
    if (step < schedule->last_step)
        return sf_fail(SF_INVALID,
                       "step %" PRId64 " comes before step %" PRId64 ", which the run has reached. "
                       "Count finished optimizer steps across epochs, from what restore() returns",
                       step, schedule->last_step);
    SF_TRY(check_may_write(self));
    if (self->seat && step > self->seat->step) {
        self->seat->step = step;
        self->seat->beats++;
    }
    sf_status status = sf_wait(self, SF_UNTIL_DURABLE, 0);
    bool busy = status == SF_PENDING;
    if (!busy)
        SF_TRY(status);

    double now = sf_now_seconds();
    if (reason == SF_FOR_STEP && !step_is_due(self, step, now, busy)) {
        schedule->last_step = step;
        return SF_OK;
    }
    if (busy) {
        status = sf_wait(self, SF_UNTIL_DURABLE, timeout_ms);
        charge(self, 0, sf_now_seconds() - now);
        SF_TRY(status);
    }
    *due = self->due = true;
    self->due_step = step;
    self->due_reason = reason;
    self->due_at = sf_now_seconds();
    return SF_OK;
}

static sf_status check_due(const struct sf_checkpointer *self)
{
    return self->due ? SF_OK : sf_fail(SF_INVALID, "no snapshot is due. Call sf_due() first");
}

sf_status sf_digest_ahead(sf_checkpointer *self, const struct sf_streams *streams)
{
    SF_TRY(check_due(self));
    return sf_capture_digest_ahead(self->capture, streams);
}

static sf_status start_order(struct sf_checkpointer *self, const struct sf_state *state,
                             const char *tag, struct sf_order *order)
{
    order->step = self->due_step;
    order->called_at = self->due_at;
    order->may_retake = self->due_reason == SF_FOR_STEP;
    order->may_skip = order->may_retake && self->schedule.every == SF_AUTO &&
                      !sf_schedule_keeps(&self->schedule, order->step);
    SF_TRY(sf_check_tag(tag));
    SF_TRY(sf_plan_build(state, &self->writer.restless, self->staging_limit, &order->plan));
    SF_TRY(copy_text(tag, &order->tag));
    SF_TRY(copy_text(state->extra, &order->extra));
    order->plan.before_training = order->step == self->first_step;
    return sf_capture_start(self->capture, &order->plan, &state->streams);
}

sf_status sf_take(sf_checkpointer *self, const struct sf_state *state, const char *tag)
{
    SF_TRY(check_due(self));
    self->due = false;
    struct sf_order *order = sf_allocate(1, sizeof *order);
    sf_status status = order ? start_order(self, state, tag, order) : sf_fail_memory();
    if (status != SF_OK) {
        sf_order_free(order);
        sf_error_prefix("cannot save step %" PRId64 " to %s", self->due_step,
                        self->volume->location);
        return status;
    }
    struct sf_schedule *schedule = &self->schedule;
    schedule->last_step = self->due_step;
    schedule->any_taken = true;
    schedule->taken_at = self->due_at;
    schedule->bytes = order->plan.data_bytes;
    schedule->cost_seconds = 0;
    sf_writer_submit(&self->writer, order);
    sf_capture_protect(self->capture,
                       self->due_reason == SF_FOR_SAVE ? SF_PROTECT_ALL : SF_PROTECT_UNSTABLE,
                       &state->streams);
    charge(self, sf_now_seconds() - self->due_at, 0);
    return SF_OK;
}

sf_status sf_prepare(sf_checkpointer *self, const struct sf_state *state)
{
    SF_TRY(sf_wait(self, SF_UNTIL_DURABLE, SF_FOREVER));
    struct sf_plan plan;
    sf_status status = sf_plan_build(state, &self->writer.restless, self->staging_limit, &plan);
    if (status == SF_OK)
        status = sf_capture_prepare(self->capture, &plan);
    sf_plan_free(&plan);
    return status;
}

sf_status sf_step(sf_checkpointer *self, int64_t step, const struct sf_state *state, bool *taken)
{
    bool due;
    sf_status status = sf_due(self, step, SF_FOR_STEP, SF_FOREVER, &due);
    if (status == SF_OK && due)
        status = sf_take(self, state, NULL);
    if (taken)
        *taken = status == SF_OK && due;
    return status;
}

sf_status sf_save(sf_checkpointer *self, int64_t step, const struct sf_state *state,
                  const char *tag)
{
    bool due;
    SF_TRY(sf_due(self, step, SF_FOR_SAVE, SF_FOREVER, &due));
    return sf_take(self, state, tag);
}

sf_status sf_fence(sf_checkpointer *self, const struct sf_streams *streams)
{
    charge(self, sf_capture_protect(self->capture, SF_PROTECT_STABLE, streams), 0);
    return SF_OK;
}

sf_status sf_fence_without_spare(sf_checkpointer *self)
{
    charge(self, sf_capture_protect(self->capture, SF_PROTECT_BY_WAITING, NULL), 0);
    return SF_OK;
}

void sf_get_stats(sf_checkpointer *self, struct sf_stats *out)
{
    sf_lock(&self->writer.monitor);
    struct sf_stats stats = self->writer.stats;
    sf_unlock(&self->writer.monitor);
    sf_capture_add_stats(self->capture, &stats);
    sf_volume_describe_route(self->volume, &stats);
    stats.size = sf_min(out->size, sizeof stats);
    memcpy(out, &stats, stats.size);
}

/* ---- Resuming ---- */

sf_status sf_resume(sf_checkpointer *self, const sf_reader *reader)
{
    struct sf_writer *writer = &self->writer;
    const struct sf_listed *listed = reader ? reader->choice.listed : NULL;
    SF_TRY(sf_wait(self, SF_UNTIL_PRUNED, SF_FOREVER));
    SF_TRY(sf_origin_set(&writer->attempt.origin, listed ? listed->commit : NULL));
    if (listed)
        SF_TRY(sf_restless_learn(&writer->restless, &reader->choice.part.manifest));
    writer->attempt.last = (struct sf_id){0};
    writer->attempt.follow_newest = false;
    sf_lock(&writer->monitor);
    writer->dropped_step = writer->stats.durable_step = -1;
    sf_unlock(&writer->monitor);
    self->first_step = self->schedule.last_step = listed ? listed->id.step : 0;
    if (self->seat)
        self->seat->resumed_step = self->seat->step = self->first_step;
    self->may_write = true;
    self->partly_restored &= !listed;
    self->due = false;
    return SF_OK;
}

static sf_status read_newest_intact(struct sf_checkpointer *self, sf_reader *reader,
                                    const struct sf_state *state, struct sf_target *targets)
{
    for (bool fell_back = false;; fell_back = true) {
        sf_status status = sf_match(state, sf_reader_contents(reader), targets);
        if (status == SF_MISMATCH && fell_back) {
            sf_error_prefix("a damaged snapshot has partly filled the state, and the one before "
                            "cannot stand in");
            return SF_DAMAGED;
        }
        SF_TRY(status);
        self->partly_restored = true;
        status = sf_reader_read(reader, targets, state->tensor_count);
        if (status != SF_DAMAGED)
            return status;
        SF_TRY(sf_reader_fall_back(reader));
    }
}

sf_status sf_restore(sf_checkpointer *self, const struct sf_state *state,
                     const struct sf_selector *selector, int64_t *step)
{
    SF_TRY(sf_check_state(state));
    SF_TRY(sf_wait(self, SF_UNTIL_PRUNED, SF_FOREVER));
    bool named = selector && (selector->step >= 0 || selector->tag);
    bool starting_over = self->start == SF_START_FRESH && !self->schedule.any_taken && !named;
    sf_reader *reader = NULL;
    sf_status status =
        starting_over ? SF_EMPTY : sf_reader_open(self->volume->location, selector, &reader);
    if (status == SF_OK) {
        sf_reader_limit_spare(reader, self->spare_limit);
        struct sf_target *targets = sf_allocate(state->tensor_count, sizeof *targets);
        status = targets ? read_newest_intact(self, reader, state, targets) : sf_fail_memory();
        free(targets);
    }
    if (status == SF_OK || (status == SF_EMPTY && !reader))
        status = sf_resume(self, reader);
    if (status == SF_OK)
        *step = self->schedule.last_step;
    sf_reader_close(reader);
    return status;
}
