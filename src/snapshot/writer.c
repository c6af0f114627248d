#include "snapshot/writer.h"

#include "base/log.h"

#include <inttypes.h>

#define PROBE_SECONDS 1.0

static void submit(struct sf_segment *segment, struct sf_block *block,
                   void (*done)(struct sf_io *io, sf_status status), void *owner)
{
    bool direct = block->direct_digests;
    block->io = (struct sf_io){.write = true,
                               .data = direct ? block->spare : block->slot->buffer.data,
                               .region = direct ? &block->spare_area->region : &block->slot->buffer,
                               .digests = block->direct_digests,
                               .offset = block->offset,
                               .size = block->size,
                               .done = done,
                               .owner = owner};
    segment->volume->ops->submit(segment, &block->io);
}

static void release_block(struct sf_io *io, sf_status status)
{
    sf_capture_release(io->owner, (struct sf_block *)((char *)io - offsetof(struct sf_block, io)),
                       status);
}

/* Each block is written as soon as it is staged, and its slot is then free again. */
static sf_status write_from_capture(struct sf_writer *writer, struct sf_order *order,
                                    struct sf_segment *segment, sf_status created)
{
    sf_capture_report(writer->capture, created);
    for (struct sf_block *block; (block = sf_capture_next(writer->capture)) && segment;)
        submit(segment, block, release_block, writer->capture);
    return sf_order_judge(order, sf_capture_finish(writer->capture), &writer->restless);
}

struct writes {
    struct sf_monitor monitor;
    size_t pending;
    struct sf_error error;
};

static void count_block(struct sf_io *io, sf_status status)
{
    struct writes *writes = io->owner;
    sf_lock(&writes->monitor);
    sf_error_keep(&writes->error, status);
    writes->pending--;
    sf_notify(&writes->monitor);
    sf_unlock(&writes->monitor);
}

/* The capture is free for the next snapshot meanwhile. */
static sf_status write_from_image(struct sf_plan *plan, struct sf_segment *segment)
{
    struct writes writes = {0};
    sf_monitor_init(&writes.monitor);
    sf_lock(&writes.monitor);
    for (size_t i = 0; writes.error.status == SF_OK && i < plan->block_count; i++) {
        if (plan->blocks[i].size == 0)
            continue;
        writes.pending++;
        sf_unlock(&writes.monitor);
        submit(segment, &plan->blocks[i], count_block, &writes);
        sf_lock(&writes.monitor);
    }
    while (writes.pending > 0)
        sf_await(&writes.monitor);
    sf_unlock(&writes.monitor);
    sf_monitor_destroy(&writes.monitor);
    return sf_error_raise(&writes.error);
}

static sf_status start_snapshot(struct sf_writer *writer, struct sf_order *order)
{
    sf_joint_pay(&writer->joint);
    return order->id.attempt > 0 ? sf_attempt_start(&writer->attempt, order->id)
                                 : sf_attempt_next(&writer->attempt, order->id.step, &order->id);
}

static sf_status create_segment(struct sf_writer *writer, struct sf_order *order,
                                struct sf_segment **segment)
{
    struct sf_volume *volume = writer->attempt.catalog.volume;
    SF_TRY(start_snapshot(writer, order));
    return volume->ops->create(volume, sf_order_name_segments(order).text,
                               sf_plan_segment_bytes(&order->plan), segment);
}

static sf_status write_data(struct sf_writer *writer, struct sf_order *order)
{
    struct sf_error captured = {0};
    if (order->kept)
        sf_error_keep(&captured, sf_keeper_await(writer->keeper, order));
    if (captured.status != SF_OK) {
        /* So that what other ranks write of it is cleared away later. */
        (void)start_snapshot(writer, order);
        return sf_error_raise(&captured);
    }
    struct sf_segment *segment = NULL;
    sf_status status = create_segment(writer, order, &segment);
    if (!order->kept)
        status = write_from_capture(writer, order, segment, status);
    else if (status == SF_OK)
        status = write_from_image(&order->plan, segment);
    if (status == SF_OK)
        status = sf_order_seal(order, segment);
    sf_segment_close(segment);
    return status;
}

static sf_status store(struct sf_writer *writer, struct sf_order *order, struct sf_receipt *receipt)
{
    struct sf_attempt *attempt = &writer->attempt;
    const struct sf_manifest *manifest = &order->plan.manifest;
    sf_status status = write_data(writer, order);
    *receipt = status == SF_OK ? sf_order_receipt(order) : (struct sf_receipt){0};
    struct sf_commit commit = {
        .id = order->id, .tag = order->tag, .meta = writer->meta, .extra = order->extra};
    if (writer->joint.ranks == 1)
        return status == SF_OK ? sf_attempt_commit(attempt, manifest, commit, receipt) : status;
    if (status == SF_OK)
        status =
            sf_manifest_write(attempt->catalog.volume, manifest, order->id, attempt->rank, receipt);
    sf_receipt_fail(receipt, status);
    struct sf_name_text origin;
    sf_attempt_describe(attempt, &commit, &origin);
    return sf_joint_conclude(&writer->joint, commit, receipt);
}

/* The step that this job last committed or resumed from, if the store still lists it; or -1. */
static int64_t last_intact_step(const struct sf_writer *writer)
{
    const struct sf_attempt *attempt = &writer->attempt;
    int64_t step = writer->stats.durable_step >= 0 ? writer->stats.durable_step
                   : attempt->origin.resumed       ? attempt->origin.id.step
                                                   : -1;
    for (size_t i = 0; i < attempt->catalog.snapshot_count; i++)
        if (attempt->catalog.snapshots[i].id.step == step)
            return step;
    return -1;
}

static sf_status explain(struct sf_writer *writer, const struct sf_order *order, sf_status status)
{
    struct sf_id id = order->id;
    struct sf_error cause = {0};
    sf_error_keep(&cause, status);
    /* What stays on a server that is away goes before the next snapshot. */
    if (id.attempt > 0 && status != SF_UNREACHABLE &&
        sf_attempt_discard(&writer->attempt, id) == SF_SUPERSEDED)
        status = SF_SUPERSEDED;
    else
        sf_error_raise(&cause);
    sf_error_prefix("cannot save step %" PRId64 " to %s", order->id.step,
                    writer->attempt.catalog.volume->location);

    int64_t intact = last_intact_step(writer);
    if (intact >= 0 && status != SF_SUPERSEDED)
        sf_error_append(". Step %" PRId64 " is intact", intact);
    if (status == SF_NO_SPACE)
        sf_error_append(". Free some space");
    if (status == SF_NO_SPACE && writer->policy.keep > 1)
        sf_error_append(" or lower keep=%" PRIu64, writer->policy.keep);
    /* The caller made no mistake, whatever a system call said. */
    return status == SF_INVALID ? SF_IO : status;
}

/* Warns if so. */
static bool may_drop(struct sf_writer *writer, const struct sf_order *order, sf_status status)
{
    if (!order->may_retake)
        return false;
    if (status == SF_TORN)
        sf_order_warn_torn(order);
    if (status == SF_MISMATCH)
        sf_warn("dropped the snapshot of step %" PRId64 ": %s. It is retaken, and from now on each "
                "rank stores its own",
                order->id.step, sf_error_message());
    if (status == SF_LOST || (status == SF_UNREACHABLE && order->may_skip))
        return sf_outage_allows_drop(&writer->outage, writer->attempt.catalog.volume,
                                     order->id.step, order->called_at);
    return status == SF_TORN || status == SF_MISMATCH;
}

/* Returns whether it was committed. */
static bool carry_out(struct sf_writer *writer, struct sf_order *order)
{
    struct sf_receipt receipt;
    sf_status outcome = store(writer, order, &receipt);
    sf_status status = outcome == SF_OK || may_drop(writer, order, outcome)
                           ? SF_OK
                           : explain(writer, order, outcome);
    if (outcome == SF_OK && *receipt.text)
        sf_warn("step %" PRId64 " has diverged: %s. It is stored, and restore() will pass over it. "
                "If that is by design, pass check_finite=False",
                order->id.step, receipt.text);
    bool committed = outcome == SF_OK, dropped = status == SF_OK && !committed;

    struct sf_seat *seat = writer->keeper->seat;
    if (seat) {
        seat->writing = status != SF_OK;
        seat->superseded |= status == SF_SUPERSEDED;
    }
    sf_lock(&writer->monitor);
    sf_error_keep(&writer->unreported, status);
    writer->dropped_step = dropped ? order->id.step : -1;
    writer->dropped_for = outcome;
    writer->offline = dropped && outcome == SF_UNREACHABLE;
    writer->stats.dropped += dropped;
    writer->stats.failed += status != SF_OK;
    if (committed) {
        writer->outage.since = 0;
        if (!*receipt.text)
            writer->durable = order->id;
        writer->stats.committed++;
        writer->stats.durable_step = order->id.step;
        writer->stats.written_bytes += receipt.stored_bytes;
        writer->stats.durable_seconds = sf_now_seconds() - order->called_at;
    }
    writer->order = NULL;
    writer->pruning = true;
    sf_notify(&writer->monitor);
    sf_unlock(&writer->monitor);
    return committed;
}

/* Entered and left with the lock. */
static void await_order(struct sf_writer *writer)
{
    bool offline = writer->offline;
    if (!offline && !writer->joint.owes) {
        sf_await(&writer->monitor);
    } else if (!sf_await_until(&writer->monitor, sf_now_seconds() + PROBE_SECONDS)) {
        sf_unlock(&writer->monitor);
        sf_joint_pay(&writer->joint);
        sf_status status =
            offline ? sf_outage_probe(&writer->outage, writer->attempt.catalog.volume) : SF_OK;
        sf_lock(&writer->monitor);
        writer->offline = status == SF_PENDING;
        if (status != SF_PENDING && !writer->order)
            sf_error_keep(&writer->unreported, status);
    }
}

static void *run(void *context)
{
    struct sf_writer *writer = context;
    sf_lock(&writer->monitor);
    while (writer->order || !writer->stopping) {
        struct sf_order *order = writer->order;
        if (!order) {
            await_order(writer);
            continue;
        }
        sf_unlock(&writer->monitor);
        if (carry_out(writer, order) && writer->attempt.rank == 0 &&
            sf_attempt_prune(&writer->attempt, &writer->policy) != SF_OK)
            sf_warn("old snapshots stay in %s for now: %s",
                    writer->attempt.catalog.volume->location, sf_error_message());
        sf_order_retire(order);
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
    sf_names_free(&writer->restless);
}

void sf_writer_submit(struct sf_writer *writer, struct sf_order *order)
{
    sf_lock(&writer->monitor);
    writer->order = order;
    sf_notify(&writer->monitor);
    sf_unlock(&writer->monitor);
}

bool sf_writer_do_without(struct sf_writer *writer, int64_t step, bool durable, double called_at)
{
    if (!sf_outage_allows_drop(&writer->outage, writer->attempt.catalog.volume, step, called_at))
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
    return !writer->order && !(until == SF_UNTIL_PRUNED && writer->pruning);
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
