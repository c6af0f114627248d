/* Digests the buffers that may be replicated, and compares them between the ranks. */
#include "plan/replicas.h"

#include "device/task_list.h"

static uint64_t mix(uint64_t sum, uint64_t first, uint64_t second)
{
    uint64_t words[] = {sum, first, second};
    return sf_digest_of(words, sizeof words).low;
}

static const struct sf_buffer *candidate(const struct sf_plan *plan, size_t tensor)
{
    const struct sf_buffer *buffer = sf_buffer_led_by(plan, tensor);
    return buffer && buffer->replicable ? buffer : NULL;
}

uint64_t sf_replicas_signature(const struct sf_plan *plan)
{
    uint64_t signature = 0;
    for (size_t i = 0; i < plan->manifest.tensor_count; i++) {
        const struct sf_buffer *buffer = candidate(plan, i);
        const char *name = plan->manifest.tensors[i].tensor.name;
        if (buffer)
            signature = mix(signature, sf_digest_of(name, strlen(name)).low, buffer->size);
    }
    return signature;
}

static bool is_compared_on(const struct sf_plan *plan, size_t chunk, int device)
{
    const struct sf_buffer *buffer = &plan->buffers[plan->sources[chunk].buffer];
    return buffer->replicable && buffer->device == device;
}

static sf_status digest_on_gpu(const struct sf_plan *plan, int ordinal, void *stream,
                               uint64_t *sums)
{
    const struct sf_manifest *manifest = &plan->manifest;
    struct sf_device *device;
    struct sf_task_list list = {0};
    SF_TRY(sf_device_get(ordinal, &device));
    SF_TRY(sf_check_not_recording(device, stream));
    SF_TRY(sf_task_list_reserve(&list, device, manifest->chunk_count));
    size_t count = 0;
    for (size_t i = 0; i < manifest->chunk_count; i++)
        if (is_compared_on(plan, i, ordinal))
            list.tasks[count++] = (struct sf_kernel_task){.source = plan->sources[i].data,
                                                          .size = manifest->chunks[i].stored_bytes};
    sf_status status = device->ops->launch(device, stream, SF_KERNEL_DIGEST, list.tasks, count);
    if (status == SF_OK)
        status = device->ops->await_stream(device, stream);
    const struct sf_kernel_task *task = list.tasks;
    for (size_t i = 0; status == SF_OK && i < manifest->chunk_count; i++) {
        if (!is_compared_on(plan, i, ordinal))
            continue;
        uint64_t *sum = &sums[plan->sources[i].buffer];
        *sum = mix(*sum, task->digest.low, task->digest.high);
        task++;
    }
    sf_task_list_free(&list, device);
    return status;
}

/* Sets one sum of digests for each buffer. */
static sf_status digest_buffers(const struct sf_plan *plan, const struct sf_streams *streams,
                                uint64_t *sums)
{
    for (size_t i = 0; i < plan->manifest.chunk_count; i++) {
        if (!is_compared_on(plan, i, SF_HOST))
            continue;
        const struct sf_source *source = &plan->sources[i];
        struct sf_digest digest = sf_digest_of(source->data, plan->manifest.chunks[i].stored_bytes);
        sums[source->buffer] = mix(sums[source->buffer], digest.low, digest.high);
    }
    int done = SF_HOST;
    for (size_t i = 0; i < plan->manifest.buffer_count; i++) {
        const struct sf_buffer *buffer = &plan->buffers[i];
        if (buffer->replicable && buffer->device > done) {
            done = buffer->device;
            SF_TRY(digest_on_gpu(plan, done, sf_stream_of(streams, done), sums));
        }
    }
    return SF_OK;
}

static sf_status sort_out(struct sf_replicas *replicas, struct sf_ranks *ranks,
                          const struct sf_plan *plan, const uint64_t *sums, uint64_t *bounds)
{
    size_t count = 0;
    for (size_t i = 0; i < plan->manifest.tensor_count; i++) {
        const struct sf_buffer *buffer = candidate(plan, i);
        if (buffer) {
            bounds[count++] = sums[buffer - plan->buffers];
            bounds[count++] = ~sums[buffer - plan->buffers];
        }
    }
    SF_TRY(sf_ranks_max_many(ranks, bounds, count));
    for (size_t i = 0; i < plan->manifest.tensor_count; i++) {
        if (!candidate(plan, i))
            continue;
        const char *name = plan->manifest.tensors[i].tensor.name;
        bool same = bounds[0] == ~bounds[1] && !sf_tensor_set_has(&replicas->differed, name);
        SF_TRY(sf_tensor_set_add(same ? &replicas->same : &replicas->differed, name));
        bounds += 2;
    }
    sf_tensor_set_sort(&replicas->same);
    sf_tensor_set_sort(&replicas->differed);
    return SF_OK;
}

sf_status sf_replicas_compare(struct sf_replicas *replicas, struct sf_ranks *ranks,
                              struct sf_round round, sf_status status, const struct sf_plan *plan,
                              const struct sf_streams *streams)
{
    size_t count = plan ? plan->manifest.buffer_count : 0;
    uint64_t *sums = sf_allocate(3 * count, sizeof *sums);
    if (status == SF_OK && plan)
        status = sums ? digest_buffers(plan, streams, sums) : sf_fail_memory();
    status = sf_ranks_vote(ranks, round, status);
    uint64_t signatures[SF_ROUND_VALUES] = {0};
    if (status == SF_OK && plan) {
        replicas->comparisons++;
        sf_tensor_set_free(&replicas->same);
        replicas->signature = signatures[0] = sf_replicas_signature(plan);
        signatures[1] = ~signatures[0];
        status = sf_ranks_max(ranks, round, signatures);
    }
    /* Ranks that hold different tensors, as the stages of a pipeline do, have no replicas. */
    if (status == SF_OK && sums && signatures[0] == ~signatures[1] && signatures[0] != 0)
        status = sort_out(replicas, ranks, plan, sums, sums + count);
    free(sums);
    return status;
}

void sf_replicas_free(struct sf_replicas *replicas)
{
    sf_tensor_set_free(&replicas->same);
    sf_tensor_set_free(&replicas->differed);
}
