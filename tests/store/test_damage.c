#include "store/verify.h"
#include "support/fixture.h"

#include <sys/stat.h>
#include <unistd.h>

static struct model model;

static void save_two_steps(void)
{
    clear_location();
    sf_checkpointer *checkpointer = open_run(2, SF_START_RESUME);
    OK(save_step(checkpointer, &model, 1, NULL));
    OK(save_step(checkpointer, &model, 2, NULL));
    OK(sf_close(checkpointer));
}

static off_t size_of(const char *path)
{
    struct stat about;
    REQUIRE(stat(path, &about) == 0);
    return about.st_size;
}

static bool verify_finds(int64_t step)
{
    struct sf_catalog catalog;
    OK(sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
    struct sf_listed *listed = &catalog.snapshots[step - 1];
    OK(sf_verify(&catalog, listed, (struct sf_progress){0}));
    bool found = listed->status == SF_DAMAGED;
    sf_catalog_close(&catalog);
    return found;
}

TEST(of_a_thousand_flipped_bits_none_loads_silently)
{
    save_two_steps();
    size_t files = count_files("step-");
    for (size_t i = 0; i < count_files(""); i++)
        REQUIRE(strstr(file_path("", i), "step-") || size_of(file_path("", i)) == 0);
    REQUIRE(!verify_finds(1) && !verify_finds(2));

    sf_checkpointer *checkpointer = open_run(2, SF_START_RESUME);
    uint64_t seed = 4;
    size_t refused = 0;
    for (size_t round = 0; round < rounds(1000); round++) {
        size_t file = round % files;
        int64_t step = file < files / 2 ? 1 : 2;
        uint64_t bit = next_random(&seed) % (8 * (uint64_t)size_of(file_path("step-", file)));
        flip_bit(file_path("step-", file), bit);

        /* Damage to padding or to the index harms no tensor: the right bytes load, with a warning.
         */
        int64_t loaded;
        model_set(&model, 0);
        sf_status status =
            sf_restore(checkpointer, &model.state, &(struct sf_selector){.step = step}, &loaded);
        REQUIRE(take_warnings("damaged") > 0);
        REQUIRE(status == SF_DAMAGED || (status == SF_OK && model_is(&model, step)));
        refused += status == SF_DAMAGED;
        REQUIRE(verify_finds(step));
        assert_int_equal(restored_step(&model), step == 2 && status == SF_DAMAGED ? 1 : 2);
        take_warnings("");
        flip_bit(file_path("step-", file), bit);
    }
    print_message("%zu flips: %zu refused, the rest loaded intact with a warning\n", rounds(1000),
                  refused);
    OK(sf_close(checkpointer));
}

TEST(a_truncated_or_missing_file_leads_to_the_snapshot_before_with_a_warning)
{
    static const char *const kinds[] = {".data", ".manifest", ".commit"};
    for (size_t kind = 0; kind < SF_COUNT(kinds); kind++) {
        for (off_t quarters = -1; quarters < 3; quarters++) {
            save_two_steps();
            const char *path = file_path(kinds[kind], 1);
            REQUIRE((quarters < 0 ? unlink(path) : truncate(path, size_of(path) * quarters / 4)) ==
                    0);
            assert_int_equal(restored_step(&model), 1);
            assert_int_equal(take_warnings("passing over step 2"), 1);
        }
    }
}

TEST(a_file_from_another_snapshot_is_not_taken_for_the_right_one)
{
    static const char *const kinds[] = {".data", ".manifest", ".commit"};
    for (size_t kind = 0; kind < SF_COUNT(kinds); kind++) {
        save_two_steps();
        char *newer = strdup(file_path(kinds[kind], 1));
        REQUIRE(unlink(newer) == 0 && link(file_path(kinds[kind], 0), newer) == 0);
        free(newer);
        REQUIRE(verify_finds(2) && restored_step(&model) == 1);
    }
}

TEST(a_run_with_nothing_intact_never_starts_afresh)
{
    save_two_steps();
    flip_bit(file_path(".data", 0), 0);
    flip_bit(file_path(".data", 1), 0);
    sf_checkpointer *checkpointer = open_run(2, SF_START_RESUME);
    int64_t step;
    FAILS(sf_restore(checkpointer, &model.state, NULL, &step), SF_DAMAGED, "step 2 is damaged");
    while (count_files(".commit") > 0)
        REQUIRE(unlink(file_path(".commit", 0)) == 0);
    FAILS(sf_restore(checkpointer, &model.state, NULL, &step), SF_DAMAGED, "commits are gone");
    FAILS(save_step(checkpointer, &model, 1, NULL), SF_INVALID, "is not saved");
    OK(sf_close(checkpointer));
}

__attribute__((constructor)) static void make_model(void)
{
    model_init(&model, 30000);
}

MAIN(ENTRY(of_a_thousand_flipped_bits_none_loads_silently),
     ENTRY(a_truncated_or_missing_file_leads_to_the_snapshot_before_with_a_warning),
     ENTRY(a_file_from_another_snapshot_is_not_taken_for_the_right_one),
     ENTRY(a_run_with_nothing_intact_never_starts_afresh))
