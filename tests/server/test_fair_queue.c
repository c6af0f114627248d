#include "support/served.h"
#include "volume/remote/client.h"

#include <unistd.h>

#define LONG_SECONDS 600.0

static struct sf_fair_queue fair_queue = {.lock = PTHREAD_MUTEX_INITIALIZER};

struct receiver {
    struct sf_channel channel;
    int peer;
    double patience_seconds;
    pthread_t thread;
    sf_status status;
    atomic_bool done;
};

static void *receive_two_bytes(void *context)
{
    struct receiver *self = context;
    char bytes[2];
    self->status = sf_fair_queue_receive(&fair_queue, self->patience_seconds, &self->channel, bytes,
                                         sizeof bytes);
    self->done = true;
    return NULL;
}

static void feed(const struct receiver *self, const char *text)
{
    REQUIRE(write(self->peer, text, strlen(text)) > 0);
}

static void start(struct receiver *self, const char *text, double patience_seconds)
{
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    *self = (struct receiver){.peer = ends[1], .patience_seconds = patience_seconds};
    sf_channel_adopt(&self->channel, ends[0], LONG_SECONDS);
    feed(self, text);
    OK(sf_thread_start(&self->thread, "receiver", receive_two_bytes, self));
}

static void finish(struct receiver *self)
{
    EVENTUALLY(self->done);
    pthread_join(self->thread, NULL);
    OK(self->status);
    sf_channel_close(&self->channel);
    close(self->peer);
}

static bool has_read_all(const struct receiver *self)
{
    char byte;
    return recv(self->channel.socket.fd, &byte, 1, MSG_PEEK) < 0;
}

static void set_count(size_t count)
{
    pthread_mutex_lock(&fair_queue.lock);
    fair_queue.count = count;
    pthread_mutex_unlock(&fair_queue.lock);
}

static const struct sf_queued_transfer *first_in_line(void)
{
    pthread_mutex_lock(&fair_queue.lock);
    const struct sf_queued_transfer *first = fair_queue.first;
    pthread_mutex_unlock(&fair_queue.lock);
    return first;
}

static size_t taken(void)
{
    pthread_mutex_lock(&fair_queue.lock);
    size_t count = fair_queue.taken;
    pthread_mutex_unlock(&fair_queue.lock);
    return count;
}

TEST(a_slow_client_holds_no_turn_and_keeps_its_place)
{
    static struct receiver slow, young, last;
    set_count(1);
    start(&slow, "a", LONG_SECONDS);
    EVENTUALLY(has_read_all(&slow) && taken() == 0);

    set_count(0);
    start(&young, "ab", LONG_SECONDS);
    EVENTUALLY(first_in_line());
    const struct sf_queued_transfer *youngs = first_in_line();
    feed(&slow, "b");
    EVENTUALLY(first_in_line() != youngs);
    REQUIRE(!has_read_all(&slow) && !has_read_all(&young));

    set_count(1);
    start(&last, "ab", LONG_SECONDS);
    finish(&last);
    finish(&slow);
    finish(&young);
    REQUIRE(taken() == 0 && !first_in_line());
}

TEST(one_that_has_waited_too_long_goes_out_of_turn)
{
    static struct receiver impatient;
    set_count(0);
    start(&impatient, "ab", 0.01);
    finish(&impatient);
    REQUIRE(taken() == 0 && !first_in_line());
}

static size_t streams_after_writing(size_t pieces)
{
    struct sf_volume *volume;
    struct sf_segment *segment;
    uint8_t *data = sf_allocate_for_io(pieces * SF_SLOT_BYTES);
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    OK(volume->ops->create(volume, "one", pieces * SF_SLOT_BYTES, &segment));
    OK(sf_segment_write(segment, 0, data, pieces * SF_SLOT_BYTES));
    size_t count = ((struct sf_remote *)volume)->stream_count;
    sf_segment_close(segment);
    sf_volume_close(volume);
    free(data);
    return count;
}

TEST(a_client_adds_a_stream_only_once_it_has_fallen_behind)
{
    start_server();
    assert_int_equal(streams_after_writing(2), 1);
    REQUIRE(streams_after_writing(3) > 1);
}

MAIN(cmocka_unit_test(a_slow_client_holds_no_turn_and_keeps_its_place),
     cmocka_unit_test(one_that_has_waited_too_long_goes_out_of_turn),
     SERVED(a_client_adds_a_stream_only_once_it_has_fallen_behind))
