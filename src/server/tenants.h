/* Who may use a server, and how much of its drive. Run RUN of tenant T is the folder T/RUN. */
#pragma once

#include "base/suggest.h"
#include "base/system.h"
#include "net/key.h"
#include "net/run_name.h"
#include "volume/volume.h"

#include <stdatomic.h>

struct sf_tenant {
    char name[SF_TENANT_BYTES];
    uint64_t quota_bytes; /* or 0 for none */
    struct sf_tenant *next;

    /* Removals are not subtracted: the drives are measured again before anything is refused. */
    struct sf_monitor space;
    uint64_t charged_bytes, reserved_bytes;

    size_t slots, waiting;                  /* under the pool's lock */
    size_t descriptors;                     /* under the server's */
    atomic_uint_fast64_t moved_bytes[2][2]; /* by whether written, then by whether over RDMA */
};

/* One line of the keys file. A tenant may have several. */
struct sf_credential {
    struct sf_key key;
    struct sf_tenant *tenant;
    bool read_only;
};

struct sf_tenants {
    struct sf_tenant *first;
    size_t count;
    struct sf_credential *credentials;
    size_t credential_count, credential_capacity;
};

/* With no `keys_path` there is one tenant, the server's own user. Free them after a failure too. */
sf_status sf_tenants_load(struct sf_tenants *tenants, const char *keys_path);
sf_status sf_tenants_of_key(struct sf_tenants *tenants, const struct sf_key *key);
void sf_tenants_free(struct sf_tenants *tenants);

/* An sf_key_finder. The key is the start of its credential. */
const struct sf_key *sf_tenants_find(void *tenants, const char *identity, size_t length);

/* The most of `total` that one tenant may hold, so that the others always find some. */
static inline size_t sf_tenant_share(const struct sf_tenants *tenants, size_t total)
{
    return tenants->count > 1 ? total - (total + 3) / 4 : total;
}

/* Brackets the making of a file or a run. Settle only after SF_OK. */
sf_status sf_tenant_reserve(struct sf_tenant *tenant, struct sf_volume *store, uint64_t bytes);
void sf_tenant_settle(struct sf_tenant *tenant, uint64_t bytes);

/* What its quota has left for segments that are stored `copies` times, or UINT64_MAX. */
uint64_t sf_tenant_room_bytes(struct sf_tenant *tenant, struct sf_volume *store, size_t copies);

struct sf_run_usage {
    char directory_name[SF_MAX_RUN_BYTES + 1]; /* first, so that these sort as names do */
    uint64_t bytes;
    int64_t newest_commit_ms, first_attempt_ms; /* since 1970, or 0 */
};

sf_status sf_tenant_each_run(const struct sf_tenant *tenant, struct sf_volume *store,
                             void (*visit)(void *context, const struct sf_run_usage *run),
                             void *context);

/* Of this tenant's runs alone. */
struct sf_hint sf_tenant_suggest_run(const struct sf_tenant *tenant, struct sf_volume *store,
                                     const char *run);
