#include "base/system.h"
#include "net/tls.h"
#include "support/fixture.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/wait.h>
#include <unistd.h>

static struct sf_key key;
static struct sf_channel client, server;
static int key_updates;

/* First, since OpenSSL reads its configuration once in a process. */
TEST(a_system_that_forbids_tls_1_3_is_named_as_the_cause)
{
    static const char *const settings[] = {"MaxProtocol = TLSv1.2", "Protocol = -TLSv1.3"};
    for (size_t i = 0; i < SF_COUNT(settings); i++) {
        char text[256];
        snprintf(text, sizeof text,
                 "openssl_conf = a\n[a]\nssl_conf = b\n[b]\nsystem_default = c\n[c]\n%s\n",
                 settings[i]);
        write_text(location, text);
        if (fork() == 0) {
            setenv("OPENSSL_CONF", location, 1);
            _exit(sf_tls_start() == SF_OK || !strstr(sf_error_message(), "its configuration"));
        }
        int status;
        REQUIRE(wait(&status) > 0 && status == 0);
    }
}

TEST(a_bad_key_leaves_no_error_for_the_programs_own_openssl_calls)
{
    FAILS(sf_key_make("alice", "not hex!", &key), SF_INVALID, "hexadecimal");
    assert_int_equal(ERR_peek_error(), 0);
}

static void open_channels(void)
{
    int ends[2];
    OK(sf_key_make_keyless(&key));
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    sf_channel_adopt(&client, ends[0], 30);
    sf_channel_adopt(&server, ends[1], 30);
}

static const struct sf_key *the_key(void *context, const char *identity, size_t length)
{
    (void)identity, (void)length;
    return context;
}

static void *accept_client(void *unused)
{
    const struct sf_key *found;
    return sf_tls_accept(&server, the_key, &key, &found) == SF_OK ? &server : unused;
}

static void count_key_updates(int sent, int version, int type, const void *message, size_t size,
                              SSL *tls, void *context)
{
    (void)sent, (void)version, (void)size, (void)tls, (void)context;
    key_updates += type == SSL3_RT_HANDSHAKE && *(const uint8_t *)message == SSL3_MT_KEY_UPDATE;
}

TEST(a_long_connection_changes_its_key_and_loses_no_byte)
{
    pthread_t thread;
    void *accepted;
    open_channels();
    OK(sf_thread_start(&thread, "accept", accept_client, NULL));
    OK(sf_tls_connect(&client, &key));
    REQUIRE(pthread_join(thread, &accepted) == 0 && accepted);
    SSL_set_msg_callback(server.tls, count_key_updates);

    char found[12];
    OK(sf_channel_send(&client, "one ", 4));
    client.sent_bytes = 64 * SF_GIB;
    OK(sf_channel_send(&client, "two ", 4));
    OK(sf_channel_send(&client, "more", 4));
    for (size_t at = 0; at < sizeof found; at += 4) {
        REQUIRE(sf_channel_stirs(&server, 0));
        OK(sf_channel_receive(&server, found + at, 4));
    }
    assert_memory_equal(found, "one two more", sizeof found);
    REQUIRE(key_updates == 1 && !sf_channel_stirs(&server, 0));
    sf_channel_close(&client);
    sf_channel_close(&server);
}

static void fail_for_memory(void *context, bool waiting)
{
    (void)waiting;
    ERR_raise(ERR_LIB_SSL, ERR_R_MALLOC_FAILURE);
    sf_channel_break(context);
}

/* A refusal is final, and any other failure is tried again. */
TEST(a_failure_inside_openssl_is_not_taken_for_a_wrong_key)
{
    open_channels();
    client.on_wait = fail_for_memory;
    client.waiter = &client;
    assert_int_equal(sf_tls_connect(&client, &key), SF_UNREACHABLE);
    sf_channel_close(&client);
    sf_channel_close(&server);
}

MAIN(ENTRY(a_system_that_forbids_tls_1_3_is_named_as_the_cause),
     ENTRY(a_bad_key_leaves_no_error_for_the_programs_own_openssl_calls),
     ENTRY(a_long_connection_changes_its_key_and_loses_no_byte),
     ENTRY(a_failure_inside_openssl_is_not_taken_for_a_wrong_key))
