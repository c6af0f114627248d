/* Ranks as threads, with tensors on the host and a simulated GPU. tests/python has real ones. */
#include "base/system.h"
#include "shm/flush.h"
#include "store/attempt.h"
#include "support/fake_gpu.h"
#include "support/faults.h"
#include "support/members.h"

#include <signal.h>
#include <unistd.h>

enum { MAX_RANKS = 6, TENSORS = 7, MAX_VALUES = 1024, LAST_STEP = 7 };

/* cmocka cannot fail a test from another thread. */
#define MUST(condition) ((condition) ? (void)0 : stop(#condition, __LINE__))

static _Noreturn void stop(const char *what, int line)
{
    fprintf(stderr, "LINE %d: %s: %s\n", line, what, sf_error_message());
    abort();
}

static struct job {
    uint64_t seed;
    uint32_t ranks, node_ranks;
    int64_t expected_step;
    bool on_mesh;   /* most tensors are shards, which some of the ranks repeat */
    bool frozen;    /* all but the first tensor; and every step is then stored */
    bool automatic; /* the schedule, with pinned memory that the test holds back */
    struct sf_monitor monitor;
    /* A rank starts a round only once it has finished the one before, so three are enough. */
    struct round {
        int64_t values[MAX_VALUES];
        uint32_t given, taken;
    } rounds[3];
} job;

struct rank {
    uint32_t number;
    uint32_t shards[TENSORS]; /* which one of each tensor it holds */
    size_t round;
    struct sf_tensor tensors[TENSORS];
    int64_t sizes[TENSORS], whole_sizes[TENSORS], offsets[TENSORS];
    bool replicated[TENSORS];
    struct sf_state state;
    sf_checkpointer *checkpointer;
    void (*work)(struct rank *rank);
};

/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter): the team sets the types */
#pragma GCC diagnostic ignored "-Wunused-parameter"

static bool start_max(void *context, const int64_t *values, size_t count, char *problem,
                      size_t size)
{
    struct round *round = &job.rounds[((struct rank *)context)->round % SF_COUNT(job.rounds)];
    MUST(count <= MAX_VALUES);
    sf_lock(&job.monitor);
    for (size_t i = 0; i < count; i++)
        if (round->given == 0 || values[i] > round->values[i])
            round->values[i] = values[i];
    round->given++;
    sf_notify(&job.monitor);
    sf_unlock(&job.monitor);
    return true;
}

static bool finish_max(void *context, int64_t *values, size_t count, char *problem, size_t size)
{
    struct round *round = &job.rounds[((struct rank *)context)->round++ % SF_COUNT(job.rounds)];
    sf_lock(&job.monitor);
    while (round->given < job.ranks)
        sf_await(&job.monitor);
    memcpy(values, round->values, count * sizeof *values);
    if (++round->taken == job.ranks)
        round->given = round->taken = 0;
    sf_unlock(&job.monitor);
    return true;
}
/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */

/* Each tensor is whole, cut along one of the two axes of a mesh, or cut among all the ranks. */
static void cut_into_shards(struct rank *rank)
{
    uint64_t ours = ~job.seed;
    for (size_t i = 0; i < TENSORS; i++) {
        uint32_t ways[] = {0, rank->number % 2, rank->number / 2, rank->number};
        size_t way = next_random(&ours) % SF_COUNT(ways);
        rank->shards[i] = ways[way];
        rank->whole_sizes[i] = rank->sizes[i] * (way > 0 ? MAX_RANKS : 1);
        rank->offsets[i] = rank->sizes[i] * rank->shards[i];
        rank->tensors[i].global_shape = &rank->whole_sizes[i];
        rank->tensors[i].global_offset = &rank->offsets[i];
    }
}

/* Sizes are the job's. Where each tensor lives, and whether it is stable, is the rank's own. */
static void make_state(struct rank *rank)
{
    static const char *const names[TENSORS] = {"a", "b", "c", "d", "e", "f", "g"};
    static const uint64_t limits[] = {1, 3000, 20000, 3 * SF_MIB};
    uint64_t ours = job.seed, own = job.seed * MAX_RANKS + rank->number;
    for (size_t i = 0; i < TENSORS; i++) {
        uint64_t limit = limits[next_random(&ours) % SF_COUNT(limits)];
        rank->sizes[i] = (int64_t)(next_random(&ours) % limit);
        rank->replicated[i] = next_random(&ours) % 4 > 0;
        rank->tensors[i] = (struct sf_tensor){
            .name = names[i],
            .dtype = "uint8",
            .data = sf_allocate((size_t)rank->sizes[i], 1),
            .shape = &rank->sizes[i],
            .dimensions = 1,
            .item_bytes = 1,
            .device = next_random(&own) % 3 ? 0 : SF_HOST,
            .flags = SF_TENSOR_TRAINED | (next_random(&own) % 2 ? SF_TENSOR_STABLE : 0)};
    }
    if (job.on_mesh)
        cut_into_shards(rank);
    rank->state = (struct sf_state){.tensors = rank->tensors, .tensor_count = TENSORS};
}

static void fill(const struct rank *rank, size_t tensor, int64_t step, uint8_t *data)
{
    uint64_t owner = rank->replicated[tensor] ? MAX_RANKS + rank->shards[tensor] : rank->number;
    step = job.frozen && tensor > 0 ? 0 : step;
    fill_random(data, (size_t)rank->sizes[tensor],
                ((uint64_t)step * TENSORS + tensor) * 2 * MAX_RANKS + owner);
}

static void set_step(struct rank *rank, int64_t step)
{
    MUST(sf_fence(rank->checkpointer, NULL) == SF_OK);
    fake_gpu_synchronize();
    for (size_t i = 0; i < TENSORS; i++)
        fill(rank, i, step, rank->tensors[i].data);
}

static void *run_rank(void *context)
{
    struct rank *rank = context;
    struct sf_team team = {rank->number, job.ranks, job.node_ranks, rank, start_max, finish_max};
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.team = &team;
    options.keep = 3;
    options.every = job.automatic ? SF_AUTO : job.frozen ? 1 : 3;
    options.compress = (job.seed + rank->number) % 3 == 0 ? SF_COMPRESS_ON : SF_COMPRESS_OFF;
    options.spare_bytes = job.seed % 2 ? 0 : SF_AUTO;
    make_state(rank);
    MUST(sf_open(location, &options, &rank->checkpointer) == SF_OK);
    rank->work(rank);
    MUST(sf_close(rank->checkpointer) == SF_OK);
    for (size_t i = 0; i < TENSORS; i++)
        free(rank->tensors[i].data);
    return NULL;
}

static void on_ranks(void (*work)(struct rank *rank))
{
    struct rank ranks[MAX_RANKS];
    pthread_t threads[MAX_RANKS];
    memset(job.rounds, 0, sizeof job.rounds);
    sf_monitor_init(&job.monitor);
    fake_gpu_start();
    fake_gpu.in_use = fake_gpu.pinning_held = job.automatic;
    for (uint32_t i = 0; i < job.ranks; i++) {
        ranks[i] = (struct rank){.number = i, .work = work};
        OK(sf_thread_start(&threads[i], "rank", run_rank, &ranks[i]));
    }
    sf_threads_join(threads, job.ranks);
    fake_gpu_stop();
    sf_monitor_destroy(&job.monitor);
}

static void train(struct rank *rank)
{
    for (int64_t step = 1; step <= LAST_STEP; step++) {
        set_step(rank, step);
        MUST(sf_step(rank->checkpointer, step, &rank->state, NULL) == SF_OK);
    }
}

static void resume(struct rank *rank)
{
    int64_t step;
    MUST(sf_restore(rank->checkpointer, &rank->state, NULL, &step) == SF_OK);
    MUST(step == job.expected_step);
    for (size_t i = 0; i < TENSORS; i++) {
        uint8_t *expected = sf_allocate((size_t)rank->sizes[i], 1);
        fill(rank, i, step, expected);
        MUST(memcmp(expected, rank->tensors[i].data, (size_t)rank->sizes[i]) == 0);
        free(expected);
    }
}

static void note_bytes(void *bytes, const struct sf_snapshot_info *info)
{
    *(uint64_t *)bytes = info->bytes;
}

static uint64_t bytes_without_repeats(void)
{
    bool seen[TENSORS][MAX_RANKS] = {0};
    uint64_t bytes = 0;
    for (uint32_t number = 0; number < job.ranks; number++) {
        struct rank rank = {.number = number};
        make_state(&rank);
        for (size_t i = 0; i < TENSORS; i++) {
            bool repeats = rank.replicated[i] && rank.sizes[i] >= 1024 && seen[i][rank.shards[i]];
            bytes += repeats ? 0 : (uint64_t)rank.sizes[i];
            seen[i][rank.shards[i]] = true;
            free(rank.tensors[i].data);
        }
    }
    return bytes;
}

TEST(whatever_the_layout_replicas_are_stored_once_and_every_rank_gets_its_own_back)
{
    for (uint64_t seed = 1; seed <= rounds(8); seed++) {
        job = (struct job){seed, 2 + (uint32_t)seed % (MAX_RANKS - 1), 1, .expected_step = 6};
        clear_location();
        on_ranks(train);
        on_ranks(resume);
        uint64_t bytes = 0;
        OK(sf_list(location, note_bytes, &bytes));
        assert_int_equal(bytes, bytes_without_repeats());
        assert_non_null(strstr(sf_next_warning(), "after step 6, up to step 7, is not stored"));
        assert_int_equal(take_warnings(""), 0);
    }
}

static void train_until_first_snapshot(struct rank *rank)
{
    struct sf_stats stats = {.size = sizeof stats};
    int64_t step = 0;
    for (bool taken = false; !taken;) {
        set_step(rank, ++step);
        MUST(sf_step(rank->checkpointer, step, &rank->state, &taken) == SF_OK);
        if (!taken)
            sf_get_stats(rank->checkpointer, &stats);
        if (step == LAST_STEP && rank->number == 0)
            fake_gpu.pinning_held = false;
    }
    MUST(step > LAST_STEP && stats.staging_bytes > 0);
    if (rank->number == 0)
        job.expected_step = step;
}

TEST(ranks_compare_their_tensors_and_pin_their_shares_before_the_first_snapshot)
{
    for (uint64_t seed = 1; seed <= rounds(2); seed++) {
        job = (struct job){seed, 2 + (uint32_t)seed % 3, 1, .automatic = true};
        clear_location();
        on_ranks(train_until_first_snapshot);
        job.automatic = false;
        on_ranks(resume);
        uint64_t bytes = 0;
        OK(sf_list(location, note_bytes, &bytes));
        assert_int_equal(bytes, bytes_without_repeats());
    }
}

TEST(shards_that_some_ranks_repeat_are_stored_once)
{
    for (uint64_t seed = 1; seed <= rounds(6); seed++) {
        job = (struct job){seed,      4 + (uint32_t)seed % 3, 1,
                           LAST_STEP, .on_mesh = true,        .frozen = true};
        clear_location();
        on_ranks(train);
        on_ranks(resume);
        uint64_t bytes = 0;
        OK(sf_list(location, note_bytes, &bytes));
        assert_int_equal(bytes, bytes_without_repeats());
        assert_int_equal(take_warnings(""), 0);
    }
}

static void note_unchanged(void *bytes, const struct sf_snapshot_info *info)
{
    *(uint64_t *)bytes += info->unchanged_bytes;
}

TEST(ranks_find_the_frozen_chunks_that_others_stored_long_ago)
{
    uint64_t unchanged_bytes = 0;
    for (uint64_t seed = 1; seed <= rounds(4); seed++) {
        job =
            (struct job){seed, 2 + (uint32_t)seed % (MAX_RANKS - 1), 1, LAST_STEP, .frozen = true};
        clear_location();
        on_ranks(train);
        on_ranks(resume);
        OK(sf_list(location, note_unchanged, &unchanged_bytes));
        assert_string_equal(listing(), "5 6 7");
        assert_int_equal(take_warnings(""), 0);
    }
    REQUIRE(unchanged_bytes > 20 * SF_MIB);
}

static void note_flush(void *step, const struct sf_flushed *flushed)
{
    OK(flushed->status);
    *(int64_t *)step = flushed->step;
}

TEST(images_outlast_the_ranks_and_are_flushed_as_one_snapshot)
{
    static const uint32_t shapes[][3] = {{1, 1}, {4, 4},       {4, 2},
                                         {3, 1}, {6, 3, true}, {4, 2, true}};
    for (uint64_t seed = 0; seed < rounds(1) * SF_COUNT(shapes); seed++) {
        const uint32_t *shape = shapes[seed % SF_COUNT(shapes)];
        job = (struct job){seed + 100, shape[0], shape[1], LAST_STEP, .on_mesh = shape[2]};
        struct sf_shm shm;
        clear_location();
        OK(sf_shm_create(&shm, 1));
        on_ranks(train);
        sf_shm_clear_progress(&shm);
        on_ranks(resume);
        REQUIRE(shm.header->entries[0].resumed_from == SF_FROM_MEMORY);
        assert_string_equal(listing(), "3 6");
        int64_t flushed = -1;
        sf_shm_flush(&shm, SF_FLUSH_NEWEST, &(struct sf_flusher){&flushed, .report = note_flush});
        sf_shm_close(&shm);
        unsetenv(SF_SHM_VARIABLE);
        REQUIRE(flushed == LAST_STEP);
        on_ranks(resume);
    }
}

TEST(images_serve_all_ranks_when_the_store_has_no_snapshot_yet)
{
    job = (struct job){3, 3, 3, .expected_step = LAST_STEP};
    struct sf_shm shm;
    OK(sf_shm_create(&shm, 1));
    on_ranks(train);
    while (count_files(".commit") > 0)
        REQUIRE(unlink(file_path(".commit", 0)) == 0);
    REQUIRE(unlink(file_path("committed", 0)) == 0);
    sf_shm_clear_progress(&shm);
    on_ranks(resume);
    sf_shm_close(&shm);
    unsetenv(SF_SHM_VARIABLE);
}

/* As if the job had died with its manifests written, and no more. */
TEST(a_flush_completes_a_snapshot_that_some_ranks_had_stored_in_their_own_way)
{
    for (uint64_t seed = 1; seed <= rounds(3); seed++) {
        job = (struct job){seed, 3, 3, LAST_STEP, .frozen = true};
        struct sf_shm shm;
        clear_location();
        OK(sf_shm_create(&shm, 1));
        on_ranks(train);
        REQUIRE(unlink(file_path(".commit", 2)) == 0);
        sf_shm_clear_progress(&shm);
        int64_t flushed = -1;
        sf_shm_flush(&shm, SF_FLUSH_NEWEST, &(struct sf_flusher){&flushed, .report = note_flush});
        sf_shm_close(&shm);
        unsetenv(SF_SHM_VARIABLE);
        REQUIRE(flushed == LAST_STEP);
        on_ranks(resume);
    }
}

static void train_until_asked(struct rank *rank)
{
    for (int64_t step = 1; !sf_stop_signal(rank->checkpointer); step++) {
        set_step(rank, step);
        if (step == 4 && rank->number == 1)
            sf_request_stop(rank->checkpointer, SIGTERM);
        MUST(sf_step(rank->checkpointer, step, &rank->state, NULL) == SF_OK);
    }
}

TEST(one_ranks_request_stops_all_at_the_next_step)
{
    job = (struct job){7, 3, 1, .expected_step = 5};
    on_ranks(train_until_asked);
    on_ranks(resume);
}

static void save_twice(struct rank *rank)
{
    for (int64_t step = 1; step <= 2; step++) {
        set_step(rank, step);
        MUST(sf_save(rank->checkpointer, step, &rank->state, "best") == SF_OK);
    }
}

static int listings_to_resume(uint32_t ranks)
{
    job = (struct job){2, ranks, 1, .expected_step = 2};
    on_ranks(save_twice);
    faults.listings = 0;
    on_ranks(resume);
    return faults.listings;
}

TEST(only_rank_0_lists_the_store_to_resume)
{
    name_directories("01");
    int of_two = listings_to_resume(2);
    name_directories("23");
    REQUIRE(of_two > 0);
    assert_int_equal(listings_to_resume(MAX_RANKS), of_two);
}

static void choose_the_first(struct rank *rank)
{
    sf_reader *reader;
    MUST(sf_resume_reader(rank->checkpointer, &(struct sf_selector){1, NULL}, &reader) == SF_OK);
    const struct sf_snapshot_info *info = sf_reader_contents(reader)->info;
    MUST(info->step == 1 && info->ranks == job.ranks && !info->tag && !info->abandoned);
    sf_reader_close(reader);
}

TEST(all_ranks_follow_rank_0_to_a_named_step_and_past_any_ranks_damage)
{
    static const char *const files[] = {".0.manifest", ".2.manifest", ".commit"};
    job = (struct job){2, 3, 1, .expected_step = 1};
    on_ranks(save_twice);
    on_ranks(choose_the_first);
    for (size_t i = 0; i < SF_COUNT(files); i++) {
        flip_bit(file_path(files[i], 1), 80);
        on_ranks(resume);
        REQUIRE(take_warnings("passing over step 2") > 0);
        flip_bit(file_path(files[i], 1), 80);
    }
}

TEST(another_rank_lists_the_store_only_once_it_has_been_superseded)
{
    struct model model;
    struct sf_attempt attempt = {.last.attempt = 1, .rank = 1};
    model_init(&model, 1);
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &attempt.catalog.volume));
    /* The third job prunes the second one's marker. */
    for (int64_t number = 1; number <= 3; number++) {
        sf_checkpointer *checkpointer = open_run(1, SF_START_APPEND);
        OK(save_step(checkpointer, &model, number, NULL));
        OK(sf_close(checkpointer));
        faults.listings = 0;
        assert_int_equal(sf_attempt_check_standing(&attempt), number > 1 ? SF_SUPERSEDED : SF_OK);
        assert_int_equal(faults.listings > 0, number > 1);
    }
    sf_catalog_close(&attempt.catalog);
    model_free(&model);
}

MAIN(ENTRY(ranks_compare_their_tensors_and_pin_their_shares_before_the_first_snapshot),
     MIRRORED(only_rank_0_lists_the_store_to_resume),
     ENTRY(all_ranks_follow_rank_0_to_a_named_step_and_past_any_ranks_damage),
     ENTRY(another_rank_lists_the_store_only_once_it_has_been_superseded),
     ENTRY(whatever_the_layout_replicas_are_stored_once_and_every_rank_gets_its_own_back),
     ENTRY(shards_that_some_ranks_repeat_are_stored_once),
     ENTRY(ranks_find_the_frozen_chunks_that_others_stored_long_ago),
     ENTRY(a_flush_completes_a_snapshot_that_some_ranks_had_stored_in_their_own_way),
     ENTRY(images_serve_all_ranks_when_the_store_has_no_snapshot_yet),
     ENTRY(images_outlast_the_ranks_and_are_flushed_as_one_snapshot),
     ENTRY(one_ranks_request_stops_all_at_the_next_step))
