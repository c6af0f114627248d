/* Clients that break the rules, each followed by an honest one that must still be served. */
#include "net/tls.h"
#include "support/served.h"
#include "volume/record.h"

#include <errno.h>
#include <sys/resource.h>

struct client {
    struct sf_channel control, stream;
    struct sf_token session;
    struct sf_frame reply;
};

static struct client one, two;

static sf_status connect_as(struct sf_channel *channel, const char *key_text)
{
    struct sf_key key;
    sf_channel_close(channel);
    OK(sf_channel_connect(channel, &server->facts.address, 30));
    if (!key_text)
        return SF_OK;
    char tenant[SF_TENANT_BYTES];
    snprintf(tenant, sizeof tenant, "%.*s", (int)strcspn(key_text, ":"), key_text);
    OK(sf_key_make(tenant, strchr(key_text, ':') + 1, &key));
    return sf_tls_connect(channel, &key);
}

static sf_status hello_as(struct client *client, const char *key, const char *run, uint32_t version,
                          struct sf_token replaced)
{
    OK(connect_as(&client->control, key));
    struct sf_encoder out = sf_frame_begin(SF_FRAME_HELLO);
    const uint32_t fields[] = {version, version + 1, true, 1000};
    for (size_t i = 0; i < SF_COUNT(fields); i++)
        sf_put_u32(&out, fields[i]);
    sf_put_token(&out, replaced);
    sf_put_text(&out, run);
    sf_put_text(&out, "a field of some later version");
    SF_TRY(sf_frame_ask(&client->control, &out, &client->reply));
    assert_int_equal(sf_get_u32(&client->reply.in), SF_PROTOCOL_VERSION);
    client->session = sf_get_token(&client->reply.in);
    return SF_OK;
}

static sf_status hello(struct client *client, const char *key, const char *run)
{
    return hello_as(client, key, run, SF_PROTOCOL_VERSION, (struct sf_token){{0}});
}

static sf_status ask(struct client *client, enum sf_frame_type type, const char *name,
                     uint64_t number)
{
    struct sf_encoder out = sf_frame_begin(type);
    if (name)
        sf_put_text(&out, name);
    sf_put_u64(&out, number);
    return sf_frame_ask(&client->control, &out, &client->reply);
}

static struct sf_token get_token(struct client *client)
{
    OK(ask(client, SF_FRAME_TOKEN, NULL, 0));
    return sf_get_token(&client->reply.in);
}

static sf_status join_on(struct sf_channel *stream, const char *key, struct sf_token session,
                         struct sf_token token)
{
    struct sf_frame reply;
    OK(connect_as(stream, key));
    struct sf_encoder out = sf_frame_begin(SF_FRAME_JOIN);
    sf_put_token(&out, session);
    sf_put_token(&out, token);
    return sf_frame_ask(stream, &out, &reply);
}

/* With the segment "one" created, as number 1. */
static void get_ready(struct client *client, const char *key)
{
    OK(hello(client, key, "rogue"));
    OK(ask(client, SF_FRAME_REMOVE, "one", false));
    OK(ask(client, SF_FRAME_CREATE, "one", SF_SLOT_BYTES));
    OK(join_on(&client->stream, key, client->session, get_token(client)));
}

static uint8_t zeros[SF_IO_ALIGN];

static void request(struct sf_channel *stream, enum sf_frame_type type, bool rdma, uint64_t handle,
                    uint64_t offset, uint32_t size)
{
    struct sf_encoder out = sf_frame_begin(type);
    sf_put_u32(&out, rdma);
    sf_put_u64(&out, handle);
    sf_put_u64(&out, offset);
    sf_put_u32(&out, size);
    for (size_t i = 0; i < SF_MAX_SPANS; i++)
        sf_put_digest(&out, sf_digest_of(zeros, sizeof zeros));
    OK(sf_frame_send(stream, &out));
}

static sf_status ask_for_slot(struct client *client, enum sf_frame_type type, uint64_t handle,
                              uint64_t offset, uint32_t size)
{
    request(&client->stream, type, false, handle, offset, size);
    return sf_frame_await(&client->stream, &client->reply);
}

static void require_hung_up(struct sf_channel *channel)
{
    uint8_t byte;
    while (sf_channel_receive(channel, &byte, 1) == SF_OK)
        continue;
    REQUIRE(channel->cause != ETIMEDOUT);
}

static void an_honest_client_is_served(void)
{
    static int64_t step;
    struct model model;
    model_init(&model, 100000);
    sf_checkpointer *checkpointer = open_run(1, SF_START_APPEND);
    OK(save_step(checkpointer, &model, ++step, NULL));
    OK(sf_close(checkpointer));
    assert_int_equal(restored_step(&model), step);
    model_free(&model);
}

static void finish(enum sf_trouble trouble, uint64_t count)
{
    an_honest_client_is_served();
    EVENTUALLY(server->metrics.troubles[trouble] >= count);
    assert_int_equal(server->metrics.troubles[trouble], count);
    struct sf_channel *channels[] = {&one.control, &one.stream, &two.control, &two.stream};
    for (size_t i = 0; i < SF_COUNT(channels); i++)
        sf_channel_close(channels[i]);
}

TEST(a_wrong_key_is_refused_even_under_the_right_identity)
{
    start_server();
    REQUIRE(connect_as(&one.control, "alice:ffeeddccbbaa99887766554433221100") == SF_DENIED);
    REQUIRE(connect_as(&one.control, "default:00000000000000000000000000000000") == SF_DENIED);
    struct sf_key key = server->tenants.credentials[0].key;
    key.secret[0] ^= 1;
    OK(connect_as(&one.control, NULL));
    REQUIRE(sf_tls_connect(&one.control, &key) == SF_DENIED);
    REQUIRE(hello(&one, NULL, "run") == SF_DENIED);
    finish(SF_TROUBLE_KEY, 3);
}

TEST(a_tenant_reaches_nothing_of_anothers)
{
    start_server();
    an_honest_client_is_served();
    static const char *const runs[] = {"../alice/run", "/etc", "a//b", ".", "",
                                       "a/..",         "a\nb", "\xff"};
    for (size_t i = 0; i < SF_COUNT(runs); i++)
        REQUIRE(hello(&two, BOB, runs[i]) == SF_INVALID);
    static const char *const names[] = {"../../alice/run/attempt-1", "/x", "..", ""};
    for (size_t i = 0; i < SF_COUNT(names); i++) {
        OK(hello(&two, BOB, "..%2Falice%2Frun"));
        FAILS(ask(&two, i % 2 ? SF_FRAME_OPEN : SF_FRAME_REMOVE, names[i], true), SF_UNREACHABLE,
              "malformed");
    }
    get_ready(&one, ALICE);
    OK(hello_as(&two, BOB, "run", SF_PROTOCOL_VERSION, one.session));
    REQUIRE(ask(&two, SF_FRAME_OPEN, "attempt-1", 0) == SF_NOT_FOUND);
    REQUIRE(ask(&two, SF_FRAME_CLOSE, NULL, 1) == SF_INVALID);
    OK(ask(&one, SF_FRAME_SEAL, NULL, 1));
    finish(SF_TROUBLE_PROTOCOL, SF_COUNT(names));
}

TEST(a_token_works_once_and_only_under_its_own_key)
{
    start_server();
    OK(hello(&one, ALICE, "run"));
    struct sf_token token = get_token(&one);
    OK(join_on(&one.stream, ALICE, one.session, token));
    REQUIRE(join_on(&two.stream, ALICE, one.session, token) == SF_DENIED);
    REQUIRE(join_on(&two.stream, ALICE, one.session, (struct sf_token){{0}}) == SF_DENIED);
    REQUIRE(join_on(&two.stream, BOB, one.session, get_token(&one)) == SF_DENIED);
    REQUIRE(join_on(&two.stream, ALICE_READING, one.session, get_token(&one)) == SF_DENIED);
    REQUIRE(join_on(&two.stream, NULL, one.session, get_token(&one)) == SF_DENIED);
    require_hung_up(&two.stream);
    finish(SF_TROUBLE_TOKEN, 5);
}

TEST(a_queue_pair_needs_a_fresh_token_and_ends_before_its_slot_is_reused)
{
    serving.plain_data = true;
    use_loopback_nics(1);
    start_server();
    get_ready(&one, ALICE);
    struct sf_encoder out = sf_frame_begin(SF_FRAME_ATTACH);
    OK(sf_frame_ask(&one.stream, &out, &one.reply));
    struct sf_token token = sf_get_token(&one.reply.in);
    struct sf_nic_path path = {.to = server->facts.rdma[0], .connect_seconds = 30};
    struct sf_queue_pair *pair, *other;
    REQUIRE(server->nic->connect(&path, (struct sf_token){{1}}, &other) != SF_OK);
    OK(server->nic->connect(&path, token, &pair));
    REQUIRE(server->nic->connect(&path, token, &other) != SF_OK);

    request(&one.stream, SF_FRAME_WRITE, true, 1, 0, sizeof zeros);
    OK(sf_frame_await(&one.stream, &one.reply));
    struct sf_nic_request late = {true, zeros, sf_get_u64(&one.reply.in), sizeof zeros, 0, 0};
    OK(server->nic->move(pair, &late));
    /* Holding the pool's lock stops the server just where it would give the slot back. */
    pthread_mutex_lock(&server->slots.lock);
    sf_channel_close(&one.stream);
    double until = sf_now_seconds() + 10;
    while (server->nic->move(pair, &late) == SF_OK && sf_now_seconds() < until)
        sf_sleep(0.001);
    bool ended = server->nic->move(pair, &late) != SF_OK;
    pthread_mutex_unlock(&server->slots.lock);
    server->nic->close(pair);
    REQUIRE(ended);
    finish(SF_TROUBLE_TOKEN, 2);
}

TEST(a_read_only_key_changes_nothing)
{
    start_server();
    an_honest_client_is_served();
    FAILS(hello(&one, ALICE_READING, "new"), SF_NOT_FOUND, "may only read");
    OK(hello(&one, ALICE_READING, "run"));
    REQUIRE(ask(&one, SF_FRAME_CREATE, "one", 0) == SF_DENIED);
    REQUIRE(ask(&one, SF_FRAME_RESUME, "attempt-1", 0) == SF_DENIED);
    REQUIRE(ask(&one, SF_FRAME_REMOVE, "attempt-1", true) == SF_DENIED);
    OK(ask(&one, SF_FRAME_OPEN, "attempt-1", 0));
    OK(join_on(&one.stream, ALICE_READING, one.session, get_token(&one)));
    FAILS(ask_for_slot(&one, SF_FRAME_WRITE, 1, 0, SF_IO_ALIGN), SF_INVALID,
          "not open for writing");
    OK(ask(&one, SF_FRAME_CLOSE, NULL, 1));
    OK(ask(&one, SF_FRAME_OPEN, "attempt-1", 0));
    finish(SF_TROUBLE_READ_ONLY, 3);
}

TEST(a_quota_counts_what_is_there_now)
{
    start_server();
    OK(hello(&one, BOB, "a"));
    OK(hello(&two, BOB, "b"));
    OK(ask(&one, SF_FRAME_CREATE, "one", 40 * SF_MIB));
    FAILS(ask(&two, SF_FRAME_CREATE, "two", 40 * SF_MIB), SF_NO_SPACE, "of its quota of 67.1 MB");
    OK(ask(&one, SF_FRAME_SEAL, NULL, 1));
    OK(ask(&one, SF_FRAME_REMOVE, "one", true));
    OK(ask(&one, SF_FRAME_CLOSE, NULL, 1));
    OK(ask(&two, SF_FRAME_CREATE, "two", 40 * SF_MIB));
    finish(SF_TROUBLE_SPACE, 1);
}

static sf_status shorten(struct client *client, uint64_t handle, uint64_t size)
{
    struct sf_encoder out = sf_frame_begin(SF_FRAME_SHORTEN);
    sf_put_u64(&out, handle);
    sf_put_u64(&out, size);
    return sf_frame_ask(&client->control, &out, &client->reply);
}

TEST(shortening_gives_quota_back_and_takes_no_other_size_and_no_sealed_segment)
{
    start_server();
    get_ready(&one, BOB);
    OK(ask(&one, SF_FRAME_CREATE, "two", 40 * SF_MIB));
    REQUIRE(ask(&one, SF_FRAME_CREATE, "three", 40 * SF_MIB) == SF_NO_SPACE);
    const uint64_t bad[][2] = {{2, 0},        {2, 100},  {2, 41 * SF_MIB},
                               {2, -4096ULL}, {0, 4096}, {9, 4096}};
    for (size_t i = 0; i < SF_COUNT(bad); i++)
        REQUIRE(shorten(&one, bad[i][0], bad[i][1]) == SF_INVALID);

    /* Granted before, and sent after. */
    OK(ask_for_slot(&one, SF_FRAME_WRITE, 2, SF_MIB, sizeof zeros));
    OK(shorten(&one, 2, SF_MIB));
    OK(sf_channel_send(&one.stream, zeros, sizeof zeros));
    FAILS(sf_frame_await(&one.stream, &one.reply), SF_INVALID, "outside");
    OK(ask(&one, SF_FRAME_CREATE, "three", 40 * SF_MIB));

    OK(ask(&one, SF_FRAME_SEAL, NULL, 2));
    OK(ask(&one, SF_FRAME_OPEN, "two", 0));
    FAILS(shorten(&one, 2, SF_IO_ALIGN), SF_INVALID, "sealed");
    FAILS(shorten(&one, 4, SF_IO_ALIGN), SF_INVALID, "sealed");
    FAILS(ask(&one, SF_FRAME_SHORTEN, NULL, 1), SF_UNREACHABLE, "malformed");
    finish(SF_TROUBLE_SPACE, 1);
}

TEST(a_transfer_out_of_bounds_or_with_wrong_bytes_writes_nothing)
{
    start_server();
    get_ready(&one, ALICE);
    const uint64_t bad[][3] = {{2, 0, 4096},
                               {0, 0, 4096},
                               {1, 1, 4096},
                               {1, 0, 100},
                               {1, 0, 0},
                               {1, 0, 1U << 31},
                               {1, SF_SLOT_BYTES, 4096},
                               {1, -4096ULL, 8192}};
    for (size_t i = 0; i < SF_COUNT(bad); i++)
        REQUIRE(ask_for_slot(&one, SF_FRAME_WRITE, bad[i][0], bad[i][1], (uint32_t)bad[i][2]) ==
                SF_INVALID);
    uint8_t wrong[SF_IO_ALIGN] = {1};
    OK(ask_for_slot(&one, SF_FRAME_WRITE, 1, 0, sizeof wrong));
    OK(sf_channel_send(&one.stream, wrong, sizeof wrong));
    FAILS(sf_frame_await(&one.stream, &one.reply), SF_UNREACHABLE, "damaged on their way");

    /* Granted before the seal, and sent after it. */
    OK(join_on(&one.stream, ALICE, one.session, get_token(&one)));
    OK(ask_for_slot(&one, SF_FRAME_WRITE, 1, 0, sizeof zeros));
    OK(ask(&one, SF_FRAME_SEAL, NULL, 1));
    OK(sf_channel_send(&one.stream, zeros, sizeof zeros));
    FAILS(sf_frame_await(&one.stream, &one.reply), SF_INVALID, "not open for writing");
    assert_int_equal(bytes_taken(), 0);
    finish(SF_TROUBLE_DIGEST, 1);
}

TEST(an_oversized_truncated_or_unknown_message_is_refused)
{
    serving.timeout_seconds = 2;
    start_server();
    OK(hello(&one, ALICE, "run"));
    FAILS(ask(&one, 999, NULL, 0), SF_UNSUPPORTED, "type 999");
    OK(sf_channel_send(&one.control, "SF\x12\0\xff\xff\xff\x7f", 8));
    FAILS(sf_frame_await(&one.control, &one.reply), SF_UNREACHABLE, "passes the limit");
    require_hung_up(&one.control);

    OK(hello(&one, ALICE, "run"));
    OK(sf_channel_send(&one.control, "SF\x12\0\x03\0\0\0one", 11));
    FAILS(sf_frame_await(&one.control, &one.reply), SF_UNREACHABLE, "malformed");
    OK(hello(&one, ALICE, "run"));
    OK(sf_channel_send(&one.control, "SF\x12\0\x20\0\0\0one", 11));
    require_hung_up(&one.control);
    OK(connect_as(&one.control, NULL));
    OK(sf_channel_send(&one.control, "GET / HTTP/1.1\r\n\r\n", 18));
    require_hung_up(&one.control);
    FAILS(hello_as(&one, ALICE, "run", 7, one.session), SF_UNSUPPORTED, "the client 7 to 8");
    finish(SF_TROUBLE_PROTOCOL, 6);
}

TEST(seeded_random_requests_harm_nothing)
{
    serving.timeout_seconds = 2;
    start_server();
    uint64_t seed = 5;
    for (size_t round = 0; round < rounds(60); round++) {
        get_ready(&one, BOB);
        bool on_stream = round % 3 == 0;
        for (sf_status status = SF_OK; status == SF_OK && next_random(&seed) % 16 != 0;) {
            struct sf_encoder out = sf_frame_begin((on_stream ? SF_FRAME_JOIN : SF_FRAME_HELLO) +
                                                   next_random(&seed) % (on_stream ? 5 : 16));
            for (uint64_t fields = next_random(&seed) % 12; fields > 0; fields--) {
                const uint64_t values[] = {
                    0, 1, 1ULL << 32, 4096, 'o' | 'n' << 8 | 'e' << 16, next_random(&seed)};
                sf_put_bytes(&out, &values[next_random(&seed) % SF_COUNT(values)],
                             4U << next_random(&seed) % 2);
            }
            status = sf_frame_send(on_stream ? &one.stream : &one.control, &out);
        }
        sf_channel_close(&one.stream);
        if (!on_stream)
            (void)ask(&one, SF_FRAME_TOKEN, NULL, 0);
    }
    REQUIRE(server->metrics.troubles[SF_TROUBLE_PROTOCOL] > rounds(60) / 3);
    finish(SF_TROUBLE_KEY, 0);
}

TEST(idle_connections_are_ended_and_keep_nobody_out)
{
    enum { STRANGERS = 560 };
    static struct sf_channel strangers[STRANGERS];
    sf_raise_limit(RLIMIT_NOFILE);
    start_server();
    for (size_t i = 0; i < STRANGERS; i++)
        OK(connect_as(&strangers[i], NULL));
    an_honest_client_is_served();
    REQUIRE(server->metrics.troubles[SF_TROUBLE_OVERLOAD] >= STRANGERS - server->max_strangers);
    /* The oldest made way: the honest client did not have to outwait them all. */
    require_hung_up(&strangers[0]);
    REQUIRE(!sf_channel_stirs(&strangers[STRANGERS / 2], 0));
    for (size_t i = 0; i < STRANGERS; i++)
        sf_channel_close(&strangers[i]);

    stop_server();
    serving.timeout_seconds = 2;
    start_server();
    OK(connect_as(&two.stream, NULL));
    OK(hello(&two, ALICE, "run"));
    get_ready(&one, ALICE);
    OK(ask_for_slot(&one, SF_FRAME_WRITE, 1, 0, SF_IO_ALIGN));
    require_hung_up(&two.stream);
    require_hung_up(&two.control);
    require_hung_up(&one.stream);
    EVENTUALLY(slots_in_use() == 0);
    finish(SF_TROUBLE_CONNECTION, 2);
}

TEST(a_tenant_that_sits_on_slots_leaves_the_others_their_share_and_none_of_its_bytes)
{
    enum { HOARDERS = 12, SHARE = 6 };
    static struct sf_channel streams[HOARDERS];
    start_server();
    get_ready(&two, BOB);
    for (size_t i = 0; i < HOARDERS; i++) {
        OK(join_on(&streams[i], BOB, two.session, get_token(&two)));
        request(&streams[i], SF_FRAME_WRITE, false, 1, 0, SF_SLOT_BYTES);
        OK(sf_frame_receive(&streams[i], &two.reply));
        assert_int_equal(two.reply.type, i < SHARE ? SF_FRAME_MORE : SF_FRAME_WAIT);
        if (i < SHARE)
            OK(sf_channel_send(&streams[i], "secret", 6));
    }
    an_honest_client_is_served();
    for (size_t i = HOARDERS; i-- > 0;)
        sf_channel_close(&streams[i]);
    EVENTUALLY(slots_in_use() == 0);

    struct sf_server_slot *slots[SHARE];
    for (size_t i = 0; i < SHARE; i++) {
        OK(sf_slots_take(&server->slots, &server->tenants.credentials[0], false, &server->stopping,
                         &slots[i]));
        REQUIRE(memcmp(slots[i]->region.data, "secret", 6) != 0);
    }
    for (size_t i = 0; i < SHARE; i++)
        sf_slots_give(&server->slots, slots[i]);
    finish(SF_TROUBLE_KEY, 0);
}

MAIN(SERVED(a_wrong_key_is_refused_even_under_the_right_identity),
     SERVED(a_tenant_reaches_nothing_of_anothers),
     SERVED(a_token_works_once_and_only_under_its_own_key),
     SERVED(a_queue_pair_needs_a_fresh_token_and_ends_before_its_slot_is_reused),
     SERVED(a_read_only_key_changes_nothing), SERVED(a_quota_counts_what_is_there_now),
     SERVED(shortening_gives_quota_back_and_takes_no_other_size_and_no_sealed_segment),
     SERVED(a_transfer_out_of_bounds_or_with_wrong_bytes_writes_nothing),
     SERVED(an_oversized_truncated_or_unknown_message_is_refused),
     SERVED(seeded_random_requests_harm_nothing),
     SERVED(idle_connections_are_ended_and_keep_nobody_out),
     SERVED(a_tenant_that_sits_on_slots_leaves_the_others_their_share_and_none_of_its_bytes))
