/* The ranks' tree, on real sockets. One thread plays all ranks, since no call waits for another. */
#include "ranks/links.h"
#include "support/fixture.h"

#include <sys/wait.h>

enum { MOST_RANKS = 23, PATIENCE_MS = 60000, BLINK_MS = 20 };

static sf_tree *trees[MOST_RANKS];
static struct sf_tree_place places[MOST_RANKS];
static uint32_t ranks;

static void open_all(uint32_t count, const char *where)
{
    ranks = count;
    for (uint32_t rank = 0; rank < ranks; rank++)
        OK(sf_tree_open(rank, ranks, where, &places[rank], &trees[rank]));
}

static void connect_from(uint32_t first)
{
    for (uint32_t rank = first; rank < ranks; rank++)
        OK(sf_tree_connect(trees[rank], places[places[rank].parent].address, "secret"));
}

static void close_rank(uint32_t rank)
{
    sf_tree_close(trees[rank]);
    trees[rank] = NULL;
}

static void close_all(void)
{
    for (uint32_t rank = 0; rank < ranks; rank++)
        close_rank(rank);
}

/* The ranks take turns to have the largest value, and half of those are negative. */
static void start_round(uint32_t rank, size_t count)
{
    int64_t *values = sf_allocate(count, sizeof *values);
    REQUIRE(values);
    for (size_t i = 0; i < count; i++)
        values[i] = (int64_t)i * (i % 2 ? -1 : 1) - (int64_t)((i + rank) % ranks);
    OK(sf_tree_start(trees[rank], values, count));
    free(values);
}

static void finish_round(uint32_t rank, size_t count)
{
    int64_t *values = sf_allocate(count, sizeof *values);
    REQUIRE(values);
    OK(sf_tree_wait(trees[rank], values, PATIENCE_MS));
    for (size_t i = 0; i < count; i++)
        REQUIRE(values[i] == (int64_t)i * (i % 2 ? -1 : 1));
    free(values);
}

/* The last leaf ends first, which shows that the ranks above it need no call to pass a round on. */
static void run_round(size_t count)
{
    for (uint32_t rank = 0; rank < ranks; rank++)
        start_round(rank, count);
    for (uint32_t rank = ranks; rank-- > 0;)
        finish_round(rank, count);
}

TEST(rounds_of_every_size_give_every_rank_the_largest_values)
{
    static const uint32_t counts[] = {1, 2, 5, 6, MOST_RANKS};
    static const size_t sizes[] = {1, 0, 12, SF_FRAGMENT_VALUES, SF_FRAGMENT_VALUES + 1, 4567};
    for (size_t i = 0; i < SF_COUNT(counts); i++) {
        open_all(counts[i], i % 2 ? "127.0.0.1" : "nowhere,lo");
        connect_from(0);
        for (size_t j = 0; j < SF_COUNT(sizes); j++)
            run_round(sizes[j]);
        if (ranks == 2) /* More than the sockets hold. */
            run_round(2 * SF_MIB);
        close_all();
    }
}

TEST(a_round_waits_for_the_last_rank_and_outlasts_those_that_close_after_it)
{
    open_all(MOST_RANKS, "lo");
    connect_from(0);
    for (uint32_t rank = 0; rank < ranks - 1; rank++)
        start_round(rank, 3000);
    assert_int_equal(sf_tree_wait(trees[2], NULL, BLINK_MS), SF_PENDING);
    FAILS(sf_tree_start(trees[2], &(int64_t){0}, 1), SF_INVALID, "under way");
    start_round(ranks - 1, 3000);
    for (uint32_t rank = 0; rank < ranks; rank++) {
        finish_round(rank, 3000);
        close_rank(rank);
    }
}

TEST(a_lost_rank_is_named_to_all_also_through_ranks_that_are_in_no_round)
{
    static const uint32_t losses[] = {0, 1, 22};
    for (size_t i = 0; i < SF_COUNT(losses); i++) {
        char words[32];
        snprintf(words, sizeof words, "the log of rank %" PRIu32, losses[i]);
        open_all(MOST_RANKS, "lo");
        connect_from(0);
        run_round(1);
        close_rank(losses[i]);
        for (uint32_t rank = ranks; rank-- > 0;) {
            if (!trees[rank])
                continue;
            start_round(rank, 1);
            FAILS(sf_tree_wait(trees[rank], NULL, PATIENCE_MS), SF_RANKS, "lost touch");
            assert_string_equal(strstr(sf_error_message(), "the log"), words);
        }
        close_all();
    }
}

TEST(rounds_of_different_sizes_fail)
{
    open_all(2, "lo");
    connect_from(0);
    start_round(0, 2);
    start_round(1, 3);
    FAILS(sf_tree_wait(trees[0], NULL, PATIENCE_MS), SF_RANKS, "rank 1 is out of step");
    FAILS(sf_tree_wait(trees[1], NULL, PATIENCE_MS), SF_RANKS, "lost touch");
    close_all();
}

static union sf_address address_of(uint32_t rank)
{
    struct sf_host host;
    union sf_address address;
    OK(sf_host_parse(places[rank].address, strlen(places[rank].address), &host));
    REQUIRE(sf_address_parse(host.name, host.port, &address));
    return address;
}

TEST(strangers_and_ranks_of_another_try_neither_join_nor_hold_up_the_tree)
{
    static const char request[] = "GET /health HTTP/1.1\r\n\r\n";
    open_all(3, "lo");
    union sf_address door = address_of(0);
    OK(sf_tree_connect(trees[0], NULL, "secret"));
    struct sf_channel strangers[2 * SF_MAX_CALLERS];
    for (size_t i = 0; i < SF_COUNT(strangers); i++) {
        OK(sf_channel_connect(&strangers[i], &door, PATIENCE_MS / 1000.0));
        if (i % 4 == 1 || i % 8 == 2)
            OK(sf_channel_send(&strangers[i], request, i % 2 ? 3 : sizeof request));
        if (i % 8 == 3)
            sf_channel_close(&strangers[i]);
    }
    sf_tree *earlier;
    OK(sf_tree_open(1, 3, "lo", &(struct sf_tree_place){0}, &earlier));
    OK(sf_tree_connect(earlier, places[0].address, "the secret before"));
    OK(sf_tree_start(earlier, &(int64_t){99}, 1));
    assert_int_equal(sf_tree_wait(earlier, NULL, 10 * BLINK_MS), SF_PENDING);

    connect_from(1);
    run_round(1);
    FAILS(sf_tree_wait(earlier, NULL, PATIENCE_MS), SF_RANKS, "rank 0 at 127.0.0.1");
    sf_tree_close(earlier);
    for (size_t i = 0; i < SF_COUNT(strangers); i++) {
        if (strangers[i].open)
            assert_int_equal(sf_channel_receive(&strangers[i], &(char){0}, 1), SF_UNREACHABLE);
        sf_channel_close(&strangers[i]);
    }
    close_all();
}

TEST(a_rank_calls_again_if_it_is_turned_away_and_refuses_a_stranger_for_its_parent)
{
    union sf_address door;
    int listener;
    REQUIRE(sf_address_parse("127.0.0.1", 0, &door));
    OK(sf_listen(&door, &listener));
    open_all(2, "lo");
    OK(sf_tree_connect(trees[1], sf_address_text(&door).text, "secret"));
    start_round(1, 1);
    for (int call = 0; call < 2; call++) {
        REQUIRE(poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, PATIENCE_MS) == 1);
        int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        struct sf_digest echo;
        REQUIRE(recv(fd, &echo, sizeof echo, MSG_WAITALL) == sizeof echo);
        REQUIRE(call == 0 || send(fd, &echo, sizeof echo, 0) == sizeof echo);
        close(fd);
    }
    FAILS(sf_tree_wait(trees[1], NULL, PATIENCE_MS), SF_RANKS, "another program answers");
    close(listener);
    close_all();
}

TEST(a_forked_child_does_not_hide_the_end_of_its_rank)
{
    open_all(2, "lo");
    connect_from(0);
    run_round(1);
    pid_t child = fork();
    if (child == 0) {
        int sockets = 0;
        for (int fd = 3; fd < 256; fd++) {
            union sf_address address = {0};
            getsockname(fd, &address.any, &(socklen_t){sizeof address});
            sockets += address.any.sa_family == AF_INET;
        }
        _exit(sockets);
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    run_round(1);
    close_all();
}

TEST(wrong_arguments_are_refused)
{
    FAILS(sf_tree_open(2, 2, "lo", places, trees), SF_INVALID, "a rank below ranks");
    FAILS(sf_tree_open(1, 2, "l,lo0", places, trees), SF_RANKS, "no such interface");
    open_all(2, "lo");
    FAILS(sf_tree_start(trees[1], &(int64_t){0}, 1), SF_INVALID, "not connected");
    FAILS(sf_tree_connect(trees[1], "localhost:1", "secret"), SF_INVALID, "no IP address");
    close_all();
    FAILS(sf_tree_wait(NULL, NULL, 0), SF_INVALID, "closed");
}

MAIN(ENTRY(rounds_of_every_size_give_every_rank_the_largest_values),
     ENTRY(a_round_waits_for_the_last_rank_and_outlasts_those_that_close_after_it),
     ENTRY(a_lost_rank_is_named_to_all_also_through_ranks_that_are_in_no_round),
     ENTRY(rounds_of_different_sizes_fail),
     ENTRY(strangers_and_ranks_of_another_try_neither_join_nor_hold_up_the_tree),
     ENTRY(a_rank_calls_again_if_it_is_turned_away_and_refuses_a_stranger_for_its_parent),
     ENTRY(a_forked_child_does_not_hide_the_end_of_its_rank), ENTRY(wrong_arguments_are_refused))
