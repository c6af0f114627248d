#include "support/fixture.h"

#include "checkpointer/checkpointer.h"
#include "support/faults.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

char location[PATH_MAX];
static char scratch[] = "scratch-XXXXXX";

void give_up(const char *what, const char *file, int line)
{
    print_error("ERROR: not true: %s\nERROR: the latest message: %s\n", what, sf_error_message());
    _fail(file, line);
    abort();
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *walk)
{
    (void)about, (void)kind, (void)walk;
    return remove(path);
}

int remove_tree(const char *path)
{
    return nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

void clear_location(void)
{
    remove_tree(location);
}

int fixture_set_up(void **state)
{
    (void)state;
    faults_reset();
    sf_queue_warnings();
    take_warnings("");
    memset(scratch + strlen("scratch-"), 'X', strlen("XXXXXX"));
    return !mkdtemp(scratch) || snprintf(location, sizeof location, "%s/run", scratch) < 0;
}

int fixture_tear_down(void **state)
{
    (void)state;
    return remove_tree(scratch);
}

size_t take_warnings(const char *words)
{
    size_t count = 0;
    for (const char *warning; (warning = sf_next_warning());)
        count += strstr(warning, words) != NULL;
    return count;
}

uint64_t next_random(uint64_t *seed)
{
    uint64_t value = *seed += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

void fill_random(uint8_t *data, size_t size, uint64_t seed)
{
    /* Not a power of two, so that no two chunks are alike. */
    enum { PERIOD = 4099 };
    for (size_t i = 0; i < size && i < PERIOD; i++)
        data[i] = (uint8_t)next_random(&seed);
    for (size_t at = PERIOD; at < size; at *= 2)
        memcpy(data + at, data, sf_min(at, size - at));
}

bool is_long_run(void)
{
    return getenv("STILLFRAME_TEST_LONG") != NULL;
}

unsigned case_stride(void)
{
#ifdef __SANITIZE_THREAD__
    return is_long_run() ? 1 : 3;
#else
    return 1;
#endif
}

size_t rounds(size_t usual)
{
    size_t stride = 2 * (size_t)case_stride();
    return is_long_run() ? 10 * usual : (usual + stride - 1) / stride;
}

void model_init(struct model *model, size_t large_bytes)
{
    static const char *const names[] = {"step", "bias", "empty", "norm", "weight"};
    *model = (struct model){.sizes = {8, 301, 0, 5000, (int64_t)large_bytes},
                            .state = {.tensors = model->tensors, .tensor_count = MODEL_TENSORS}};
    for (size_t i = 0; i < MODEL_TENSORS; i++) {
        model->tensors[i] = (struct sf_tensor){.name = names[i],
                                               .dtype = "uint8",
                                               .data = sf_allocate((size_t)model->sizes[i], 1),
                                               .shape = &model->sizes[i],
                                               .dimensions = 1,
                                               .item_bytes = 1,
                                               .device = SF_HOST};
    }
}

void model_free(struct model *model)
{
    for (size_t i = 0; i < MODEL_TENSORS; i++)
        free(model->tensors[i].data);
}

static void fill_tensor(uint8_t *data, const struct model *model, size_t number, int64_t step)
{
    step = model->frozen && number == MODEL_TENSORS - 1 ? step > 0 : step;
    fill_random(data, (size_t)model->sizes[number], (uint64_t)step * MODEL_TENSORS + number);
}

void model_set(struct model *model, int64_t step)
{
    for (size_t i = 0; i < MODEL_TENSORS; i++)
        fill_tensor(model->tensors[i].data, model, i, step);
}

bool model_is(const struct model *model, int64_t step)
{
    bool same = true;
    for (size_t i = 0; i < MODEL_TENSORS; i++) {
        uint8_t *expected = sf_allocate((size_t)model->sizes[i], 1);
        fill_tensor(expected, model, i, step);
        same &= memcmp(expected, model->tensors[i].data, (size_t)model->sizes[i]) == 0;
        free(expected);
    }
    return same;
}

sf_checkpointer *open_run(uint64_t keep, enum sf_start start)
{
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.every = 1;
    options.keep = keep;
    options.start = start;
    sf_checkpointer *checkpointer;
    OK(sf_open(location, &options, &checkpointer));
    return checkpointer;
}

sf_status save_step(sf_checkpointer *checkpointer, struct model *model, int64_t step,
                    const char *tag)
{
    model_set(model, step);
    SF_TRY(sf_save(checkpointer, step, &model->state, tag));
    return sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER);
}

void lose_presence(sf_checkpointer *checkpointer)
{
    REQUIRE(dup2(STDERR_FILENO, checkpointer->lease.presence.fd) >= 0);
}

int64_t restored_step(struct model *model)
{
    sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
    int64_t step;
    model_set(model, 0);
    OK(sf_restore(checkpointer, &model->state, NULL, &step));
    OK(sf_close(checkpointer));
    REQUIRE(model_is(model, step));
    return step;
}

static void describe(void *stream, const struct sf_snapshot_info *info)
{
    fprintf(stream, "%s%" PRId64 "%s%s%s%s", ftell(stream) > 0 ? " " : "", info->step,
            info->abandoned ? "*" : "", info->problem ? "!" : "", info->tag ? ":" : "",
            info->tag ? info->tag : "");
}

const char *listing(void)
{
    static char text[4096];
    text[0] = '\0';
    FILE *stream = fmemopen(text, sizeof text, "w");
    OK(sf_list(location, describe, stream));
    fclose(stream);
    return text;
}

static size_t find_files(const char *words, size_t index, char *path, size_t size)
{
    struct dirent **entries;
    int total = scandir(location, &entries, NULL, alphasort);
    REQUIRE(total >= 0);
    size_t count = 0;
    for (int i = 0; i < total; i++) {
        if (entries[i]->d_name[0] != '.' && strstr(entries[i]->d_name, words) && count++ == index)
            snprintf(path, size, "%s/%s", location, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return count;
}

size_t count_files(const char *words)
{
    char path[2 * PATH_MAX];
    return find_files(words, 0, path, sizeof path);
}

const char *file_path(const char *words, size_t index)
{
    static char path[2 * PATH_MAX];
    REQUIRE(find_files(words, index, path, sizeof path) > index);
    return path;
}

void flip_bit(const char *path, uint64_t bit)
{
    FILE *file = fopen(path, "r+be");
    REQUIRE(file && fseek(file, (long)(bit / 8), SEEK_SET) == 0);
    int byte = fgetc(file);
    REQUIRE(byte != EOF && fseek(file, -1, SEEK_CUR) == 0);
    REQUIRE(fputc(byte ^ 1 << bit % 8, file) != EOF && fclose(file) == 0);
}

void make_blank_file(const char *path, uint64_t bytes)
{
    write_text(path, "");
    REQUIRE(truncate(path, (off_t)bytes) == 0);
}

void write_text(const char *path, const char *text)
{
    FILE *file = fopen(path, "we");
    REQUIRE(file && fputs(text, file) != EOF && fclose(file) == 0);
}

void put_file(const char *name, const char *text)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", location, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
    write_text(path, text);
}
