/* libFuzzer's entry points, and a clock and randomness that start afresh with each input. */
#include "fuzz/fuzz.h"

#include "base/system.h"
#include "support/wrap.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

int LLVMFuzzerInitialize(const int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const char *corpus;
static double now;
static uint8_t secrets_made;

WRAP(double, sf_now_seconds, void)
{
    return now += 1e-6;
}

WRAP(int64_t, sf_wall_time_ms, void)
{
    return INT64_C(1700000000000) + (int64_t)(now * 1000);
}

WRAP(void, sf_sleep, double seconds)
{
    now += seconds;
}

WRAP(uint64_t, sf_random, void)
{
    return 1;
}

/* The stand-ins serve one thread. */
WRAP(sf_status, sf_overlap, size_t count, size_t width,
     sf_status (*call)(void *context, size_t number), void *context)
{
    (void)width;
    return __real_sf_overlap(count, 1, call, context);
}

/* Every byte of the Nth is N, so that a seed can hold a token. */
WRAP(sf_status, sf_random_secret, uint8_t *secret, size_t size)
{
    memset(secret, ++secrets_made, size);
    return SF_OK;
}

void broken(const char *file, int line, const char *claim)
{
    fprintf(stderr, "%s:%d: ERROR: not true: %s\nThe last failure was: %s\n", file, line, claim,
            sf_error_message());
    abort();
}

static bool run(struct sf_decoder in)
{
    now = 1000;
    secrets_made = 0;
    sf_error_set("none");
    bool taken = fuzz(in);
    while (sf_next_warning() || sf_next_notice())
        continue;
    return taken;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    run((struct sf_decoder){.at = data, .left = size});
    return 0;
}

/* The seeds go into the last argument. If that is a file, it is an input to replay. */
int LLVMFuzzerInitialize(const int *count, char ***arguments)
{
    const char *last = (*arguments)[*count - 1];
    struct stat about;
    corpus = stat(last, &about) == 0 && S_ISDIR(about.st_mode) ? last : NULL;
    sf_queue_warnings();
    make_seeds();
    return 0;
}

static void keep(struct sf_encoder *seed)
{
    static unsigned count;
    if (corpus) {
        char path[4096];
        snprintf(path, sizeof path, "%s/seed-%u", corpus, count++);
        FILE *file = fopen(path, "we");
        REQUIRE(file && fwrite(seed->data, seed->size, 1, file) == 1 && fclose(file) == 0);
    }
    free(seed->data);
    *seed = (struct sf_encoder){0};
}

void add_seed(struct sf_encoder *seed)
{
    REQUIRE(!seed->failed && run(view_of(seed)));
    keep(seed);
}

void add_bad_seed(struct sf_encoder *seed)
{
    REQUIRE(!seed->failed && !run(view_of(seed)));
    keep(seed);
}

void add_text_seed(const char *text)
{
    struct sf_encoder seed = {0};
    sf_put_bytes(&seed, text, strlen(text));
    add_seed(&seed);
}

struct sf_decoder next_part(struct sf_decoder *in)
{
    const uint8_t *mark = memmem(in->at, in->left, PART_MARK, strlen(PART_MARK));
    struct sf_decoder part = {.at = in->at, .left = mark ? (size_t)(mark - in->at) : in->left};
    size_t used = part.left + (mark ? strlen(PART_MARK) : 0);
    in->at += used;
    in->left -= used;
    return part;
}

void end_part(struct sf_encoder *out)
{
    sf_put_bytes(out, PART_MARK, strlen(PART_MARK));
}

uint8_t next_byte(struct sf_decoder *in)
{
    uint8_t byte = 0;
    sf_get_bytes(in, &byte, 1);
    return byte;
}

uint8_t *copy_of(struct sf_decoder in)
{
    uint8_t *copy = sf_allocate(in.left, 1);
    REQUIRE(copy);
    return memcpy(copy, in.at, in.left);
}

char *text_of(struct sf_decoder in)
{
    char *text = strndup((const char *)in.at, in.left);
    REQUIRE(text);
    return text;
}

bool same_bytes(struct sf_decoder a, struct sf_decoder b)
{
    return a.left == b.left && memcmp(a.at, b.at, a.left) == 0;
}

int fill_memfd(int fd, struct sf_decoder in)
{
    if (fd < 0)
        REQUIRE((fd = memfd_create("input", MFD_CLOEXEC)) >= 0 && fchmod(fd, S_IRWXU) == 0);
    REQUIRE(ftruncate(fd, (off_t)in.left) == 0 &&
            pwrite(fd, in.at, in.left, 0) == (ssize_t)in.left);
    return fd;
}
