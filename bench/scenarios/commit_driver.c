/*
 * Rank 0's share of a snapshot, alone: it commits parts that are already stored, and prunes the
 * snapshot before. It prints "WHAT SECONDS" for both. No other rank runs, to take the cores.
 */
#include "base/system.h"
#include "store/group_commit.h"
#include "store/pruning.h"
#include "volume/record.h"

#include <stdatomic.h>
#include <sys/socket.h>

enum { WRITERS = 8 };

static atomic_uint delay_us;

/* The library calls this in place of libc's, as if its servers were further away. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved */
ssize_t send(int fd, const void *data, size_t size, int flags)
{
    if (delay_us > 0)
        usleep(delay_us);
    return sendto(fd, data, size, flags, NULL, 0);
}

static void must(sf_status status)
{
    if (status == SF_OK)
        return;
    fprintf(stderr, "%s\n", sf_error_message());
    _exit(1);
}

struct parts {
    struct sf_volume *volume;
    struct sf_id id;
    uint32_t ranks;
    atomic_uint next;
    struct sf_receipt first;
};

static void *write_parts(void *context)
{
    struct parts *parts = context;
    for (uint32_t rank; (rank = parts->next++) < parts->ranks;) {
        struct sf_name data = {.kind = SF_KIND_DATA, .rank = rank, .id = parts->id};
        struct sf_name manifest = {.kind = SF_KIND_MANIFEST, .rank = rank, .id = parts->id};
        struct sf_receipt receipt = {.segments = {data}, .segment_count = 1};
        must(sf_record_write(parts->volume, sf_name_format(&data).text, "", 1));
        must(sf_record_write(parts->volume, sf_name_format(&manifest).text, "", 1));
        if (rank > 0)
            must(sf_receipt_write(parts->volume, parts->id, rank, &receipt));
        else
            parts->first = receipt;
    }
    return NULL;
}

static void save(struct sf_attempt *attempt, uint32_t ranks, unsigned added_us)
{
    struct parts parts = {.volume = attempt->catalog.volume, .id = attempt->last, .ranks = ranks};
    parts.id.step = ++parts.id.sequence;
    must(sf_attempt_start(attempt, parts.id));
    pthread_t threads[WRITERS];
    size_t started;
    must(sf_threads_start(threads, WRITERS, &started, "rank", write_parts, &parts));
    sf_threads_join(threads, started);

    struct sf_commit commit = {.id = parts.id};
    struct sf_name_text origin;
    struct sf_group_commit group = {.attempt = attempt, .ranks = ranks, .timeout_seconds = 600};
    sf_attempt_describe(attempt, &commit, &origin);
    delay_us = added_us;
    double since = sf_now_seconds();
    must(sf_group_commit_conclude(&group, commit, &parts.first));
    double committed_at = sf_now_seconds();
    sf_prune_after_commit(attempt);
    printf("commit %f\nprune %f\n", committed_at - since, sf_now_seconds() - committed_at);
    delay_us = 0;
}

int main(int count, char **arguments)
{
    if (count != 5) {
        fputs("usage: commit_driver LOCATION RANKS SNAPSHOTS DELAY_US\n", stderr);
        return 2;
    }
    struct sf_attempt attempt = {.keep = 1};
    must(sf_catalog_open(&attempt.catalog, arguments[1], SF_VOLUME_CREATE));
    must(sf_attempt_begin(&attempt, 1, 1));
    for (unsigned long left = strtoul(arguments[3], NULL, 10); left > 0; left--)
        save(&attempt, (uint32_t)strtoul(arguments[2], NULL, 10),
             (unsigned)strtoul(arguments[4], NULL, 10));
    sf_catalog_close(&attempt.catalog);
    sf_attempt_free(&attempt);
    return 0;
}
