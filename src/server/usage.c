/* What a tenant has on the drive, and its quota. */
#include "base/util.h"
#include "server/tenants.h"
#include "store/name.h"

#define SETTLE_SECONDS 30.0

struct runs {
    struct sf_run_usage *all;
    size_t count, capacity;
    sf_status status;
};

static void merge(struct sf_run_usage *into, const struct sf_run_usage *other)
{
    into->bytes += other->bytes;
    if (other->newest_commit_ms > into->newest_commit_ms)
        into->newest_commit_ms = other->newest_commit_ms;
    if (into->first_attempt_ms == 0 ||
        (other->first_attempt_ms != 0 && other->first_attempt_ms < into->first_attempt_ms))
        into->first_attempt_ms = other->first_attempt_ms;
}

static void add_to_run(void *context, const struct sf_stored *stored)
{
    struct runs *runs = context;
    struct sf_run_usage usage = {
        .bytes = stored->bytes,
        .newest_commit_ms = sf_name_is(stored->name, SF_KIND_COMMIT) ? stored->time_ms : 0,
        .first_attempt_ms = sf_name_is(stored->name, SF_KIND_ATTEMPT) ? stored->time_ms : 0};
    snprintf(usage.directory_name, sizeof usage.directory_name, "%s",
             strchr(stored->folder, '/') + 1);
    if (runs->count > 0 &&
        strcmp(runs->all[runs->count - 1].directory_name, usage.directory_name) == 0)
        merge(&runs->all[runs->count - 1], &usage);
    else if (runs->status == SF_OK &&
             (runs->status = sf_grow(&runs->all, runs->count, &runs->capacity, sizeof usage)) ==
                 SF_OK)
        runs->all[runs->count++] = usage;
}

static int run_order(const void *a, const void *b)
{
    return strcmp(a, b);
}

sf_status sf_tenant_each_run(const struct sf_tenant *tenant, struct sf_volume *store,
                             void (*visit)(void *context, const struct sf_run_usage *run),
                             void *context)
{
    struct runs runs = {0};
    (void)store->ops->survey(store, tenant->name, add_to_run, &runs);
    /* A run comes once from each drive. */
    sf_sort(runs.all, runs.count, sizeof *runs.all, run_order);
    for (size_t i = 0; runs.status == SF_OK && i < runs.count; i++) {
        if (i + 1 < runs.count && run_order(&runs.all[i], &runs.all[i + 1]) == 0)
            merge(&runs.all[i + 1], &runs.all[i]);
        else
            visit(context, &runs.all[i]);
    }
    free(runs.all);
    return runs.status;
}

static void add_bytes(void *total, const struct sf_stored *stored)
{
    *(uint64_t *)total += stored->bytes;
}

static bool fits(const struct sf_tenant *tenant, uint64_t bytes)
{
    return tenant->charged_bytes + tenant->reserved_bytes + bytes <= tenant->quota_bytes;
}

/* The caller holds tenant->space. */
static void measure(struct sf_tenant *tenant, struct sf_volume *store)
{
    tenant->charged_bytes = 0;
    (void)store->ops->survey(store, tenant->name, add_bytes, &tenant->charged_bytes);
}

uint64_t sf_tenant_room_bytes(struct sf_tenant *tenant, struct sf_volume *store, size_t copies)
{
    if (tenant->quota_bytes == 0)
        return UINT64_MAX;
    sf_lock(&tenant->space);
    measure(tenant, store);
    uint64_t used_bytes = tenant->charged_bytes + tenant->reserved_bytes;
    sf_unlock(&tenant->space);
    uint64_t bytes = (tenant->quota_bytes - sf_min(used_bytes, tenant->quota_bytes)) / copies;
    return bytes - bytes % store->grain_bytes;
}

sf_status sf_tenant_reserve(struct sf_tenant *tenant, struct sf_volume *store, uint64_t bytes)
{
    if (tenant->quota_bytes == 0)
        return SF_OK;
    sf_lock(&tenant->space);
    /* A file that is being made would be counted twice. */
    double deadline = sf_now_seconds() + SETTLE_SECONDS;
    while (!fits(tenant, bytes) && tenant->reserved_bytes > 0 &&
           sf_await_until(&tenant->space, deadline))
        continue;
    if (!fits(tenant, bytes))
        measure(tenant, store);
    sf_status status = SF_OK;
    if (fits(tenant, bytes))
        tenant->reserved_bytes += bytes;
    else
        status = sf_fail(SF_NO_SPACE, "tenant %s has used %s of its quota of %s, and this needs %s",
                         tenant->name,
                         sf_format_bytes(tenant->charged_bytes + tenant->reserved_bytes).text,
                         sf_format_bytes(tenant->quota_bytes).text, sf_format_bytes(bytes).text);
    sf_unlock(&tenant->space);
    return status;
}

void sf_tenant_settle(struct sf_tenant *tenant, uint64_t bytes)
{
    if (tenant->quota_bytes == 0)
        return;
    sf_lock(&tenant->space);
    tenant->reserved_bytes -= bytes;
    tenant->charged_bytes += bytes;
    sf_notify_and_unlock(&tenant->space);
}
