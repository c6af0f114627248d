/*
 * Digests the buffers that other ranks hold too, and compares them. The buffers that the same ranks
 * hold are compared as a whole, and one by one only if that finds a difference.
 */
#include "plan/replicas.h"

#include "device/task_list.h"
#include "plan/holders.h"

/* A group whose buffers would take the exchange past this many words counts as wholly different. */
#define MAX_BOUNDS ((size_t)1 << 22)
#define NO_BOUNDS SIZE_MAX

/* What a rank tells the others of one group. */
struct report {
    uint64_t signature; /* of the ranks, and of the buffers in their order */
    uint64_t sum, buffer_count;
    uint64_t rank;
};

/* The reports of one group, by rising rank. */
struct verdict {
    const struct report *first, *end;
    bool same;
    size_t bounds; /* where its buffers' come in the exchange, if it is not all the same */
};

struct comparison {
    const struct sf_plan *plan;
    uint64_t *holders, *sums; /* of each buffer; the first is 0 unless it is compared */
    size_t group_count;
    uint64_t group_holders[SF_MAX_REPLICA_GROUPS];
    struct report own[SF_MAX_REPLICA_GROUPS];
    struct verdict verdicts[SF_MAX_REPLICA_GROUPS];
    struct sf_rows reports;
    uint64_t *bounds; /* the largest sum of each buffer, and the complement of the least */
};

uint64_t sf_replicas_signature(const struct sf_plan *plan)
{
    uint64_t signature = 0;
    for (size_t i = 0; i < plan->manifest.tensor_count; i++) {
        const struct sf_buffer *buffer = sf_buffer_led_by(plan, i);
        if (buffer && buffer->replicable)
            signature = sf_mix(signature, buffer->identity, 0);
    }
    return signature;
}

/* ---- Digesting ---- */

static bool is_compared_on(const struct comparison *self, size_t chunk, int device)
{
    uint32_t buffer = self->plan->sources[chunk].buffer;
    return self->holders[buffer] && self->plan->buffers[buffer].device == device;
}

static void add_digest(struct comparison *self, size_t chunk, struct sf_digest digest)
{
    uint64_t *sum = &self->sums[self->plan->sources[chunk].buffer];
    *sum = sf_mix(*sum, digest.low, digest.high);
}

static sf_status digest_on_gpu(struct comparison *self, int ordinal, void *stream)
{
    const struct sf_manifest *manifest = &self->plan->manifest;
    struct sf_device *device;
    struct sf_task_list list = {0};
    SF_TRY(sf_device_get(ordinal, &device));
    SF_TRY(sf_check_not_recording(device, stream));
    SF_TRY(sf_task_list_reserve(&list, device, manifest->chunk_count));
    size_t count = 0;
    for (size_t i = 0; i < manifest->chunk_count; i++)
        if (is_compared_on(self, i, ordinal))
            list.tasks[count++] = (struct sf_kernel_task){.source = self->plan->sources[i].data,
                                                          .size = manifest->chunks[i].stored_bytes};
    sf_status status = device->ops->launch(device, stream, SF_KERNEL_DIGEST, list.tasks, count);
    if (status == SF_OK)
        status = device->ops->await_stream(device, stream);
    const struct sf_kernel_task *task = list.tasks;
    for (size_t i = 0; status == SF_OK && i < manifest->chunk_count; i++)
        if (is_compared_on(self, i, ordinal))
            add_digest(self, i, task++->digest);
    sf_task_list_free(&list, device);
    return status;
}

static sf_status digest_buffers(struct comparison *self, const struct sf_streams *streams)
{
    const struct sf_plan *plan = self->plan;
    for (size_t i = 0; i < plan->manifest.chunk_count; i++)
        if (is_compared_on(self, i, SF_HOST))
            add_digest(self, i,
                       sf_digest_of(plan->sources[i].data, plan->manifest.chunks[i].stored_bytes));
    int done = SF_HOST;
    for (size_t i = 0; i < plan->manifest.buffer_count; i++) {
        if (self->holders[i] && plan->buffers[i].device > done) {
            done = plan->buffers[i].device;
            SF_TRY(digest_on_gpu(self, done, sf_stream_of(streams, done)));
        }
    }
    return SF_OK;
}

/* ---- Comparing ---- */

/* Steps through a group's buffers, in the order that all its ranks have. Start `tensor` at 0. */
static bool next_buffer(const struct comparison *self, size_t group, size_t *tensor, size_t *buffer)
{
    while (*tensor < self->plan->manifest.tensor_count) {
        *buffer = self->plan->manifest.tensors[*tensor].buffer;
        if (sf_buffer_led_by(self->plan, (*tensor)++) &&
            self->holders[*buffer] == self->group_holders[group])
            return true;
    }
    return false;
}

static void form_groups(struct comparison *self, const struct sf_tensor_set *differed)
{
    for (size_t i = 0; i < self->plan->manifest.buffer_count; i++) {
        size_t group = 0;
        while (group < self->group_count && self->group_holders[group] != self->holders[i])
            group++;
        if (group == SF_MAX_REPLICA_GROUPS ||
            sf_tensor_set_has_hash(differed, self->plan->buffers[i].identity))
            self->holders[i] = 0;
        if (self->holders[i] && group == self->group_count)
            self->group_holders[self->group_count++] = self->holders[i];
    }
}

static struct report report_on(const struct comparison *self, size_t group, uint32_t rank)
{
    struct report report = {.signature = self->group_holders[group], .rank = rank};
    for (size_t tensor = 0, buffer; next_buffer(self, group, &tensor, &buffer);) {
        report.signature = sf_mix(report.signature, self->plan->buffers[buffer].identity, 0);
        report.sum = sf_mix(report.sum, self->sums[buffer], 0);
        report.buffer_count++;
    }
    return report;
}

static int report_order(const void *a, const void *b)
{
    const struct report *x = a;
    const struct report *y = b;
    return x->signature != y->signature ? SF_COMPARE(x->signature, y->signature)
                                        : SF_COMPARE(x->rank, y->rank);
}

/* Every rank judges all groups, so that all give each the same place. Returns the bounds' number.
 */
static size_t judge(struct comparison *self)
{
    struct report *reports = (struct report *)self->reports.words;
    size_t count = self->reports.count * self->reports.width * sizeof(uint64_t) / sizeof *reports;
    size_t bound_count = 0;
    sf_sort(reports, count, sizeof *reports, report_order);
    for (const struct report *at = reports; at < reports + count;) {
        struct verdict verdict = {.first = at, .same = true, .bounds = NO_BOUNDS};
        for (; at < reports + count && at->signature == verdict.first->signature; at++)
            verdict.same &= at->sum == verdict.first->sum;
        verdict.end = at;
        if (!verdict.same && verdict.first->buffer_count <= (MAX_BOUNDS - bound_count) / 2) {
            verdict.bounds = bound_count;
            bound_count += 2 * verdict.first->buffer_count;
        }
        for (size_t group = 0; group < self->group_count; group++)
            if (self->own[group].signature == verdict.first->signature)
                self->verdicts[group] = verdict;
    }
    return bound_count;
}

static sf_status compare_buffers(struct comparison *self, struct sf_ranks *ranks,
                                 struct sf_round round, size_t bound_count)
{
    self->bounds = sf_allocate(bound_count, sizeof *self->bounds);
    SF_TRY(sf_ranks_vote(ranks, round, self->bounds ? SF_OK : sf_fail_memory()));
    SF_CHECK_MEMORY(self->bounds);
    for (size_t group = 0; group < self->group_count; group++) {
        size_t at = self->verdicts[group].bounds;
        for (size_t tensor = 0, buffer;
             at != NO_BOUNDS && next_buffer(self, group, &tensor, &buffer); at += 2) {
            self->bounds[at] = self->sums[buffer];
            self->bounds[at + 1] = ~self->sums[buffer];
        }
    }
    return sf_ranks_max_many(ranks, self->bounds, bound_count);
}

/* ---- The outcome ---- */

/* Takes the group's ranks from `least` to before `end`. This rank is among them. */
static struct sf_sharers sharers_among(const struct verdict *verdict, uint32_t rank, uint32_t least,
                                       uint32_t end, size_t most_writers)
{
    struct sf_sharers sharers = {0};
    for (const struct report *at = verdict->first; at < verdict->end; at++) {
        if (at->rank < least || at->rank >= end)
            continue;
        if (sharers.writer_count == 0 || (at->rank > rank && sharers.next <= rank))
            sharers.next = (uint32_t)at->rank;
        if (sharers.writer_count < most_writers)
            sharers.writers[sharers.writer_count++] = (uint32_t)at->rank;
    }
    return sharers;
}

static void describe_ranks(const struct comparison *self, const struct verdict *verdict,
                           const struct sf_team *team, struct sf_replica_group *group)
{
    /* A manifest names only so many others, however many groups its rank is in. */
    size_t most_groups = self->reports.width * sizeof(uint64_t) / sizeof(struct report);
    size_t most_writers = SF_MAX_PEERS / sf_max(most_groups, 1);
    uint32_t first_here = team->rank - team->rank % team->node_ranks, machines = 0;
    group->in_job = sharers_among(verdict, team->rank, 0, team->ranks, most_writers);
    group->on_machine =
        sharers_among(verdict, team->rank, first_here, first_here + team->node_ranks, most_writers);
    for (const struct report *at = verdict->first; at < verdict->end; at++)
        machines +=
            at == verdict->first || at->rank / team->node_ranks != at[-1].rank / team->node_ranks;
    group->on_every_machine = machines == team->ranks / team->node_ranks;
}

static sf_status adopt(struct sf_replicas *replicas, const struct comparison *self, size_t number,
                       const struct sf_team *team)
{
    const struct verdict *verdict = &self->verdicts[number];
    struct sf_replica_group *group = &replicas->groups[replicas->group_count++];
    describe_ranks(self, verdict, team, group);
    const uint64_t *bounds = verdict->bounds == NO_BOUNDS ? NULL : self->bounds + verdict->bounds;
    for (size_t tensor = 0, buffer, i = 0; next_buffer(self, number, &tensor, &buffer); i += 2) {
        bool same = verdict->same || (bounds && bounds[i] == ~bounds[i + 1]);
        SF_TRY(sf_tensor_set_add_hash(same ? &group->same : &replicas->differed,
                                      self->plan->buffers[buffer].identity));
    }
    sf_tensor_set_sort(&group->same);
    sf_tensor_set_sort(&replicas->differed);
    return SF_OK;
}

static void forget_groups(struct sf_replicas *replicas)
{
    while (replicas->group_count > 0)
        sf_tensor_set_free(&replicas->groups[--replicas->group_count].same);
}

static sf_status compare(struct sf_replicas *replicas, struct comparison *self,
                         struct sf_ranks *ranks, struct sf_round round,
                         const struct sf_streams *streams)
{
    form_groups(self, &replicas->differed);
    sf_status status = digest_buffers(self, streams);
    for (size_t group = 0; group < self->group_count; group++)
        self->own[group] = report_on(self, group, ranks->team.rank);
    SF_TRY(sf_ranks_gather_rows(ranks, round, status, (const uint64_t *)self->own,
                                self->group_count * sizeof *self->own / sizeof(uint64_t),
                                &self->reports));
    size_t bound_count = judge(self);
    if (bound_count > 0)
        SF_TRY(compare_buffers(self, ranks, round, bound_count));
    replicas->comparisons++;
    replicas->signature = sf_replicas_signature(self->plan);
    forget_groups(replicas);
    for (size_t group = 0; group < self->group_count; group++)
        SF_TRY(adopt(replicas, self, group, &ranks->team));
    return SF_OK;
}

sf_status sf_replicas_compare(struct sf_replicas *replicas, struct sf_ranks *ranks,
                              struct sf_round round, sf_status status, const struct sf_plan *plan,
                              const struct sf_streams *streams)
{
    size_t count = plan ? plan->manifest.buffer_count : 0;
    struct comparison self = {.plan = plan,
                              .holders = sf_allocate(count, sizeof *self.holders),
                              .sums = sf_allocate(count, sizeof *self.sums)};
    bool ready = plan && self.holders && self.sums;
    if (status == SF_OK && !ready)
        status = sf_fail_memory();
    status = sf_find_holders(ranks, round, status, plan, self.holders);
    if (status == SF_OK && ready)
        status = compare(replicas, &self, ranks, round, streams);
    free(self.bounds);
    free(self.reports.words);
    free(self.sums);
    free(self.holders);
    return status;
}

void sf_replicas_free(struct sf_replicas *replicas)
{
    forget_groups(replicas);
    sf_tensor_set_free(&replicas->differed);
}
