#include "block/engine.h"
#include "support/faults.h"
#include "support/fixture.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_bool direct;
static struct sf_file file = {.name = "the file", .location = location, .direct = &direct};

static void submit_to_file(void *engine, struct sf_io *io)
{
    sf_engine_submit(engine, &file, io);
}

static bool reads_the_file(struct sf_engine *engine)
{
    uint8_t found[4] = {0};
    write_text(location, "text");
    file.descriptor.fd = open(location, O_RDONLY);
    OK(sf_io_run(submit_to_file, engine, (struct sf_io){.data = found, .size = sizeof found}));
    REQUIRE(close(file.descriptor.fd) == 0);
    return memcmp(found, "text", sizeof found) == 0;
}

TEST(a_ring_that_is_short_of_memory_for_a_moment_is_not_given_up)
{
    struct sf_engine *engine;
    OK(sf_engine_open_uring(&engine));
    faults.busy_submits = 3;
    REQUIRE(reads_the_file(engine) && faults.busy_submits == 0);
    engine->destroy(engine);
    assert_int_equal(take_warnings(""), 0);
}

/* The read succeeds, and its bytes are not in this process's memory. */
static void read_into_a_child(struct sf_engine *engine, struct sf_io *io)
{
    (void)engine;
    if (fork() == 0)
        _exit(0);
    REQUIRE(wait(NULL) > 0);
    sf_file_finish(io, (ssize_t)io->size);
}

TEST(a_read_into_private_memory_is_made_again_if_the_process_forks_under_it)
{
    REQUIRE(reads_the_file(&(struct sf_engine){.submit = read_into_a_child}));
}

MAIN(ENTRY(a_ring_that_is_short_of_memory_for_a_moment_is_not_given_up),
     ENTRY(a_read_into_private_memory_is_made_again_if_the_process_forks_under_it))
