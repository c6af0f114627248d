/* A server with no keys, and sockets that belong to another user. These need root. */
#include "net/tls.h"
#include "support/served.h"
#include "volume/record.h"
#include "volume/remote/client.h"

#include <sys/fsuid.h>
#include <unistd.h>

enum { OTHER_USER = 54321 };

static struct sf_remote *start(void)
{
    if (geteuid() != 0)
        skip();
    unsetenv("STILLFRAME_KEY");
    serving.keys = NULL;
    serving.metrics = "127.0.0.1:0";
    use_loopback_nics(1);
    start_server();
    struct sf_volume *volume;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    OK(sf_record_write(volume, "one", "text", 4));
    return (struct sf_remote *)volume;
}

static void connect_as(uid_t user, struct sf_channel *channel, const union sf_address *address)
{
    setfsuid(user);
    sf_status status = sf_channel_connect(channel, address, 30);
    setfsuid(0);
    OK(status);
}

static sf_status open_with(uid_t user, const struct sf_key *key, struct sf_encoder first)
{
    struct sf_channel channel;
    struct sf_frame reply;
    connect_as(user, &channel, &server->facts.address);
    if (key)
        OK(sf_tls_connect(&channel, key));
    sf_status status = sf_frame_ask(&channel, &first, &reply);
    sf_channel_close(&channel);
    return status;
}

static struct sf_encoder join(struct sf_remote *remote)
{
    struct sf_token token;
    OK(sf_session_try(remote, sf_session_token, &token));
    struct sf_encoder out = sf_frame_begin(SF_FRAME_JOIN);
    sf_put_token(&out, remote->welcome.session);
    sf_put_token(&out, token);
    return out;
}

/* A queue pair needs a token that only a stream is given. */
TEST(another_user_gets_no_session_and_no_stream_even_with_a_token)
{
    struct sf_remote *remote = start();
    const struct sf_key *key = &remote->settings.key;
    const struct sf_token none = {{0}};
    OK(open_with(0, key, sf_session_hello(remote, false, none)));
    OK(open_with(0, NULL, join(remote)));
    FAILS(open_with(OTHER_USER, key, sf_session_hello(remote, false, none)), SF_DENIED,
          "only its own user");
    FAILS(open_with(OTHER_USER, key, join(remote)), SF_DENIED, "--keys FILE");
    FAILS(open_with(OTHER_USER, NULL, join(remote)), SF_DENIED, "user 54321");
    assert_int_equal(server->metrics.troubles[SF_TROUBLE_KEY], 3);
    sf_volume_close(&remote->base);
}

static const char *metrics_for(uid_t user)
{
    static const char request[] = "GET /metrics HTTP/1.1\r\n\r\n";
    static char page[1 << 16];
    struct sf_channel channel;
    connect_as(user, &channel, &server->facts.metrics);
    OK(sf_channel_send(&channel, request, strlen(request)));
    memset(page, 0, sizeof page);
    (void)sf_channel_receive(&channel, page, sizeof page - 1);
    sf_channel_close(&channel);
    return page;
}

TEST(another_user_gets_no_metrics)
{
    sf_volume_close(&start()->base);
    REQUIRE(strstr(metrics_for(0), "run=\"run\""));
    const char *page = metrics_for(OTHER_USER);
    REQUIRE(strstr(page, "403 Forbidden") && !strstr(page, "run=\"run\""));
}

static atomic_int frames_heard;

/* It takes the key that everyone knows, and would serve anyone. */
static void *serve_as_another_user(void *listener)
{
    struct sf_channel channel;
    struct sf_frame request;
    const struct sf_key *key;
    setfsuid(OTHER_USER);
    sf_channel_stirs(&(struct sf_channel){.socket.fd = *(int *)listener}, 30);
    sf_channel_adopt(&channel, accept4(*(int *)listener, NULL, NULL, SOCK_NONBLOCK), 30);
    if (sf_tls_accept(&channel, sf_tenants_find, &server->tenants, &key) == SF_OK)
        frames_heard += sf_frame_receive(&channel, &request) == SF_OK;
    sf_channel_close(&channel);
    return NULL;
}

TEST(a_client_tells_another_users_server_nothing)
{
    struct sf_remote *remote = start();
    union sf_address address;
    int listener;
    pthread_t thread;
    REQUIRE(sf_address_parse("127.0.0.1", 0, &address));
    OK(sf_listen(&address, &listener));
    snprintf(location, sizeof location, "sf://%s/run", sf_address_text(&address).text);
    struct sf_volume *volume;
    OK(sf_thread_start(&thread, "other", serve_as_another_user, &listener));
    FAILS(sf_volume_open(location, SF_VOLUME_CREATE, &volume), SF_DENIED,
          "the server is user 54321's");
    pthread_join(thread, NULL);

    /* The port has changed hands under a running job. */
    int64_t time_ms;
    remote->welcome.address = address;
    OK(sf_thread_start(&thread, "other", serve_as_another_user, &listener));
    REQUIRE(remote->base.ops->stamp(&remote->base, "one", true, &time_ms) == SF_DENIED);
    pthread_join(thread, NULL);
    assert_int_equal(frames_heard, 0);
    close(listener);
    sf_volume_close(&remote->base);
}

MAIN(SERVED(another_user_gets_no_session_and_no_stream_even_with_a_token),
     SERVED(another_user_gets_no_metrics), SERVED(a_client_tells_another_users_server_nothing))
