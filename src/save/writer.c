/* The writer's thread: it stores each request, and decides what a failure means for the job. */
#include "save/writer.h"

#include "base/cpu_load.h"
#include "base/log.h"
#include "base/system.h"
#include "save/compression.h"
#include "save/outage.h"
#include "save/write_data.h"
#include "store/group_commit.h"
#include "store/pruning.h"

#define OUTAGE_PROBE_SECONDS 1.0
#define LOAD_PROBE_SECONDS 0.25

/* Every rank opens all of each replica's segments to restore, so many ranks get fewer each. */
enum { FEW_RANKS = 32, SEGMENTS_WITH_MANY_RANKS = 6 };

struct sf_writer {
    struct sf_attempt *attempt;
    struct sf_volume
        *volume; /* a copy of the attempt's, whose catalog the caller may be rewriting */
    struct sf_shm_rank *rank;
    struct sf_neighbours neighbours;

    /* These are the thread's while it has a request, and otherwise the caller's. */
    struct sf_group_commit group;
    struct sf_outage outage;
    struct sf_chunk_history history;
    struct sf_compression compression;
    bool retaken_for_space; /* the latest snapshot was, so the next may not be */
    struct sf_id committed; /* the newest, unless status.durable_step is -1 */

    pthread_t thread;
    struct sf_monitor monitor; /* guards the rest */
    struct sf_save_request *request;
    bool stopping;
    struct sf_error unreported;
    struct sf_writer_status status;
    double probe_at, probed_at; /* the first is 0 unless a load probe is asked for */
};

static sf_status start_snapshot(struct sf_writer *writer, struct sf_save_request *request)
{
    sf_group_commit_retry_receipt(&writer->group);
    SF_TRY(sf_attempt_start(writer->attempt, request->id));
    if (writer->attempt->rank == 0 && request->prunes)
        sf_prune_to_fit(writer->attempt);
    return SF_OK;
}

static sf_status write_data(struct sf_writer *writer, struct sf_placement *placement)
{
    struct sf_error error = {0};
    /* The snapshot is started first, so that what other ranks write of it is cleared away later. */
    sf_error_keep(&error, start_snapshot(writer, placement->request));
    sf_error_keep(&error, sf_placement_open(placement));
    return sf_write_data(placement, sf_error_raise(&error));
}

static sf_status describe(const struct sf_writer *writer, const struct sf_save_request *request,
                          const struct sf_placement *placement, struct sf_receipt *receipt,
                          struct sf_chunk_history *next)
{
    *receipt = sf_save_request_receipt(request);
    receipt->stored_bytes = placement->written_bytes;
    receipt->base = placement->base;
    next->ancestors[SF_NEWEST] = placement->ancestor;
    next->ancestors[SF_NEWEST].tag = sf_tag_digest(request->tag);
    return sf_history_advance(&writer->history, &placement->manifest, &request->reuse, next,
                              receipt->bytes_by_cause);
}

static sf_status commit(struct sf_writer *writer, const struct sf_save_request *request,
                        const struct sf_manifest *manifest, struct sf_receipt *receipt,
                        sf_status status)
{
    struct sf_attempt *attempt = writer->attempt;
    struct sf_commit commit = sf_save_request_commit(request);
    if (writer->group.ranks == 1)
        return status == SF_OK ? sf_attempt_commit(attempt, manifest, commit, receipt) : status;
    if (status == SF_OK)
        status = sf_manifest_write(attempt->catalog.volume, manifest, request->id, attempt->rank,
                                   receipt);
    sf_receipt_fail(receipt, status);
    struct sf_name_text origin;
    sf_attempt_describe(attempt, &commit, &origin);
    return sf_group_commit_conclude(&writer->group, commit, receipt);
}

static void note_data_written(struct sf_writer *writer, const struct sf_save_request *request,
                              const struct sf_receipt *receipt, const struct sf_cpu_sample *before)
{
    struct sf_cpu_sample after = sf_cpu_sample();
    sf_compression_note(
        &writer->compression,
        (struct sf_data_written){.compressed = request->snapshot.compressed,
                                 .bytes = receipt->bytes - receipt->bytes_by_cause[SF_UNCHANGED],
                                 .stored_bytes = receipt->stored_bytes,
                                 .seconds = after.at - before->at,
                                 .idle_cores = sf_idle_cores(before, &after, writer->neighbours)});
}

static sf_status store(struct sf_writer *writer, struct sf_save_request *request,
                       struct sf_receipt *receipt)
{
    struct sf_placement placement = {.request = request,
                                     .history = &writer->history,

                                     .attempt = request->prunes ? writer->attempt : NULL,
                                     .volume = writer->volume};
    struct sf_chunk_history next = {0};
    *receipt = (struct sf_receipt){0};
    bool timed = writer->compression.mode == SF_COMPRESS_AUTO &&
                 !(request->reuse.needs_read_back && request->snapshot.candidate_count > 0);
    struct sf_cpu_sample before = timed ? sf_cpu_sample() : (struct sf_cpu_sample){0};
    sf_status status = write_data(writer, &placement);
    if (status == SF_OK)
        status = describe(writer, request, &placement, receipt, &next);
    if (status == SF_OK && timed)
        note_data_written(writer, request, receipt, &before);
    status = commit(writer, request, &placement.manifest, receipt, status);
    sf_placement_close(&placement);
    if (status == SF_OK) {
        sf_history_free(&writer->history);
        writer->history = next;
        return SF_OK;
    }
    sf_history_free(&next);
    if (status == SF_LOST)
        sf_history_free(&writer->history);
    /*
     * The failure may have harmed older segments too, so they are read back before they are reused.
     */
    for (enum sf_age age = 0; age < SF_AGES && status != SF_TORN && status != SF_MISMATCH; age++)
        writer->history.ancestors[age].verified_at = 0;
    return status;
}

/* The step that this job last committed or resumed from, if the store still has it; or -1. */
static int64_t last_intact_step(const struct sf_writer *writer, sf_status failure)
{
    const struct sf_attempt *attempt = writer->attempt;
    struct sf_id id = writer->status.durable_step >= 0 ? writer->committed : attempt->origin.id;
    bool can_tell = id.attempt > 0 && (attempt->rank == 0 || failure != SF_UNREACHABLE);
    /* The latest listing may be from before the bucket was deleted. */
    if (can_tell && writer->volume->in_bucket && failure != SF_UNREACHABLE)
        can_tell = sf_volume_look_for(writer->volume, sf_name_of(SF_KIND_COMMIT, id).text) == SF_OK;
    return can_tell && sf_attempt_sees(attempt, id) ? id.step : -1;
}

static sf_status explain(struct sf_writer *writer, const struct sf_save_request *request,
                         sf_status status)
{
    struct sf_id id = request->id;
    struct sf_error cause = {0};
    sf_error_keep(&cause, status);
    /* If the server is away, what is left there is cleared before the next snapshot instead. */
    if (status != SF_UNREACHABLE && sf_attempt_discard(writer->attempt, id) == SF_SUPERSEDED) {
        cause.status = SF_OK;
        sf_error_keep(&cause, status = SF_SUPERSEDED);
    }
    int64_t intact = last_intact_step(writer, status);
    sf_error_raise(&cause);
    sf_error_prefix("cannot save step %" PRId64 " to %s", request->id.step,
                    writer->volume->location);
    if (intact >= 0 && status != SF_SUPERSEDED && status != SF_LOST)
        sf_error_append(". Step %" PRId64 " is intact", intact);
    if (status == SF_NO_SPACE)
        sf_error_append(". Free some space");
    if (status == SF_NO_SPACE && writer->attempt->keep == SF_AUTO)
        sf_error_append(" or pass keep=1");
    else if (status == SF_NO_SPACE && writer->attempt->keep > 1)
        sf_error_append(" or lower keep=%" PRIu64, writer->attempt->keep);
    /* The caller made no mistake, whatever a system call said. */
    return status == SF_INVALID ? SF_IO : status;
}

/*
 * With several ranks another may have done the removing, so this rank cannot go by whether it did.
 */
static bool older_ones_give_way(struct sf_writer *writer)
{
    bool removed = sf_prune_for_space(writer->attempt);
    return writer->group.ranks > 1
               ? writer->attempt->keep == SF_AUTO || sf_prune_may_lag(writer->attempt)
               : removed;
}

/* Whether the snapshot can be dropped and retaken. If so, it warns. */
static bool may_drop(struct sf_writer *writer, const struct sf_save_request *request,
                     sf_status status)
{
    writer->retaken_for_space = status == SF_NO_SPACE && request->prunes &&
                                older_ones_give_way(writer) && !writer->retaken_for_space;
    if (!request->snapshot.may_retake)
        return false;
    if (writer->retaken_for_space) {
        sf_warn("dropped the snapshot of step %" PRId64 " for %s: %s. Older snapshots have made "
                "way, and it is retaken at the next step",
                request->id.step, writer->volume->location, sf_error_message());
        return true;
    }
    if (status == SF_TORN)
        sf_save_request_warn_torn(request);
    if (status == SF_MISMATCH)
        sf_warn("dropped the snapshot of step %" PRId64 ": %s. It is retaken, and from now on each "
                "rank stores its own",
                request->id.step, sf_error_message());
    if (status == SF_LOST || (status == SF_UNREACHABLE && request->may_skip))
        return sf_outage_allows_drop(&writer->outage, writer->volume, request->id.step,
                                     request->called_at);
    return status == SF_TORN || status == SF_MISMATCH;
}

/* Returns whether it was committed. */
static bool carry_out(struct sf_writer *writer, struct sf_save_request *request)
{
    struct sf_receipt receipt;
    sf_status outcome = store(writer, request, &receipt);
    sf_status status = outcome == SF_OK || may_drop(writer, request, outcome)
                           ? SF_OK
                           : explain(writer, request, outcome);
    if (outcome == SF_OK && *receipt.text)
        sf_warn("step %" PRId64 " has diverged: %s. It is stored, and restore() will pass over it. "
                "If that is by design, pass check_finite=False",
                request->id.step, receipt.text);
    bool committed = outcome == SF_OK, dropped = status == SF_OK && !committed;

    sf_shm_note_writing(writer->rank, status != SF_OK);
    if (status == SF_SUPERSEDED)
        sf_shm_note_superseded(writer->rank);
    sf_lock(&writer->monitor);
    sf_error_keep(&writer->unreported, status);
    writer->status.dropped_step = dropped ? request->id.step : -1;
    writer->status.dropped_for = outcome;
    writer->status.offline = dropped && outcome == SF_UNREACHABLE;
    writer->status.dropped += dropped;
    writer->status.failed += status != SF_OK;
    if (committed) {
        writer->outage.since = 0;
        writer->retaken_for_space = false;
        if (!*receipt.text)
            writer->status.healthy = request->id;
        writer->committed = request->id;
        writer->status.committed++;
        writer->status.durable_step = request->id.step;
        writer->status.written_bytes += receipt.stored_bytes;
        writer->status.durable_seconds = sf_now_seconds() - request->called_at;
        writer->status.unchanged_bytes += receipt.bytes_by_cause[SF_UNCHANGED];
        writer->status.compressed = request->snapshot.compressed;
        writer->status.load = (struct sf_store_load){
            .bytes = writer->group.ranks > 1 ? writer->group.stored_bytes : receipt.stored_bytes,
            .seconds = writer->status.durable_seconds};
        if (!*receipt.text) {
            writer->status.safe_step = request->id.step;
            writer->status.safe_at = request->called_at;
        }
    }
    writer->request = NULL;
    writer->status.pruning = true;
    sf_notify_and_unlock(&writer->monitor);
    return committed;
}

/*
 * Each job that finds the server busy waits a random while, so that they do not all start together.
 * The caller holds writer->monitor.
 */
static void probe_load(struct sf_writer *writer)
{
    struct sf_volume *volume = writer->volume;
    writer->probe_at = 0;
    sf_unlock(&writer->monitor);
    uint32_t others = volume->ops->other_writers(volume);
    double now = sf_now_seconds();
    sf_lock(&writer->monitor);
    writer->probed_at = now;
    writer->status.load.other_writers = others;
    if (others > 0)
        writer->status.load.crowded_until = now + LOAD_PROBE_SECONDS * (2 + 4 * sf_random_share());
}

static double next_outage_probe_at(const struct sf_writer *writer)
{
    double now = sf_now_seconds(), waited = writer->status.offline ? now - writer->outage.since : 0;
    return now + sf_volume_pause_seconds(writer->volume, OUTAGE_PROBE_SECONDS, waited);
}

/* Sleeps, or does what is due while idle. The caller holds writer->monitor. */
static void await_request(struct sf_writer *writer)
{
    bool offline = writer->status.offline;
    if (!offline && !writer->group.receipt_pending) {
        if (writer->probe_at == 0)
            sf_await(&writer->monitor);
        else if (!sf_await_until(&writer->monitor, writer->probe_at) && !writer->request &&
                 !writer->stopping)
            probe_load(writer);
    } else if (!sf_await_until(&writer->monitor, next_outage_probe_at(writer))) {
        sf_unlock(&writer->monitor);
        sf_group_commit_retry_receipt(&writer->group);
        sf_status status = offline ? sf_outage_probe(&writer->outage, writer->volume) : SF_OK;
        sf_lock(&writer->monitor);
        writer->status.offline = status == SF_PENDING;
        if (status != SF_PENDING && !writer->request)
            sf_error_keep(&writer->unreported, status);
    }
}

static void *run(void *context)
{
    struct sf_writer *writer = context;
    sf_lock(&writer->monitor);
    while (writer->request || !writer->stopping) {
        struct sf_save_request *request = writer->request;
        if (!request) {
            await_request(writer);
            continue;
        }
        sf_unlock(&writer->monitor);
        if (carry_out(writer, request) && writer->attempt->rank == 0 && request->prunes)
            sf_prune_after_commit(writer->attempt);
        sf_save_request_free(request);
        sf_lock(&writer->monitor);
        writer->status.pruning = false;
        sf_notify(&writer->monitor);
    }
    sf_unlock(&writer->monitor);
    sf_prune_at_close(writer->attempt);
    return NULL;
}

sf_status sf_writer_open(struct sf_attempt *attempt, struct sf_shm_rank *rank, uint32_t ranks,
                         struct sf_neighbours neighbours, const struct sf_options *options,
                         struct sf_writer **opened)
{
    struct sf_writer *writer = sf_allocate(1, sizeof *writer);
    SF_CHECK_MEMORY(writer);
    *writer = (struct sf_writer){.attempt = attempt,
                                 .volume = attempt->catalog.volume,
                                 .rank = rank,
                                 .neighbours = neighbours,
                                 .group = {.attempt = attempt,
                                           .ranks = ranks,
                                           .timeout_seconds = (double)options->timeout_seconds},
                                 .outage.limit_seconds = (double)options->outage_seconds,
                                 .compression.mode = options->compress};
    sf_monitor_init(&writer->monitor);
    sf_status status = sf_thread_start(&writer->thread, "sf-write", run, writer);
    if (status == SF_OK) {
        *opened = writer;
        return SF_OK;
    }
    sf_monitor_destroy(&writer->monitor);
    free(writer);
    return status;
}

void sf_writer_close(struct sf_writer *writer)
{
    if (!writer)
        return;
    sf_announce(&writer->monitor, &writer->stopping);
    pthread_join(writer->thread, NULL);
    sf_monitor_destroy(&writer->monitor);
    sf_history_free(&writer->history);
    free(writer);
}

struct sf_writer_status sf_writer_status(struct sf_writer *writer)
{
    sf_lock(&writer->monitor);
    struct sf_writer_status status = writer->status;
    status.writing = writer->request;
    sf_unlock(&writer->monitor);
    return status;
}

void sf_writer_restart(struct sf_writer *writer, const struct sf_catalog *catalog,
                       const struct sf_commit *origin, int64_t safe_step, double safe_at)
{
    sf_history_load(&writer->history, catalog, origin, writer->attempt->rank);
    sf_lock(&writer->monitor);
    writer->status.dropped_step = writer->status.durable_step = -1;
    writer->status.safe_step = safe_step;
    writer->status.safe_at = safe_at;
    sf_unlock(&writer->monitor);
}

/* The host's buffers come first in a plan. */
static bool may_use_gpudirect(const struct sf_writer *writer, const struct sf_plan *plan)
{
    size_t count = plan->manifest.buffer_count;
    return count > 0 && plan->buffers[count - 1].device != SF_HOST &&
           sf_volume_reaches(writer->volume, &(struct sf_region){.size = SF_HUGE_PAGE_BYTES});
}

sf_status sf_writer_prepare(struct sf_writer *writer, struct sf_save_request *request)
{
    struct sf_snapshot *snapshot = &request->snapshot;
    struct sf_reuse_terms terms = {.step = request->id.step,
                                   .tag = sf_tag_digest(request->tag),
                                   .keep = request->prunes ? writer->attempt->keep : 0,
                                   .keep_every = writer->attempt->keep_every,
                                   .metered = writer->volume->in_bucket,
                                   .most_segments = writer->group.ranks <= FEW_RANKS
                                                        ? SF_MAX_REUSED_SEGMENTS
                                                        : SEGMENTS_WITH_MANY_RANKS};
    SF_TRY(sf_history_plan_reuse(&writer->history, snapshot, &terms, &request->reuse));
    bool by_gpudirect =
        writer->compression.mode == SF_COMPRESS_AUTO && may_use_gpudirect(writer, snapshot->plan);
    snapshot->compressed = sf_compression_is_due(&writer->compression, by_gpudirect);
    /* What cannot be retaken must be able to write any chunk that the store turns out to lack. */
    snapshot->stage_all |= request->reuse.needs_read_back || !snapshot->may_retake;
    snapshot->repacked =
        snapshot->compressed || snapshot->candidate_count > 0 || sf_wants_settled_part(snapshot);
    return SF_OK;
}

void sf_writer_submit(struct sf_writer *writer, struct sf_save_request *request)
{
    sf_lock(&writer->monitor);
    writer->request = request;
    sf_notify_and_unlock(&writer->monitor);
}

void sf_writer_give_up_on_ranks(struct sf_writer *writer)
{
    writer->group.given_up_at = sf_now_seconds();
}

void sf_writer_probe_load_at(struct sf_writer *writer, double at)
{
    sf_lock(&writer->monitor);
    if (writer->probe_at == 0 && writer->volume->ops->other_writers) {
        writer->probe_at = sf_later(at, writer->probed_at + LOAD_PROBE_SECONDS);
        sf_notify(&writer->monitor);
    }
    sf_unlock(&writer->monitor);
}

bool sf_writer_drop_for_outage(struct sf_writer *writer, int64_t step, bool durable,
                               double called_at)
{
    if (!sf_outage_allows_drop(&writer->outage, writer->volume, step, called_at))
        return false;
    sf_lock(&writer->monitor);
    writer->status.offline = true;
    writer->status.dropped_step = durable ? step : -1;
    writer->status.dropped_for = SF_UNREACHABLE;
    writer->status.dropped += durable;
    sf_notify_and_unlock(&writer->monitor);
    return true;
}

static bool reached(const struct sf_writer *writer, enum sf_until until)
{
    return !writer->request && !(until == SF_UNTIL_PRUNED && writer->status.pruning);
}

sf_status sf_writer_wait(struct sf_writer *writer, enum sf_until until, int timeout_ms)
{
    double deadline = sf_now_seconds() + timeout_ms / 1e3;
    sf_lock(&writer->monitor);
    while (!reached(writer, until) && sf_await_within(&writer->monitor, timeout_ms, deadline))
        ;
    sf_status status = reached(writer, until) ? sf_error_raise(&writer->unreported) : SF_PENDING;
    if (status != SF_PENDING)
        writer->unreported.status = SF_OK;
    sf_unlock(&writer->monitor);
    return status;
}
