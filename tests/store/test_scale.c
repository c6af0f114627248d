/* What a commit and a prune cost with many ranks or many snapshots, counted and not timed. */
#include "base/overlap.h"
#include "store/group_commit.h"
#include "store/lease.h"
#include "store/pruning.h"
#include "store/tagging.h"
#include "support/faults.h"
#include "support/members.h"
#include "volume/raw/raw.h"
#include "volume/record.h"

#include <unistd.h>

static struct model model;

__attribute__((constructor)) static void make_model(void)
{
    model_init(&model, 100);
}

static void begin(struct sf_attempt *attempt, uint64_t keep)
{
    uint32_t number;
    *attempt = (struct sf_attempt){.keep = keep, .follow_newest = true};
    OK(sf_catalog_open(&attempt->catalog, location, SF_VOLUME_CREATE));
    OK(sf_attempt_choose(attempt, &number));
    OK(sf_attempt_begin(attempt, number, INT32_MAX));
}

static void end(struct sf_attempt *attempt)
{
    sf_volume_close(attempt->catalog.volume);
    sf_attempt_free(attempt);
}

/* ---- Many ranks ---- */

enum { RANKS = 140 };

struct snapshot {
    struct sf_volume *volume;
    struct sf_id id;
    struct sf_receipt first;
};

static sf_status write_part(void *context, size_t rank)
{
    struct snapshot *it = context;
    struct sf_name data = {.kind = SF_KIND_DATA, .rank = (uint32_t)rank, .id = it->id};
    struct sf_name manifest = {.kind = SF_KIND_MANIFEST, .rank = (uint32_t)rank, .id = it->id};
    struct sf_receipt receipt = {.bytes = rank, .segments = {data}, .segment_count = 1};
    SF_TRY(sf_record_write(it->volume, sf_name_format(&data).text, NULL, 0));
    SF_TRY(sf_record_write(it->volume, sf_name_format(&manifest).text, NULL, 0));
    if (rank > 0)
        return sf_receipt_write(it->volume, it->id, (uint32_t)rank, &receipt);
    it->first = receipt;
    return SF_OK;
}

/* The counts start when all but rank 0 are done. */
static void commit_ranks(struct sf_attempt *attempt, uint32_t ranks)
{
    struct snapshot snapshot = {attempt->catalog.volume, attempt->last, {0}};
    snapshot.id.step = ++snapshot.id.sequence;
    OK(sf_attempt_start(attempt, snapshot.id));
    OK(sf_overlap(ranks, 8, write_part, &snapshot));
    struct sf_commit commit = {.id = snapshot.id};
    struct sf_name_text origin;
    sf_attempt_describe(attempt, &commit, &origin);
    faults_reset();
    struct sf_group_commit group = {.attempt = attempt, .ranks = ranks, .timeout_seconds = 60};
    OK(sf_group_commit_conclude(&group, commit, &snapshot.first));
    const struct sf_commit *stored;
    OK(sf_catalog_newest(&attempt->catalog, &stored));
    REQUIRE(stored->manifest_count == ranks && stored->bytes == ranks * (ranks - 1) / 2);
}

/* Its phases are commits, manifests, data and receipts. Returns the requests of the commit. */
static int commit_and_prune_many_ranks(void)
{
    struct sf_attempt attempt;
    begin(&attempt, 1);
    commit_ranks(&attempt, RANKS);
    int requests = faults.requests;
    commit_ranks(&attempt, 2);
    faults_reset();
    take_warnings("");
    sf_prune_after_commit(&attempt);
    assert_int_equal(take_warnings(""), 0);
    OK(sf_catalog_refresh(&attempt.catalog));
    assert_int_equal(attempt.catalog.entry_count, 2 + 1 + 2 * 2 + 1);
    end(&attempt);
    return requests;
}

TEST(a_directory_is_synced_once_for_each_phase_of_a_prune)
{
    commit_and_prune_many_ranks();
    assert_int_equal(faults.directory_syncs, 4);
    assert_int_equal(faults.unsafe_steps, 0);
}

TEST(a_raw_drive_is_flushed_once_for_each_phase_of_a_prune)
{
    make_blank_file(member_paths[0], 256 * SF_MIB);
    OK(sf_raw_format(member_paths[0], 16 * SF_KIB, false, &(struct sf_raw_header){0}));
    snprintf(location, sizeof location, "%.500s/run", member_paths[0]);
    commit_and_prune_many_ranks();
    assert_int_equal(faults.data_syncs, 4);
}

TEST(a_mirror_of_servers_takes_fewer_requests_than_there_are_ranks)
{
    start_member_server(0, "0", 0, "a");
    start_member_server(1, "12", 0, "b");
    name_servers("01");
    assert_in_range(commit_and_prune_many_ranks(), 1, RANKS);
    assert_in_range(faults.requests, 1, RANKS / 2);
    assert_int_equal(faults.directory_syncs, 3 * 4);
}

TEST(receipts_are_found_without_a_listing_once_a_run_is_large)
{
    struct sf_attempt attempt;
    struct sf_lease lease = {0};
    begin(&attempt, 0);
    OK(sf_lease_take(&lease, attempt.catalog.volume, attempt.last));
    attempt.leased = true;
    for (int i = 0; i < 9; i++)
        commit_ranks(&attempt, 2);
    struct sf_group_commit group = {.attempt = &attempt, .ranks = 5, .timeout_seconds = 0.05};
    struct snapshot snapshot = {attempt.catalog.volume, attempt.last, {0}};
    snapshot.id.step = ++snapshot.id.sequence;
    OK(sf_attempt_start(&attempt, snapshot.id));
    for (size_t rank = 0; rank < group.ranks; rank += 2)
        OK(write_part(&snapshot, rank));
    FAILS(sf_group_commit_write(&group, (struct sf_commit){.id = snapshot.id}, &snapshot.first),
          SF_RANKS, "from rank 1, 3. Look");
    commit_ranks(&attempt, 20);
    assert_int_equal(faults.listings, 0);
    sf_lease_release(&lease);
    end(&attempt);
}

/* ---- Many snapshots ---- */

static int64_t step;

static sf_status save_next(sf_checkpointer *job)
{
    return save_step(job, &model, ++step, NULL);
}

static sf_checkpointer *start_job_with(uint64_t snapshots)
{
    sf_checkpointer *job = open_run(snapshots, SF_START_RESUME);
    for (step = 0; step < (int64_t)snapshots;)
        OK(save_next(job));
    return job;
}

/* Each listing has all the snapshots, so the more there are, the fewer listings there must be. */
TEST(the_names_listed_for_each_save_do_not_grow_with_the_snapshots_retained)
{
    enum { KEEP = 64, SAVES = 20, FILES = 3, MOST_UNSWEPT = KEEP / 16 };
    sf_checkpointer *job = start_job_with(KEEP);
    faults_reset();
    for (int i = 0; i < SAVES; i++) {
        OK(save_next(job));
        assert_int_equal(count_files(".commit"), KEEP);
        assert_in_range(count_files(".data"), KEEP, KEEP + MOST_UNSWEPT);
    }
    assert_int_equal(faults.listings, 4 * SAVES / (MOST_UNSWEPT + 1));
    while (count_files(".data") == KEEP)
        OK(save_next(job));
    OK(sf_close(job));
    assert_int_equal(count_files(""), KEEP * FILES + 2);
    assert_int_equal(restored_step(&model), step);
}

static void take_over(void)
{
    struct sf_attempt successor;
    begin(&successor, 0);
    end(&successor);
}

static void take_over_after_a_killed_start(void)
{
    put_file("attempt-2.sf.part", "");
    take_over();
}

/* In a bucket, a heartbeat that was held up writes the first job's marker again. */
static void take_over_twice_and_prune(void)
{
    struct sf_attempt successor;
    take_over();
    begin(&successor, 0);
    sf_prune_leftovers(&successor);
    end(&successor);
    assert_int_equal(count_files("attempt-"), 1);
    put_file("attempt-1.sf", "");
}

TEST(a_job_that_does_not_list_is_fenced_all_the_same)
{
    void (*const ways[])(void) = {take_over, take_over_after_a_killed_start,
                                  take_over_twice_and_prune};
    for (size_t i = 0; i < SF_COUNT(ways); i++) {
        clear_location();
        sf_checkpointer *job = start_job_with(10);
        ways[i]();
        FAILS(save_next(job), SF_SUPERSEDED, "taken over");
        (void)sf_close(job);
        assert_string_equal(listing(), "1 2 3 4 5 6 7 8 9 10");
    }
}

/* Without the notice, the tag's record stands for the commit. */
TEST(a_tag_set_between_listings_keeps_its_snapshot)
{
    enum { KEEP = 32 };
    sf_checkpointer *job = start_job_with(KEEP);
    for (size_t tagged = 0; tagged < 2; tagged++) {
        bool noticed = tagged == 1;
        do
            OK(save_next(job));
        while (count_files(".data") > KEEP + tagged || step < KEEP + 2);
        struct sf_catalog catalog;
        OK(sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
        struct sf_id id = catalog.snapshots[tagged].id;
        OK(sf_tag_set(&catalog, noticed ? "noticed" : "unnoticed", id));
        if (!noticed)
            REQUIRE(unlink(file_path(".0.0.pin", 0)) == 0);
        for (int i = 0; i < 4; i++)
            OK(save_next(job));
        OK(sf_catalog_refresh(&catalog));
        OK(sf_catalog_load_all(&catalog));
        REQUIRE(sf_catalog_find(&catalog, id) && sf_catalog_find(&catalog, id)->status == SF_OK);
        assert_int_equal(sf_catalog_lacks_commit(&catalog, id), !noticed);
        sf_catalog_close(&catalog);
    }
    OK(sf_close(job));
}

static const struct sf_volume_ops *real_ops;
static const char *doomed;

static sf_status seal_and_lose(struct sf_segment *segment)
{
    SF_TRY(real_ops->seal(segment));
    return sf_name_is(segment->name, SF_KIND_COMMIT)
               ? real_ops->remove(segment->volume, doomed, true)
               : SF_OK;
}

TEST(a_commit_without_a_listing_sees_that_its_base_or_its_own_file_has_gone)
{
    struct sf_attempt attempt;
    struct sf_lease lease = {0};
    begin(&attempt, 0);
    struct sf_volume *volume = attempt.catalog.volume;
    struct sf_volume_ops ops = *(real_ops = volume->ops);
    ops.seal = seal_and_lose;
    volume->ops = &ops;
    doomed = "nothing";
    OK(sf_lease_take(&lease, volume, attempt.last));
    attempt.leased = true;
    for (int i = 0; i < 11; i++)
        commit_ranks(&attempt, 1);
    REQUIRE(attempt.unlisted);
    for (int own = 0; own < 2; own++) {
        struct sf_commit commit = {.id = attempt.last};
        commit.id.step = ++commit.id.sequence;
        OK(sf_attempt_start(&attempt, commit.id));
        struct sf_receipt receipt = {.base = attempt.catalog.snapshots[0].id};
        struct sf_name_text name = own ? sf_name_of(SF_KIND_MANIFEST, commit.id)
                                       : sf_name_of(SF_KIND_COMMIT, receipt.base);
        doomed = name.text;
        FAILS(sf_attempt_commit(&attempt, &(struct sf_manifest){.values = ""}, commit, &receipt),
              SF_LOST, (own ? "gone already" : "removed just then"));
    }
    sf_lease_release(&lease);
    end(&attempt);
}

MAIN(ENTRY(a_directory_is_synced_once_for_each_phase_of_a_prune),
     MIRRORED(a_raw_drive_is_flushed_once_for_each_phase_of_a_prune),
     MIRRORED(a_mirror_of_servers_takes_fewer_requests_than_there_are_ranks),
     ENTRY(receipts_are_found_without_a_listing_once_a_run_is_large),
     ENTRY(the_names_listed_for_each_save_do_not_grow_with_the_snapshots_retained),
     ENTRY(a_job_that_does_not_list_is_fenced_all_the_same),
     ENTRY(a_tag_set_between_listings_keeps_its_snapshot),
     ENTRY(a_commit_without_a_listing_sees_that_its_base_or_its_own_file_has_gone))
