/* What someone on the wire sees of RDMA, and can do to it. tests/rdma taps a real link. */
#include "support/served.h"
#include "volume/remote/client.h"

#define SECRET "the weights, 32 bytes at a time."
enum { SEGMENT_BYTES = 9 << 20, SECRET_BYTES = sizeof SECRET - 1, MAX_SEEN = 1024 };

static struct {
    pthread_mutex_t lock;
    size_t count, secrets[2]; /* by whether written */
    struct sf_digest starts[MAX_SEEN];
} seen = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void tap(bool write, const uint8_t *data, size_t size)
{
    pthread_mutex_lock(&seen.lock);
    seen.secrets[write] += memmem(data, size, SECRET, SECRET_BYTES) != NULL;
    if (seen.count < MAX_SEEN)
        seen.starts[seen.count++] = sf_digest_of(data, SECRET_BYTES);
    pthread_mutex_unlock(&seen.lock);
}

static struct sf_remote *start(void)
{
    seen.count = seen.secrets[false] = seen.secrets[true] = 0;
    nic->tap = tap;
    use_loopback_nics(1);
    start_server();
    struct sf_volume *volume;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    return (struct sf_remote *)volume;
}

/* The transfers that `corrupt_write` and `corrupt_read` count to get a flipped bit. */
static void round_trip(struct sf_remote *remote, const char *name, long corrupt_write,
                       long corrupt_read)
{
    struct sf_region sent, found;
    struct sf_segment *segment;
    OK(sf_region_open_host(&sent, SEGMENT_BYTES, NULL));
    OK(sf_region_open_host(&found, SEGMENT_BYTES, NULL));
    for (size_t at = 0; at < SEGMENT_BYTES; at += SECRET_BYTES)
        memcpy(sent.data + at, SECRET, SECRET_BYTES);
    OK(remote->base.ops->create(&remote->base, name, SEGMENT_BYTES, &segment));
    nic->corrupt_countdown = corrupt_write;
    OK(sf_segment_transfer(
        segment,
        (struct sf_io){.write = true, .data = sent.data, .region = &sent, .size = SEGMENT_BYTES}));
    OK(remote->base.ops->seal(segment));
    nic->corrupt_countdown = corrupt_read;
    OK(sf_segment_transfer(
        segment, (struct sf_io){.data = found.data, .region = &found, .size = SEGMENT_BYTES}));
    REQUIRE(memcmp(sent.data, found.data, SEGMENT_BYTES) == 0);
    sf_segment_close(segment);
    sf_region_close(&sent);
    sf_region_close(&found);
    assert_int_equal(server->tenants.first->moved_bytes[true][false], 0);
}

TEST(with_keys_no_nic_moves_or_is_given_a_plain_byte)
{
    struct sf_remote *remote = start();
    round_trip(remote, "one", 0, 0);
    sf_volume_close(&remote->base);
    REQUIRE(nic->moved_bytes[0] == 2L * SEGMENT_BYTES && seen.count > 0);
    REQUIRE(seen.secrets[false] == 0 && seen.secrets[true] == 0);
    EVENTUALLY(slots_in_use() == 0);
    for (size_t i = 0; i < server->slots.count; i++)
        assert_null(server->slots.all[i].region.attachments);
    REQUIRE(2 * server->slots.count * SF_SLOT_BYTES <= serving.pool_bytes);
}

TEST(plain_data_turns_it_off_both_ways)
{
    serving.plain_data = true;
    struct sf_remote *remote = start();
    round_trip(remote, "one", 0, 0);
    sf_volume_close(&remote->base);
    REQUIRE(seen.secrets[false] > 0 && seen.secrets[true] > 0);
}

/* All the bytes are alike, so a key stream that is used twice shows as ciphertext that repeats. */
TEST(no_key_stream_is_used_twice_whatever_is_tried_again)
{
    struct sf_remote *remote = start();
    round_trip(remote, "one", 0, 0);
    round_trip(remote, "two", 2, 3);
    stop_server();
    start_server();
    round_trip(remote, "three", 0, 0);
    sf_volume_close(&remote->base);
    REQUIRE(seen.count > 200 && seen.count < MAX_SEEN);
    for (size_t i = 0; i < seen.count; i++)
        for (size_t j = 0; j < i; j++)
            REQUIRE(memcmp(&seen.starts[i], &seen.starts[j], sizeof *seen.starts) != 0);
}

TEST(the_tag_catches_a_changed_bit_each_way_and_the_bytes_are_sent_again)
{
    setenv("STILLFRAME_STREAMS", "1", 1);
    struct sf_remote *remote = start();
    unsetenv("STILLFRAME_STREAMS");
    round_trip(remote, "one", 2, 0);
    REQUIRE(take_warnings("damaged or forged") > 0);
    assert_int_equal(server->metrics.troubles[SF_TROUBLE_DIGEST], 1);
    round_trip(remote, "two", 0, 2);
    REQUIRE(take_warnings("damaged or forged") > 0);
    sf_volume_close(&remote->base);
}

TEST(a_client_that_would_not_encrypt_gets_no_queue_pair_and_goes_by_tls)
{
    struct sf_remote *remote = start();
    uint64_t unused;
    sf_lock(&remote->monitor);
    remote->welcome.plain_data = true;
    sf_unlock(&remote->monitor);
    OK(sf_stream_ready(&remote->streams[0], NULL, &unused));
    REQUIRE(!remote->streams[0].pair && remote->streams[0].channel.tls);
    REQUIRE(strstr(remote->why_tcp, "only encrypted"));
    sf_volume_close(&remote->base);
}

MAIN(SERVED(with_keys_no_nic_moves_or_is_given_a_plain_byte),
     SERVED(plain_data_turns_it_off_both_ways),
     SERVED(no_key_stream_is_used_twice_whatever_is_tried_again),
     SERVED(the_tag_catches_a_changed_bit_each_way_and_the_bytes_are_sent_again),
     SERVED(a_client_that_would_not_encrypt_gets_no_queue_pair_and_goes_by_tls))
