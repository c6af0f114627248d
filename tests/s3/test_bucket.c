/* The S3 volume, in the bucket that TEST_BUCKET names. */
#include "base/system.h"
#include "support/contract.h"
#include "support/fixture.h"
#include "volume/listing.h"
#include "volume/record.h"
#include "volume/s3/bucket.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define PART_BYTES (8 * SF_MIB)

static void use_prefix(const char *name)
{
    REQUIRE(getenv("TEST_BUCKET"));
    snprintf(location, sizeof location, "s3://%s/%s", getenv("TEST_BUCKET"), name);
}

static struct sf_volume *open_volume(void)
{
    struct sf_volume *volume;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    return volume;
}

static size_t count_unsealed(void)
{
    struct sf_volume *volume = open_volume();
    struct sf_listing listing;
    size_t count = 0;
    OK(sf_listing_take(volume, &listing));
    for (size_t i = 0; i < listing.count; i++)
        count += !listing.all[i].sealed;
    sf_listing_free(&listing);
    sf_volume_close(volume);
    return count;
}

TEST(a_bucket_keeps_the_contract)
{
    use_prefix("a b+c/\u00e9&<d>%41=?#");
    struct sf_stats stats = check_contract_of(open_volume());
    REQUIRE(strcmp(stats.transport, "s3") == 0 && stats.requests > 100);
}

TEST(so_does_a_mirror_of_a_directory_and_a_bucket)
{
    char both[3 * PATH_MAX];
    struct sf_volume *volume;
    snprintf(both, sizeof both, "mirror:%s,s3://%s/mirror", location, getenv("TEST_BUCKET"));
    OK(sf_volume_open_with(both, &(struct sf_volume_options){.mode = SF_VOLUME_CREATE, .copies = 2},
                           &volume));
    REQUIRE(check_contract_of(volume).requests > 100);
}

static void write_to_closed_pipe(void *broke)
{
    int ends[2];
    REQUIRE(pipe(ends) == 0 && close(ends[0]) == 0);
    *(bool *)broke = write(ends[1], "", 1) < 0 && errno == EPIPE;
    close(ends[1]);
}

static void skip_header(void *context, const char *line, size_t length)
{
    (void)context, (void)line, (void)length;
}

/* The pipe stands in for the socket to which an older libcurl has OpenSSL write. */
TEST(a_sigpipe_inside_libcurl_does_not_end_the_program)
{
    use_prefix("pipe");
    struct sf_volume *volume = open_volume();
    const struct sf_s3_module_ops *module = sf_s3_of(volume)->client.module;
    bool broke = false;
    struct sf_http_request request = {.method = "HEAD",
                                      .url = getenv("AWS_ENDPOINT_URL"),
                                      .headers = "",
                                      .ca_bundle = "",
                                      .proxy = "",
                                      .no_proxy = "",
                                      .silence_seconds = 60,
                                      .context = &broke,
                                      .take_header = skip_header,
                                      .note_connection = write_to_closed_pipe};
    void *connection = module->open();
    char problem[SF_HTTP_PROBLEM_BYTES];
    sigset_t blocked;
    signal(SIGPIPE, SIG_DFL);
    REQUIRE(module->perform(connection, &request, problem) == SF_HTTP_ANSWERED && broke);
    module->close(connection);
    REQUIRE(pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0 && !sigismember(&blocked, SIGPIPE));
    sf_volume_close(volume);
}

/* Some pieces overlap the next by a page, as a copy's do. */
static size_t cut_and_shuffle(struct sf_io *ios, uint8_t *data, size_t size, uint64_t *seed)
{
    size_t count = 0;
    for (size_t at = 0, length; at < size; at += length) {
        size_t most_pages = (next_random(seed) % 3 ? 2 * PART_BYTES : SF_MIB) / SF_IO_ALIGN;
        length = sf_min(size - at, (1 + next_random(seed) % most_pages) * SF_IO_ALIGN);
        size_t overlap = next_random(seed) % 2 * SF_IO_ALIGN, other = next_random(seed) % ++count;
        ios[count - 1] = ios[other];
        ios[other] = (struct sf_io){
            .write = true, .offset = at, .size = sf_min(size - at, length + overlap)};
        ios[other].data = data + at;
    }
    return count;
}

TEST(writes_of_any_size_and_order_make_the_same_object)
{
    enum { MOST_BYTES = 4 * PART_BYTES };
    const size_t edges[] = {PART_BYTES, PART_BYTES + SF_IO_ALIGN, 2 * PART_BYTES};
    static struct sf_io ios[MOST_BYTES / SF_IO_ALIGN];
    uint8_t *data = sf_allocate_for_io(MOST_BYTES), *found = sf_allocate_for_io(MOST_BYTES);
    use_prefix("orders");
    struct sf_volume *volume = open_volume();
    uint64_t seed = 3;
    for (size_t round = 0; round < SF_COUNT(edges) + rounds(8); round++) {
        struct sf_segment *segment;
        size_t size = round < SF_COUNT(edges)
                          ? edges[round]
                          : (1 + next_random(&seed) % (MOST_BYTES / SF_IO_ALIGN)) * SF_IO_ALIGN;
        fill_random(data, size, round);
        OK(volume->ops->create(volume, "one", round % 2 ? size : size + 3 * PART_BYTES, &segment));
        size_t count = cut_and_shuffle(ios, data, size, &seed);
        for (size_t i = 0; round % 3 == 0 && i < count; i++)
            OK(sf_segment_transfer(segment, ios[i]));
        transfer_all_at_once(segment, ios, round % 3 == 0 ? 0 : count);
        OK(volume->ops->shorten(segment, size));
        OK(volume->ops->seal(segment));
        sf_segment_close(segment);
        OK(volume->ops->open(volume, "one", &segment));
        OK(sf_segment_read(segment, 0, found, size));
        REQUIRE(segment->size == size && memcmp(found, data, size) == 0);
        sf_segment_close(segment);
        OK(volume->ops->remove(volume, "one", true));
    }
    sf_volume_close(volume);
    free(data);
    free(found);
    assert_int_equal(count_unsealed(), 0);
}

TEST(others_see_an_upload_and_can_neither_start_nor_seal_it_again)
{
    use_prefix("twice");
    struct sf_volume *first = open_volume(), *second = open_volume();
    struct sf_segment *segment, *rival;
    uint8_t *data = sf_allocate_for_io(2 * PART_BYTES);
    OK(first->ops->create(first, "one", 2 * PART_BYTES, &segment));
    OK(sf_segment_write(segment, 0, data, PART_BYTES));
    assert_int_equal(count_unsealed(), 1);
    OK(second->ops->create(second, "one", 2 * PART_BYTES, &rival));
    FAILS(sf_segment_write(rival, 0, data, PART_BYTES), SF_EXISTS, "started before");
    sf_segment_close(rival);
    assert_int_equal(count_unsealed(), 1);
    OK(first->ops->seal(segment));
    sf_segment_close(segment);
    REQUIRE(sf_record_write(second, "one", data, 2 * PART_BYTES) == SF_EXISTS);
    assert_int_equal(count_unsealed(), 0);
    sf_volume_close(first);
    sf_volume_close(second);
    free(data);
}

static _Noreturn void train_for_ever(struct model *model, _Atomic int64_t *durable)
{
    sf_checkpointer *job = open_run(1, SF_START_RESUME);
    int64_t step;
    if (sf_restore(job, &model->state, NULL, &step) != SF_OK)
        _exit(1);
    for (;; *durable = step) {
        model_set(model, ++step);
        if (sf_step(job, step, &model->state, NULL) != SF_OK ||
            sf_wait(job, SF_UNTIL_DURABLE, SF_FOREVER) != SF_OK)
            _exit(1);
    }
}

TEST(kill_9_at_seeded_moments_leaves_the_old_or_the_new_snapshot)
{
    _Atomic int64_t *durable =
        mmap(NULL, sizeof *durable, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct model model;
    uint64_t seed = 5;
    size_t caught_writing = 0, round = 0;
    use_prefix("kills");
    model_init(&model, PART_BYTES + SF_MIB);
    for (; round < rounds(20) || (caught_writing == 0 && round < 100); round++) {
        int64_t before = *durable;
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child == 0)
            train_for_ever(&model, durable);
        int status = 0;
        while (round % 4 != 0 && *durable == before && waitpid(child, &status, WNOHANG) == 0)
            usleep(1000);
        usleep((unsigned)(next_random(&seed) % 150000));
        REQUIRE(status == 0 && kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child);
        REQUIRE(WIFSIGNALED(status));
        /* A request that had been sent whole may still be carried out. */
        sf_sleep(0.1);
        int64_t step = restored_step(&model);
        REQUIRE(step == *durable || step == *durable + 1);
        assert_int_equal(take_warnings("damaged"), 0);
        *durable = step;
        caught_writing += count_unsealed() > 0;
    }
    print_message("%zu kills, %zu with an upload under way\n", round, caught_writing);
    REQUIRE(caught_writing > 0);
    sf_checkpointer *last = open_run(1, SF_START_APPEND);
    OK(save_step(last, &model, *durable + 1, NULL));
    OK(sf_close(last));
    assert_int_equal(count_unsealed(), 0);
    model_free(&model);
}

MAIN(ENTRY(a_bucket_keeps_the_contract), ENTRY(so_does_a_mirror_of_a_directory_and_a_bucket),
     ENTRY(a_sigpipe_inside_libcurl_does_not_end_the_program),
     ENTRY(writes_of_any_size_and_order_make_the_same_object),
     ENTRY(others_see_an_upload_and_can_neither_start_nor_seal_it_again),
     ENTRY(kill_9_at_seeded_moments_leaves_the_old_or_the_new_snapshot))
