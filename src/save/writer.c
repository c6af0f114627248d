#include "save/writer.h"

#include "base/log.h"
#include "save/write_data.h"
#include "store/pruning.h"

#include <inttypes.h>

#define PROBE_SECONDS 1.0
#define LOOK_SECONDS 0.25

static sf_status start_snapshot(struct sf_writer *writer, struct sf_save_request *request)
{
    sf_group_commit_retry_receipt(&writer->group);
    SF_TRY(sf_attempt_start(&writer->attempt, request->id));
    if (writer->attempt.rank == 0 && request->prunes)
        sf_prune_to_fit(&writer->attempt);
    return SF_OK;
}

static sf_status write_data(struct sf_writer *writer, struct sf_save_request *request,
                            struct sf_placement *placement)
{
    struct sf_error error = {0};
    if (request->kept)
        sf_error_keep(&error, sf_memory_writer_await(writer->memory_writer, request));
    /* After a failure too, so that what other ranks write of it is cleared away later. */
    sf_error_keep(&error, start_snapshot(writer, request));
    sf_save_request_name_segments(request);
    sf_error_keep(&error, sf_placement_open(placement));
    return sf_write_data(request, placement, request->kept ? NULL : writer->capture,
                         &writer->unstable, sf_error_raise(&error));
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
    struct sf_attempt *attempt = &writer->attempt;
    struct sf_commit commit = sf_save_request_commit(request, writer->meta);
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

static sf_status store(struct sf_writer *writer, struct sf_save_request *request,
                       struct sf_receipt *receipt)
{
    struct sf_placement placement = {.plan = &request->plan,
                                     .history = &writer->history,
                                     .reuse = &request->reuse,
                                     .attempt = request->prunes ? &writer->attempt : NULL,
                                     .volume = writer->volume};
    struct sf_chunk_history next = {0};
    *receipt = (struct sf_receipt){0};
    double since = sf_now_seconds();
    sf_status status = write_data(writer, request, &placement);
    if (status == SF_OK)
        status = describe(writer, request, &placement, receipt, &next);
    if (status == SF_OK && !(request->reuse.needs_read_back && request->plan.candidate_count > 0))
        sf_compression_note(&writer->compression, request->compress,
                            receipt->bytes - receipt->bytes_by_cause[SF_UNCHANGED],
                            sf_now_seconds() - since);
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
    /* Whatever went wrong may have harmed more than this one. */
    for (enum sf_age age = 0; age < SF_AGES && status != SF_TORN && status != SF_MISMATCH; age++)
        writer->history.ancestors[age].verified_at = 0;
    return status;
}

/* The step that this job last committed or resumed from, if the store still has it; or -1. */
static int64_t last_intact_step(const struct sf_writer *writer, sf_status failure)
{
    const struct sf_attempt *attempt = &writer->attempt;
    struct sf_id id = writer->stats.durable_step >= 0 ? writer->committed : attempt->origin.id;
    bool can_tell = id.attempt > 0 && (attempt->rank == 0 || failure != SF_UNREACHABLE);
    return can_tell && sf_attempt_sees(attempt, id) ? id.step : -1;
}

static sf_status explain(struct sf_writer *writer, const struct sf_save_request *request,
                         sf_status status)
{
    struct sf_id id = request->id;
    struct sf_error cause = {0};
    sf_error_keep(&cause, status);
    /* What stays on a server that is away goes before the next snapshot. */
    if (status != SF_UNREACHABLE && sf_attempt_discard(&writer->attempt, id) == SF_SUPERSEDED) {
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
    if (status == SF_NO_SPACE && writer->attempt.keep == SF_AUTO)
        sf_error_append(" or pass keep=1");
    else if (status == SF_NO_SPACE && writer->attempt.keep > 1)
        sf_error_append(" or lower keep=%" PRIu64, writer->attempt.keep);
    /* The caller made no mistake, whatever a system call said. */
    return status == SF_INVALID ? SF_IO : status;
}

/* Any rank may be the one that removes them, so several cannot go by whether they did. */
static bool older_ones_give_way(struct sf_writer *writer)
{
    bool removed = sf_prune_for_space(&writer->attempt);
    return writer->group.ranks > 1 ? writer->attempt.keep == SF_AUTO : removed;
}

/* Warns if so. */
static bool may_drop(struct sf_writer *writer, const struct sf_save_request *request,
                     sf_status status)
{
    writer->retaken_for_space = status == SF_NO_SPACE && request->prunes &&
                                older_ones_give_way(writer) && !writer->retaken_for_space;
    if (!request->may_retake)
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

    struct sf_rank_entry *entry = writer->memory_writer->entry;
    if (entry) {
        entry->writing = status != SF_OK;
        entry->superseded |= status == SF_SUPERSEDED;
    }
    sf_lock(&writer->monitor);
    sf_error_keep(&writer->unreported, status);
    writer->dropped_step = dropped ? request->id.step : -1;
    writer->dropped_for = outcome;
    writer->offline = dropped && outcome == SF_UNREACHABLE;
    writer->stats.dropped += dropped;
    writer->stats.failed += status != SF_OK;
    if (committed) {
        writer->outage.since = 0;
        writer->retaken_for_space = false;
        if (!*receipt.text)
            writer->durable = request->id;
        writer->committed = request->id;
        writer->stats.committed++;
        writer->stats.durable_step = request->id.step;
        writer->stats.written_bytes += receipt.stored_bytes;
        writer->stats.durable_seconds = sf_now_seconds() - request->called_at;
        writer->stats.unchanged_bytes += receipt.bytes_by_cause[SF_UNCHANGED];
        writer->stats.compressed = request->compress;
        writer->load = (struct sf_store_load){
            .bytes = writer->group.ranks > 1 ? writer->group.stored_bytes : receipt.stored_bytes,
            .seconds = writer->stats.durable_seconds};
        if (!*receipt.text) {
            writer->safe_step = request->id.step;
            writer->safe_at = request->called_at;
        }
    }
    writer->request = NULL;
    writer->pruning = true;
    sf_notify(&writer->monitor);
    sf_unlock(&writer->monitor);
    return committed;
}

/* Jobs that wait for the same one each linger for a while of their own, so that one goes first. */
static void probe_load(struct sf_writer *writer)
{
    struct sf_volume *volume = writer->volume;
    writer->look_at = 0;
    sf_unlock(&writer->monitor);
    uint32_t others = volume->ops->other_writers(volume);
    double now = sf_now_seconds();
    sf_lock(&writer->monitor);
    writer->looked_at = now;
    writer->load.other_writers = others;
    if (others > 0)
        writer->load.crowded_until = now + LOOK_SECONDS * (2 + 4 * sf_random_share());
}

/* This and that are entered and left with the lock. */
static void await_request(struct sf_writer *writer)
{
    bool offline = writer->offline;
    if (!offline && !writer->group.receipt_pending) {
        if (writer->look_at == 0)
            sf_await(&writer->monitor);
        else if (!sf_await_until(&writer->monitor, writer->look_at) && !writer->request &&
                 !writer->stopping)
            probe_load(writer);
    } else if (!sf_await_until(&writer->monitor, sf_now_seconds() + PROBE_SECONDS)) {
        sf_unlock(&writer->monitor);
        sf_group_commit_retry_receipt(&writer->group);
        sf_status status = offline ? sf_outage_probe(&writer->outage, writer->volume) : SF_OK;
        sf_lock(&writer->monitor);
        writer->offline = status == SF_PENDING;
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
        if (carry_out(writer, request) && writer->attempt.rank == 0 && request->prunes)
            sf_prune_after_commit(&writer->attempt);
        sf_save_request_retire(request);
        sf_lock(&writer->monitor);
        writer->pruning = false;
        sf_notify(&writer->monitor);
    }
    sf_unlock(&writer->monitor);
    return NULL;
}

sf_status sf_writer_start(struct sf_writer *writer)
{
    sf_monitor_init(&writer->monitor);
    writer->dropped_step = writer->stats.durable_step = -1;
    sf_status status = sf_thread_start(&writer->thread, "sf-write", run, writer);
    if (status != SF_OK)
        sf_monitor_destroy(&writer->monitor);
    return status;
}

void sf_writer_stop(struct sf_writer *writer)
{
    sf_lock(&writer->monitor);
    writer->stopping = true;
    sf_notify(&writer->monitor);
    sf_unlock(&writer->monitor);
    pthread_join(writer->thread, NULL);
    sf_monitor_destroy(&writer->monitor);
    sf_tensor_set_free(&writer->unstable);
    sf_history_free(&writer->history);
}

void sf_writer_submit(struct sf_writer *writer, struct sf_save_request *request)
{
    sf_lock(&writer->monitor);
    writer->request = request;
    sf_notify(&writer->monitor);
    sf_unlock(&writer->monitor);
}

void sf_writer_probe_load_at(struct sf_writer *writer, double at)
{
    if (writer->look_at > 0 || !writer->volume->ops->other_writers)
        return;
    writer->look_at = sf_later(at, writer->looked_at + LOOK_SECONDS);
    sf_notify(&writer->monitor);
}

bool sf_writer_drop_for_outage(struct sf_writer *writer, int64_t step, bool durable,
                               double called_at)
{
    if (!sf_outage_allows_drop(&writer->outage, writer->volume, step, called_at))
        return false;
    sf_lock(&writer->monitor);
    writer->offline = true;
    writer->dropped_step = durable ? step : -1;
    writer->dropped_for = SF_UNREACHABLE;
    writer->stats.dropped += durable;
    sf_notify(&writer->monitor);
    sf_unlock(&writer->monitor);
    return true;
}

static bool reached(const struct sf_writer *writer, enum sf_until until)
{
    return !writer->request && !(until == SF_UNTIL_PRUNED && writer->pruning);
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
