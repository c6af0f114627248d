#include "snapshot/writer.h"

#include "base/log.h"

#include <inttypes.h>

#define PROBE_SECONDS 1.0
enum { TORN_NAMES_SHOWN = 3 };

void sf_order_free(struct sf_order *order)
{
    if (!order)
        return;
    sf_plan_free(&order->plan);
    free(order->tag);
    free(order->extra);
    free(order);
}

static void on_written(struct sf_io *io, sf_status status)
{
    sf_capture_release(io->owner, (struct sf_block *)((char *)io - offsetof(struct sf_block, io)),
                       status);
}

static struct sf_index index_of(const struct sf_plan *plan)
{
    return (struct sf_index){plan->manifest.chunks, plan->manifest.chunk_count, plan->data_bytes};
}

static sf_status create_segment(struct sf_writer *writer, struct sf_order *order, struct sf_id *id,
                                struct sf_segment **segment)
{
    struct sf_volume *volume = writer->attempt.catalog.volume;
    struct sf_manifest *manifest = &order->plan.manifest;
    SF_TRY(sf_attempt_next(&writer->attempt, order->step, id));
    manifest->segments = sf_allocate(1, sizeof *manifest->segments);
    if (!manifest->segments)
        return sf_fail_memory();
    manifest->segments[manifest->segment_count++] =
        (struct sf_name){.kind = SF_KIND_DATA, .id = *id};
    struct sf_index index = index_of(&order->plan);
    return volume->ops->create(volume, sf_name_format(manifest->segments).text,
                               sf_index_segment_bytes(&index), segment);
}

static sf_status write_data(struct sf_writer *writer, struct sf_order *order, struct sf_id *id)
{
    struct sf_segment *segment = NULL;
    sf_capture_report(writer->capture, create_segment(writer, order, id, &segment));
    for (struct sf_block *block; (block = sf_capture_next(writer->capture)) && segment;) {
        bool direct = block->direct_digests;
        block->io =
            (struct sf_io){.write = true,
                           .data = direct ? block->spare : block->slot->buffer.data,
                           .region = direct ? &block->spare_area->region : &block->slot->buffer,
                           .digests = block->direct_digests,
                           .offset = block->offset,
                           .size = block->size,
                           .done = on_written,
                           .owner = writer->capture};
        segment->volume->ops->submit(segment, &block->io);
    }
    sf_status status = sf_capture_finish(writer->capture);
    struct sf_index index = index_of(&order->plan);
    if (status == SF_OK)
        status = sf_index_seal(segment, &index);
    sf_segment_close(segment);
    return status;
}

/* Flags and names the tensors that were torn. Returns whether copying them at the call can help. */
static bool blame_tensors(struct sf_plan *plan)
{
    struct sf_manifest *manifest = &plan->manifest;
    bool curable = true;
    for (size_t i = 0; i < plan->block_count; i++) {
        const struct sf_block *block = &plan->blocks[i];
        for (size_t j = block->first_chunk; j < block->first_chunk + block->chunk_count; j++) {
            if (!plan->sources[j].torn)
                continue;
            curable &= block->stable;
            plan->sources[manifest->first_chunk[plan->sources[j].buffer]].torn = true;
        }
    }
    size_t count = 0;
    sf_error_set("%s", "");
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        struct sf_stored_tensor *stored = &manifest->tensors[i];
        if (stored->span_bytes == 0 || !plan->sources[manifest->first_chunk[stored->buffer]].torn)
            continue;
        stored->tensor.flags |= SF_STORED_RESTLESS;
        if (count++ < TORN_NAMES_SHOWN)
            sf_error_append("%s%.300s", count > 1 ? ", " : "", stored->tensor.name);
    }
    if (count > TORN_NAMES_SHOWN)
        sf_error_append(" and %zu more", count - TORN_NAMES_SHOWN);
    return curable;
}

/* SF_OK if the snapshot is merely dropped. */
static sf_status handle_tear(struct sf_writer *writer, struct sf_order *order)
{
    if (!blame_tensors(&order->plan) || !order->may_retake) {
        sf_error_append(
            " changed during the call. Wait for other streams and threads before it; if "
            "there are none, test the GPU and the host's memory");
        return SF_TORN;
    }
    sf_warn("dropped the snapshot of step %" PRId64 ": %s changed before the optimizer step. It is "
            "retaken at the next step, and from now on that is copied at the call. Or call fence() "
            "before the change",
            order->step, sf_error_message());
    return sf_restless_learn(&writer->restless, &order->plan.manifest);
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

static sf_status explain(struct sf_writer *writer, const struct sf_order *order, struct sf_id id,
                         sf_status status)
{
    struct sf_error cause = {0};
    sf_error_keep(&cause, status);
    /* What stays on a server that is away goes before the next snapshot. */
    if (id.attempt > 0 && status != SF_UNREACHABLE &&
        sf_attempt_discard(&writer->attempt, id) == SF_SUPERSEDED)
        status = SF_SUPERSEDED;
    else
        sf_error_raise(&cause);
    sf_error_prefix("cannot save step %" PRId64 " to %s", order->step,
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

static bool may_drop(struct sf_writer *writer, const struct sf_order *order, sf_status status)
{
    return (status == SF_LOST ? order->may_retake : status == SF_UNREACHABLE && order->may_skip) &&
           sf_outage_allows_drop(&writer->outage, writer->attempt.catalog.volume, order->step,
                                 order->called_at);
}

/* Returns whether it was committed. */
static bool carry_out(struct sf_writer *writer, struct sf_order *order)
{
    struct sf_commit commit = {.tag = order->tag, .meta = writer->meta, .extra = order->extra};
    struct sf_index index = index_of(&order->plan);
    commit.stored_bytes = sf_index_segment_bytes(&index);
    sf_status status = write_data(writer, order, &commit.id);
    if (status == SF_OK)
        status = sf_attempt_commit(&writer->attempt, &order->plan.manifest, commit);
    sf_status outcome = status;
    if (status == SF_TORN)
        status = handle_tear(writer, order);
    else if (may_drop(writer, order, status))
        status = SF_OK;
    if (status != SF_OK)
        status = explain(writer, order, commit.id, status);
    bool committed = outcome == SF_OK, dropped = status == SF_OK && !committed;

    sf_lock(&writer->monitor);
    sf_error_keep(&writer->unreported, status);
    writer->dropped_step = dropped ? order->step : -1;
    writer->dropped_for = outcome;
    writer->offline = dropped && outcome == SF_UNREACHABLE;
    writer->stats.dropped += dropped;
    writer->stats.failed += status != SF_OK;
    if (committed) {
        writer->outage.since = 0;
        writer->stats.committed++;
        writer->stats.durable_step = order->step;
        writer->stats.written_bytes += commit.stored_bytes;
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
    if (!writer->offline) {
        sf_await(&writer->monitor);
    } else if (!sf_await_until(&writer->monitor, sf_now_seconds() + PROBE_SECONDS)) {
        sf_unlock(&writer->monitor);
        sf_status status = sf_outage_probe(&writer->outage, writer->attempt.catalog.volume);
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
        if (carry_out(writer, order) &&
            sf_attempt_prune(&writer->attempt, &writer->policy) != SF_OK)
            sf_warn("old snapshots stay in %s for now: %s",
                    writer->attempt.catalog.volume->location, sf_error_message());
        sf_order_free(order);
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
    sf_attempt_free(&writer->attempt);
    sf_restless_free(&writer->restless);
}

void sf_writer_submit(struct sf_writer *writer, struct sf_order *order)
{
    sf_lock(&writer->monitor);
    writer->stats.state_bytes = order->plan.state_bytes;
    writer->order = order;
    sf_notify(&writer->monitor);
    sf_unlock(&writer->monitor);
}

static bool reached(const struct sf_writer *writer, enum sf_until until)
{
    return !writer->order && !(until == SF_UNTIL_PRUNED && writer->pruning);
}

sf_status sf_writer_wait(struct sf_writer *writer, enum sf_until until, int timeout_ms)
{
    double deadline = sf_now_seconds() + timeout_ms / 1e3;
    sf_lock(&writer->monitor);
    while (!reached(writer, until)) {
        if (timeout_ms < 0)
            sf_await(&writer->monitor);
        else if (!sf_await_until(&writer->monitor, deadline))
            break;
    }
    sf_status status = reached(writer, until) ? sf_error_raise(&writer->unreported) : SF_PENDING;
    if (status != SF_PENDING)
        writer->unreported.status = SF_OK;
    sf_unlock(&writer->monitor);
    return status;
}
