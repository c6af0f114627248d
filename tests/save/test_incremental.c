/* Snapshots that share their unchanged chunks, with and without compression. */
#include "store/retention.h"
#include "store/verify.h"
#include "support/fake_gpu.h"
#include "support/faults.h"
#include "support/fixture.h"

#include <errno.h>
#include <unistd.h>

enum { TENSORS = 6, MOST_STEPS = 64, HOT = 0 };
/* A segment's index, and a manifest. */
#define OVERHEAD_BYTES (32 * SF_KIB)

static struct job {
    uint64_t seed;
    struct sf_options options;
    struct sf_tensor tensors[TENSORS];
    int64_t sizes[TENSORS];
    struct sf_state state;
    sf_checkpointer *checkpointer;
    int64_t step;
    struct sf_digest digests[MOST_STEPS]; /* of the state at each step */
} job;

static uint64_t below(uint64_t limit)
{
    return next_random(&job.seed) % limit;
}

/* Floats of a few exponents, so that they compress. */
static void scramble(size_t tensor, size_t at, size_t size)
{
    uint8_t *data = (uint8_t *)job.tensors[tensor].data + at;
    fill_random(data, size, next_random(&job.seed));
    for (size_t i = 1; i < size; i += 2)
        data[i] = 0x3c;
}

static void change(size_t tensor)
{
    scramble(tensor, 0, 2 * (size_t)job.sizes[tensor]);
}

static struct sf_digest digest_state(void)
{
    struct sf_digest each[TENSORS];
    for (size_t i = 0; i < TENSORS; i++)
        each[i] = sf_digest_of(job.tensors[i].data, 2 * (size_t)job.sizes[i]);
    return sf_digest_of(each, sizeof each);
}

static void begin(uint64_t seed, uint64_t keep, const uint64_t *bytes)
{
    static const char *const names[TENSORS] = {"hot", "b", "c", "d", "e", "f"};
    job = (struct job){.seed = seed, .options = SF_OPTIONS_DEFAULT};
    job.options.every = 1;
    job.options.keep = keep;
    job.state = (struct sf_state){.tensors = job.tensors, .tensor_count = TENSORS};
    for (size_t i = 0; i < TENSORS; i++) {
        job.sizes[i] = (int64_t)bytes[i] / 2;
        job.tensors[i] = (struct sf_tensor){.name = names[i],
                                            .dtype = "bfloat16",
                                            .data = sf_allocate(bytes[i], 1),
                                            .shape = &job.sizes[i],
                                            .dimensions = 1,
                                            .item_bytes = 2,
                                            .device = i % 2 ? 0 : SF_HOST,
                                            .flags = i > 2 ? SF_TENSOR_STABLE : 0};
        change(i);
    }
    clear_location();
    fake_gpu_start();
}

static const uint64_t mostly_frozen[TENSORS] = {50000, SF_MIB + 2, 200000, 3000, 0, 300000};
#define FROZEN_BYTES (SF_MIB + 503002)

static void resume(void)
{
    OK(sf_close(job.checkpointer));
    OK(sf_open(location, &job.options, &job.checkpointer));
    OK(sf_restore(job.checkpointer, &job.state, NULL, &job.step));
    REQUIRE(job.step == 0 || sf_digest_equal(digest_state(), job.digests[job.step]));
}

static void end(void)
{
    OK(sf_close(job.checkpointer));
    fake_gpu_stop();
    for (size_t i = 0; i < TENSORS; i++)
        free(job.tensors[i].data);
}

static sf_status settle(sf_status status)
{
    OK(sf_fence(job.checkpointer, NULL));
    fake_gpu_synchronize();
    return status == SF_OK ? sf_wait(job.checkpointer, SF_UNTIL_PRUNED, SF_FOREVER) : status;
}

static sf_status snapshot(bool as_save, const char *tag)
{
    job.digests[++job.step] = digest_state();
    return settle(as_save ? sf_save(job.checkpointer, job.step, &job.state, tag)
                          : sf_step(job.checkpointer, job.step, &job.state, NULL));
}

static void note_info(void *newest, const struct sf_snapshot_info *info)
{
    *(struct sf_snapshot_info *)newest = *info;
}

/* Only its numbers may be used. */
static struct sf_snapshot_info newest_info(void)
{
    struct sf_snapshot_info info = {0};
    OK(sf_list(location, note_info, &info));
    assert_int_equal(info.bytes, info.changed_bytes + info.second_copy_bytes +
                                     info.rewritten_bytes + info.unchanged_bytes);
    return info;
}

static struct sf_snapshot_info train(int steps)
{
    while (steps-- > 0) {
        change(HOT);
        OK(snapshot(false, NULL));
    }
    return newest_info();
}

static bool wrote_only_hot(struct sf_snapshot_info info)
{
    return info.changed_bytes == 2 * (uint64_t)job.sizes[HOT] &&
           info.unchanged_bytes == info.bytes - info.changed_bytes &&
           info.stored_bytes < info.changed_bytes + OVERHEAD_BYTES;
}

/* Into memory of its own, which must then be as the state was. */
static sf_status load_step(int64_t step)
{
    sf_reader *reader;
    struct sf_target targets[TENSORS];
    struct sf_digest each[TENSORS];
    SF_TRY(sf_reader_open(location, &(struct sf_selector){.step = step}, &reader));
    for (size_t i = 0; i < TENSORS; i++) {
        const struct sf_stored_tensor *stored = &sf_reader_contents(reader)->tensors[i];
        targets[i] = (struct sf_target){stored->buffer, stored->offset_bytes, stored->span_bytes,
                                        sf_allocate(stored->span_bytes, 1), i < 3 ? 0 : SF_HOST};
    }
    sf_status status = sf_reader_read(reader, targets, TENSORS);
    sf_reader_close(reader);
    for (size_t i = 0; i < TENSORS; i++) {
        each[i] = sf_digest_of(targets[i].data, targets[i].size_bytes);
        free(targets[i].data);
    }
    REQUIRE(status != SF_OK || sf_digest_equal(sf_digest_of(each, sizeof each), job.digests[step]));
    return status;
}

static void plan_prune(uint64_t keep, struct sf_catalog *catalog, struct sf_removals *removals)
{
    OK(sf_catalog_open(catalog, location, SF_VOLUME_EXISTING));
    OK(sf_catalog_load_all(catalog));
    OK(sf_retention_plan(catalog, &(struct sf_policy){.keep = keep}, removals));
}

static void apply_prune(struct sf_catalog *catalog, struct sf_removals *removals)
{
    OK(sf_retention_apply(catalog, removals));
    free(removals->entries);
    sf_catalog_close(catalog);
}

static void prune(uint64_t keep)
{
    struct sf_catalog catalog;
    struct sf_removals removals;
    plan_prune(keep, &catalog, &removals);
    apply_prune(&catalog, &removals);
}

static bool all_hang_on_one_segment(void)
{
    struct sf_catalog catalog;
    OK(sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
    OK(sf_catalog_load_all(&catalog));
    bool found = false;
    for (size_t i = 0; i < catalog.entry_count; i++) {
        size_t users = 0;
        for (size_t j = 0; j < catalog.snapshot_count; j++)
            for (size_t k = 0; k < catalog.snapshots[j].commit->segment_count; k++)
                users += sf_name_order(&catalog.snapshots[j].commit->segments[k],
                                       &catalog.entries[i].name) == 0;
        found |= users > 1 && users == catalog.snapshot_count;
    }
    sf_catalog_close(&catalog);
    return found;
}

TEST(past_the_second_snapshot_only_changes_leave_the_gpu_or_are_stored)
{
    for (uint64_t keep = 0; keep <= 3; keep++) {
        begin(1, keep, mostly_frozen);
        resume();
        assert_int_equal(train(2).second_copy_bytes, FROZEN_BYTES);
        fake_gpu.copied_bytes = 0;
        for (int step = 3; step <= 7; step++)
            REQUIRE(wrote_only_hot(train(1)) && !all_hang_on_one_segment());
        assert_int_equal(fake_gpu.copied_bytes, 0);
        OK(load_step(7));
        end();
    }
}

TEST(of_a_block_only_the_chunks_that_changed_leave_the_gpu)
{
    begin(15, 2, (uint64_t[]){0, 0, 0, 1000, 0, 500000});
    resume();
    for (int step = 1; step <= 3; step++) {
        change(3);
        fake_gpu.copied_bytes = 0;
        OK(snapshot(false, NULL));
    }
    assert_int_equal(fake_gpu.copied_bytes, 1000);
    OK(load_step(3));
    end();
}

TEST(one_changed_bit_is_always_noticed)
{
    begin(2, 2, mostly_frozen);
    resume();
    train(2);
    for (int round = 0; round < 20; round++) {
        size_t tensor = (size_t[]){1, 2, 3, 5}[round % 4];
        size_t size = 2 * (size_t)job.sizes[tensor];
        size_t at = round < 4 ? 0 : round < 8 ? size - 1 : below(size);
        ((uint8_t *)job.tensors[tensor].data)[at] ^= (uint8_t)(1 << below(8));
        OK(snapshot(round % 3 == 0, NULL));
        struct sf_snapshot_info info = newest_info();
        REQUIRE(info.changed_bytes > 0 && info.changed_bytes <= SF_MIB);
        OK(load_step(job.step));
    }
    end();
}

TEST(a_rotten_frozen_chunk_spares_half_the_snapshots_and_the_next_job_writes_it_again)
{
    for (size_t copy = 0; copy < 4; copy++) {
        begin(3, 4, mostly_frozen);
        job.options.compress = copy / 2 ? SF_COMPRESS_ON : SF_COMPRESS_OFF;
        resume();
        train(8);
        flip_bit(file_path(".data", copy % 2), 4 * SF_MIB);
        for (int64_t step = 5; step <= 8; step++)
            assert_int_equal(load_step(step), (uint64_t)step % 2 == copy % 2 ? SF_OK : SF_DAMAGED);
        resume();
        assert_int_equal(job.step, 8 - copy % 2);
        take_warnings("");
        for (int round = 0; round < 3; round++) {
            train(1);
            OK(load_step(job.step));
        }
        assert_int_equal(take_warnings("shares no data"), 1);
        REQUIRE(wrote_only_hot(newest_info()));
        end();
    }
}

TEST(a_job_that_resumes_or_appends_goes_on_sharing)
{
    begin(4, 3, mostly_frozen);
    resume();
    train(3);
    resume();
    REQUIRE(wrote_only_hot(train(1)) && wrote_only_hot(train(1)));
    job.options.start = SF_START_APPEND;
    job.options.staging_bytes = 2 * SF_MIB;
    for (int round = 0; round < 3; round++) {
        OK(sf_close(job.checkpointer));
        OK(sf_open(location, &job.options, &job.checkpointer));
        REQUIRE(wrote_only_hot(train(1)) && !all_hang_on_one_segment());
        OK(load_step(job.step));
    }
    end();
}

TEST(saving_a_step_again_stores_nothing_and_keeps_the_two_copies_apart)
{
    begin(5, 2, mostly_frozen);
    resume();
    for (int step = 1; step <= 5; step++) {
        train(1);
        OK(settle(sf_save(job.checkpointer, step, &job.state, NULL)));
        REQUIRE(newest_info().stored_bytes < OVERHEAD_BYTES && !all_hang_on_one_segment());
        OK(load_step(step));
    }
    REQUIRE(wrote_only_hot(train(1)));
    end();
}

TEST(however_tags_move_and_steps_are_saved_again_no_one_copy_holds_all)
{
    for (uint64_t seed = 0; seed < rounds(9); seed++) {
        begin(seed, 1 + seed % 3, (uint64_t[]){1000, 0, 40000, 0, 0, 60000});
        job.options.keep_every = seed / 3 % 3 * 2;
        resume();
        for (int event = 0; event < 30; event++) {
            const char *tag = below(3) > 0 ? NULL : seed % 2 && below(3) == 0 ? "other" : "best";
            if (event % 11 == 10)
                resume();
            if (job.step > 0 && below(3) == 0) {
                OK(settle(sf_save(job.checkpointer, job.step, &job.state, tag)));
            } else {
                change(HOT);
                OK(snapshot(tag || below(2), tag));
            }
            REQUIRE(!all_hang_on_one_segment());
        }
        end();
    }
}

TEST(a_tag_that_ends_both_newest_snapshots_costs_a_copy_only_if_a_third_stays)
{
    for (uint64_t keep_every = 0; keep_every <= 4; keep_every += 4) {
        begin(16, 1, mostly_frozen);
        job.options.keep_every = keep_every;
        resume();
        train(4);
        OK(snapshot(true, "best"));
        train(1);
        OK(snapshot(true, "best"));
        assert_string_equal(listing(), keep_every ? "4 7:best" : "7:best");
        assert_int_equal(newest_info().second_copy_bytes >= FROZEN_BYTES, keep_every > 0);
        REQUIRE(!all_hang_on_one_segment());
        OK(load_step(7));
        end();
    }
}

TEST(what_settles_in_a_mostly_dead_segment_moves_to_one_of_its_own)
{
    begin(7, 2, (uint64_t[]){8 * SF_MIB, 2 * SF_MIB, 0, 0, 0, 2 * SF_MIB});
    resume();
    train(2);
    for (int round = 0; round < 2; round++)
        assert_int_equal(train(1).rewritten_bytes, 4 * SF_MIB);
    REQUIRE(wrote_only_hot(train(1)) && wrote_only_hot(train(1)));
    REQUIRE(count_files("step-0000000001") + count_files("step-0000000002") == 0);
    assert_int_equal(count_files(".data"), 4);
    OK(load_step(job.step));
    end();
}

TEST(more_is_unpacked_for_a_gpu_than_its_room_holds_at_once)
{
    begin(14, 1, (uint64_t[]){0, 7 * SF_MIB, 0, 0, 0, 0});
    job.options.compress = SF_COMPRESS_ON;
    resume();
    REQUIRE(train(1).stored_bytes < 5 * SF_MIB);
    OK(load_step(1));
    end();
}

TEST(compressed_batches_are_written_on_the_grain)
{
    begin(15, 1, (uint64_t[]){50000, 40 * SF_MIB + 6, 0, 3000, 0, 0});
    faults_reset();
    faults.no_uring = true;
    job.options.compress = SF_COMPRESS_ON;
    resume();
    fill_random(job.tensors[1].data, 20 * SF_MIB + 5000, 1);
    train(1);
    REQUIRE(faults.long_writes > 2);
    assert_int_equal(faults.long_writes_off_grain, 0);
    change(1);
    resume();
    end();
}

TEST(a_state_that_all_but_changes_holds_on_to_no_old_segment)
{
    begin(8, 2, (uint64_t[]){4 * SF_MIB, 100, 5000, 0, 0, 70000});
    resume();
    train(5);
    assert_int_equal(count_files(".data"), 2);
    end();
}

TEST(a_table_whose_rows_change_in_turn_needs_few_files)
{
    enum { ROWS = 100, ROW_BYTES = 16384, STEPS = 44, MOST_FILES = 2 * 18 };
    static uint8_t table[ROWS][ROW_BYTES];
    struct sf_tensor rows[ROWS];
    struct sf_short_text names[ROWS];
    const int64_t shape = ROW_BYTES;
    for (size_t i = 0; i < ROWS; i++) {
        snprintf(names[i].text, sizeof names[i].text, "row %zu", i);
        rows[i] = (struct sf_tensor){names[i].text,   "uint8",         table[i],         &shape,
                                     .dimensions = 1, .item_bytes = 1, .device = SF_HOST};
    }
    struct sf_state state = {.tensors = rows, .tensor_count = ROWS};
    sf_checkpointer *checkpointer = open_run(2, SF_START_RESUME);
    size_t most_files = 0;
    for (int64_t step = 1; step <= STEPS; step++) {
        fill_random(table[step], ROW_BYTES, (uint64_t)step);
        OK(sf_step(checkpointer, step, &state, NULL));
        OK(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER));
        REQUIRE(step <= 2 || newest_info().stored_bytes < sizeof table / 8);
        most_files = sf_max(most_files, count_files(".data"));
    }
    REQUIRE(most_files > MOST_FILES - 4 && most_files <= MOST_FILES);
    struct sf_digest expected = sf_digest_of(table, sizeof table);
    int64_t step;
    memset(table, 1, sizeof table);
    OK(sf_restore(checkpointer, &state, NULL, &step));
    REQUIRE(sf_digest_equal(expected, sf_digest_of(table, sizeof table)));
    OK(sf_close(checkpointer));
}

TEST(a_snapshot_survives_a_prune_beside_it)
{
    begin(10, 3, mostly_frozen);
    resume();
    train(4);
    prune(1);
    REQUIRE(wrote_only_hot(train(1)));
    OK(load_step(5));
    REQUIRE(train(1).rewritten_bytes == FROZEN_BYTES && !all_hang_on_one_segment());

    /* It has planned to remove the very data that the next snapshot comes to share. */
    struct sf_catalog catalog;
    struct sf_removals removals;
    plan_prune(1, &catalog, &removals);
    REQUIRE(wrote_only_hot(train(1)));
    apply_prune(&catalog, &removals);
    OK(load_step(7));
    assert_int_equal(take_warnings(""), 0);
    end();
}

TEST(so_does_the_first_after_a_resume_when_a_tag_keeps_the_data_and_not_the_commit)
{
    begin(12, 3, mostly_frozen);
    resume();
    OK(snapshot(true, "best"));
    train(3);
    resume();
    prune(1);
    assert_int_equal(train(1).step, 5);
    OK(load_step(5));
    assert_int_equal(take_warnings(""), 0);
    end();
}

TEST(a_save_writes_what_the_store_has_lost_and_a_step_is_retaken)
{
    for (int kind = 0; kind < 4; kind++) {
        bool as_save = kind / 2;
        begin(11, 1, mostly_frozen);
        resume();
        train(3);
        const char *shared = file_path(".data", 0);
        REQUIRE((kind % 2 ? truncate(shared, SF_MIB) : unlink(shared)) == 0);
        OK(snapshot(as_save, NULL));
        assert_int_equal(take_warnings(as_save ? "shares no data" : "retaken at the next step"), 1);
        if (!as_save)
            OK(snapshot(false, NULL));
        OK(load_step(job.step));
        end();
    }
}

TEST(rot_in_a_chunk_that_a_snapshot_does_not_use_does_not_count_against_it)
{
    begin(13, 2, mostly_frozen);
    resume();
    train(4);
    flip_bit(file_path(".data", 0), 0);
    struct sf_catalog from, to;
    char copy[2 * PATH_MAX];
    enum sf_copy_outcome outcome;
    snprintf(copy, sizeof copy, "%s-copy", location);
    OK(sf_catalog_open(&from, location, SF_VOLUME_EXISTING));
    OK(sf_catalog_open(&to, copy, SF_VOLUME_CREATE));
    OK(sf_verify(&from, from.snapshots, (struct sf_progress){0}));
    REQUIRE(from.snapshots->status == SF_OK && from.snapshots->blemished);
    OK(sf_copy(&from, from.snapshots, &to, (struct sf_progress){0}, &outcome));
    sf_catalog_close(&from);
    sf_catalog_close(&to);
    clear_location();
    REQUIRE(rename(copy, location) == 0);
    OK(load_step(3));
    end();
}

static void edit_at_random(void)
{
    for (size_t i = 0; i < TENSORS; i++) {
        size_t size = 2 * (size_t)job.sizes[i], at = below(size + 1);
        uint64_t dice = below(i == HOT ? 2 : 10);
        if (dice == 0)
            change(i);
        else if (dice == 1)
            scramble(i, at, below(sf_min(size - at, 3000) + 1));
    }
}

/* From some call on nothing reaches the disk, as if the process had died there. */
static void crash_while_saving(void)
{
    int64_t durable = job.step;
    faults_arm(1 + (long)below(60), FAIL_FROM_THEN_ON, EIO);
    durable += snapshot(true, NULL) == SF_OK;
    (void)sf_close(job.checkpointer);
    job.checkpointer = NULL;
    faults_reset();
    resume();
    REQUIRE(job.step >= durable);
}

static void load_listed(void *unchanged_bytes, const struct sf_snapshot_info *info)
{
    assert_string_equal(info->status, "ok");
    OK(load_step(info->step));
    *(uint64_t *)unchanged_bytes += info->unchanged_bytes;
}

static void act_at_random(void)
{
    uint64_t kind = below(12);
    if (kind == 0)
        crash_while_saving();
    else
        OK(snapshot(kind < 5, kind == 1 ? "best" : NULL));
    if (kind == 2)
        OK(settle(sf_save(job.checkpointer, job.step, &job.state, NULL)));
    if (kind == 5)
        prune(1 + below(2));
    if (kind == 6) {
        job.options.compress = (enum sf_compress)below(2);
        resume();
    }
}

TEST(every_retained_snapshot_is_exact_after_random_edits_prunes_and_crashes)
{
    uint64_t unchanged_bytes = 0;
    for (uint64_t seed = 1; seed <= rounds(6); seed++) {
        uint64_t bytes[TENSORS], dice = seed;
        for (size_t i = 0; i < TENSORS; i++)
            bytes[i] = next_random(&dice) % (i == seed % TENSORS ? 3 * SF_MIB
                                             : i % 3             ? 200000
                                                                 : 9000);
        begin(seed, 1 + seed % 3, bytes);
        job.options.spare_bytes = below(2) ? 0 : SF_AUTO;
        job.options.staging_bytes = below(2) ? 2 * SF_MIB : SF_AUTO;
        job.options.keep_every = below(2) ? 0 : 7;
        job.options.compress = (enum sf_compress)(seed % 2);
        resume();
        for (int event = 0; event < 20; event++) {
            edit_at_random();
            act_at_random();
            OK(sf_list(location, load_listed, &unchanged_bytes));
        }
        end();
    }
    REQUIRE(unchanged_bytes > 20 * SF_MIB);
}

MAIN(ENTRY(past_the_second_snapshot_only_changes_leave_the_gpu_or_are_stored),
     ENTRY(of_a_block_only_the_chunks_that_changed_leave_the_gpu),
     ENTRY(one_changed_bit_is_always_noticed),
     ENTRY(a_rotten_frozen_chunk_spares_half_the_snapshots_and_the_next_job_writes_it_again),
     ENTRY(a_job_that_resumes_or_appends_goes_on_sharing),
     ENTRY(saving_a_step_again_stores_nothing_and_keeps_the_two_copies_apart),
     ENTRY(however_tags_move_and_steps_are_saved_again_no_one_copy_holds_all),
     ENTRY(a_tag_that_ends_both_newest_snapshots_costs_a_copy_only_if_a_third_stays),
     ENTRY(what_settles_in_a_mostly_dead_segment_moves_to_one_of_its_own),
     ENTRY(more_is_unpacked_for_a_gpu_than_its_room_holds_at_once),
     ENTRY(compressed_batches_are_written_on_the_grain),
     ENTRY(a_state_that_all_but_changes_holds_on_to_no_old_segment),
     ENTRY(a_table_whose_rows_change_in_turn_needs_few_files),
     ENTRY(a_snapshot_survives_a_prune_beside_it),
     ENTRY(so_does_the_first_after_a_resume_when_a_tag_keeps_the_data_and_not_the_commit),
     ENTRY(a_save_writes_what_the_store_has_lost_and_a_step_is_retaken),
     ENTRY(rot_in_a_chunk_that_a_snapshot_does_not_use_does_not_count_against_it),
     ENTRY(every_retained_snapshot_is_exact_after_random_edits_prunes_and_crashes))
