/* A scratch directory for each test, and a state whose bytes say which step it is at. */
#pragma once

#include "base/util.h"

#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

/* Does not exist at the start of a test. */
extern char location[PATH_MAX];

int fixture_set_up(void **state);
int fixture_tear_down(void **state);
void clear_location(void);
int remove_tree(const char *path);

#define TEST(name)                                                                                 \
    static void name##_body(void);                                                                 \
    static void name(void **state_)                                                                \
    {                                                                                              \
        (void)state_;                                                                              \
        name##_body();                                                                             \
    }                                                                                              \
    static void name##_body(void)
#define ENTRY(name) cmocka_unit_test_setup_teardown(name, fixture_set_up, fixture_tear_down)
#define MAIN(...)                                                                                  \
    int main(void)                                                                                 \
    {                                                                                              \
        const struct CMUnitTest tests[] = {__VA_ARGS__};                                           \
        return cmocka_run_group_tests(tests, NULL, NULL);                                          \
    }

/* Unlike cmocka's, these tell static analysis that a failure does not return. */
#define REQUIRE(condition) ((condition) ? (void)0 : give_up(#condition, __FILE__, __LINE__))
#define OK(call) REQUIRE((call) == SF_OK)
#define FAILS(call, status, words) REQUIRE((call) == (status) && strstr(sf_error_message(), words))
_Noreturn void give_up(const char *what, const char *file, int line);

/* Collects the queued warnings, and counts those that hold `words`. */
size_t take_warnings(const char *words);

uint64_t next_random(uint64_t *seed);
void fill_random(uint8_t *data, size_t size, uint64_t seed);

/* Under `make test-long`. */
bool is_long_run(void);
/* TSan is slow, so a short run under it tries one case in this many. ASan leaves none out. */
unsigned case_stride(void);
/* Ten times as many in a long run, and otherwise half, or a sixth under TSan. */
size_t rounds(size_t usual);

enum { MODEL_TENSORS = 5 };

struct model {
    struct sf_tensor tensors[MODEL_TENSORS];
    int64_t sizes[MODEL_TENSORS];
    struct sf_state state;
    bool frozen; /* the large tensor is the same at every step past 0 */
};

/* Three small tensors, an empty one, and one of `large_bytes`. */
void model_init(struct model *model, size_t large_bytes);
void model_free(struct model *model);
void model_set(struct model *model, int64_t step);
bool model_is(const struct model *model, int64_t step);

sf_checkpointer *open_run(uint64_t keep, enum sf_start start);
sf_status save_step(sf_checkpointer *checkpointer, struct model *model, int64_t step,
                    const char *tag);

/* Has a job look dead to a newcomer on this machine, as if it had been killed. It can go on. */
void lose_presence(sf_checkpointer *checkpointer);

/* Restores in a new checkpointer, requires the right bytes, and returns the step. */
int64_t restored_step(struct model *model);

/* Such as "10 20* 30:best", where * marks an abandoned snapshot and ! a damaged one. */
const char *listing(void);

/* How many files' names hold `words`, and the path of the one at `index` among them. */
size_t count_files(const char *words);
const char *file_path(const char *words, size_t index);
void flip_bit(const char *path, uint64_t bit);

/* A blank file that stands for a drive. */
void make_blank_file(const char *path, uint64_t bytes);
void write_text(const char *path, const char *text);
/* Writes a file below `location`, and makes the directories on the way. */
void put_file(const char *name, const char *text);
