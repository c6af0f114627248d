/*
 * What a client sends on a control connection. Between two requests, STREAM starts a stream, which
 * has the input until it fails or meets HANG_UP.
 */
#include "fuzz/memory_volume.h"
#include "fuzz/peer.h"
#include "net/tls.h"
#include "server/state.h"

enum { STREAM = '(', HANG_UP = ')', READ_ONLY = 'r', RANGE_BYTES = 20, PAGE = SF_IO_ALIGN };

static struct sf_tenant tenant = {.name = "tenant"};
static struct sf_credential credential = {.tenant = &tenant};
static struct sf_server server = {
    .options = {.drive_count = 1, .plain_data = true},
    .timeout_seconds = 30,
    .tenants = {.first = &tenant, .count = 1},
    .fair_queue = {.lock = PTHREAD_MUTEX_INITIALIZER, .count = 1},
    .store = &memory_volume,
    .max_descriptors = 32,
    .descriptors_of_handle = 1,
};

/* Only a control connection has a key. A second would wait for the first, on this same thread. */
sf_status sf_tls_accept(struct sf_channel *channel, sf_key_finder find, void *context,
                        const struct sf_key **key)
{
    (void)channel, (void)find, (void)context;
    next_byte(&peer.in);
    *key = &credential.key;
    return server.sessions ? sf_fail(SF_DENIED, "the key is wrong") : SF_OK;
}

static void serve(void)
{
    struct sf_connection connection = {.server = &server,
                                       .channel = {.open = true},
                                       .peer.any.sa_family = AF_INET,
                                       .lending = PTHREAD_MUTEX_INITIALIZER,
                                       .next = server.connections};
    server.connections = &connection;
    sf_connection_serve(&connection);
    REQUIRE(!connection.session);
    server.connections = connection.next;
}

static bool skip(uint8_t mark)
{
    return peer.in.left > 0 && *peer.in.at == mark && next_byte(&peer.in);
}

static bool stirs(struct sf_channel *channel)
{
    (void)channel;
    if (server.connections->next)
        return !skip(HANG_UP);
    while (skip(STREAM))
        serve();
    return true;
}

static void seal_frame(uint32_t type, uint8_t *body, size_t size)
{
    size_t digests_at = RANGE_BYTES + (type == SF_FRAME_WRITE ? sizeof(uint32_t) : 0);
    if ((type != SF_FRAME_WRITE && type != SF_FRAME_CHECK) || size < digests_at)
        return;
    struct sf_decoder in = {.at = body + digests_at - sizeof(uint32_t), .left = sizeof(uint32_t)};
    seal_digests(body + digests_at, size - digests_at, sf_get_u32(&in));
}

bool fuzz(struct sf_decoder in)
{
    peer = (struct peer){.in = in, .on_frame = seal_frame, .stirs = stirs};
    put_record("old", (struct sf_decoder){.at = (const uint8_t *)"old", .left = 3});
    credential.read_only = skip(READ_ONLY);
    server.complained_at = 0;
    size_t changes = memory_changes;
    serve();
    REQUIRE(!credential.read_only || memory_changes == changes);
    REQUIRE(!server.sessions && server.descriptors == 0 && tenant.descriptors == 0);
    REQUIRE(server.removal_count == 0);
    REQUIRE(server.slots.taken == 0 && server.fair_queue.taken == 0);
    memory_clear();
    return peer.frames_sent[SF_FRAME_OK] > 0 && peer.frames_sent[SF_FRAME_ERROR] == 0;
}

/* The session's id is the first secret, and its first token the second. */
static void put_opening(struct sf_encoder *seed)
{
    sf_put_bytes(seed, (uint8_t[]){SF_TLS_FIRST_BYTE}, 1);
    put_fields(seed, SF_FRAME_HELLO, "4444kt", 1, 1, 1, 1000, 0, "project/run");
    put_fields(seed, SF_FRAME_TOKEN, "");
}

static void put_transfer(struct sf_encoder *seed, enum sf_frame_type type)
{
    sf_put_bytes(seed, (uint8_t[]){STREAM}, 1);
    put_fields(seed, SF_FRAME_JOIN, "kk", 1, 2);
    put_fields(seed, type, "4884k", 0, 1, 0, PAGE, 0);
    sf_put_bytes(seed, (uint8_t[]){HANG_UP}, 1);
}

void make_seeds(void)
{
    sf_monitor_init(&server.monitor);
    sf_writers_init(&server.writers);
    OK(sf_slots_open(&server.slots, 1, 1));

    struct sf_encoder seed = {0};
    put_opening(&seed);
    put_fields(&seed, SF_FRAME_CREATE, "t8", "step-0000000001.1-1-00000001.0.0.data", 2 * PAGE);
    put_transfer(&seed, SF_FRAME_WRITE);
    put_fields(&seed, SF_FRAME_CHECK, "884k", 1, 0, PAGE, 0);
    put_fields(&seed, SF_FRAME_SHORTEN, "88", 1, PAGE);
    put_fields(&seed, SF_FRAME_WRITERS, "");
    put_fields(&seed, SF_FRAME_SEAL, "8", 1);
    put_fields(&seed, SF_FRAME_CLOSE, "8", 1);
    add_seed(&seed);

    put_opening(&seed);
    put_fields(&seed, SF_FRAME_CREATE, "t8", "a", 0);
    put_fields(&seed, SF_FRAME_RESUME, "t", "a");
    put_fields(&seed, SF_FRAME_REPLACE, "8", 2);
    put_fields(&seed, SF_FRAME_STAMP, "t4", "a", 1);
    put_fields(&seed, SF_FRAME_ROOM, "");
    put_fields(&seed, SF_FRAME_REMOVE, "t4", "a", 1);
    add_seed(&seed);

    put_opening(&seed);
    put_fields(&seed, SF_FRAME_LOOK_UP, "48tt", 1, 2, "old", "a");
    put_fields(&seed, SF_FRAME_LOOK_UP, "48t", 0, 1, "old");
    put_fields(&seed, SF_FRAME_REMOVE_MANY, "48tt", 1, 2, "old", "a");
    put_fields(&seed, SF_FRAME_REMOVE_MANY, "48t", 0, 1, "b");
    add_seed(&seed);

    sf_put_bytes(&seed, (uint8_t[]){READ_ONLY}, 1);
    put_opening(&seed);
    put_fields(&seed, SF_FRAME_LIST, "");
    put_fields(&seed, SF_FRAME_STAMP, "t4", "old", 0);
    put_fields(&seed, SF_FRAME_OPEN, "t", "old");
    put_transfer(&seed, SF_FRAME_READ);
    put_fields(&seed, SF_FRAME_AUDIT, "t44", "old", 0, 0);
    add_seed(&seed);

    sf_put_bytes(&seed, (uint8_t[]){READ_ONLY, SF_TLS_FIRST_BYTE}, 2);
    put_fields(&seed, SF_FRAME_RUNS, "4", 1000);
    add_seed(&seed);
}
