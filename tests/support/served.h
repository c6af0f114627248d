/* A server in the test's own process, so that the sanitizers watch both sides. */
#pragma once

#include "rigs/loopback_nic.h"
#include "server/state.h"
#include "support/fixture.h"

#define ALICE "alice:00112233445566778899aabbccddeeff"
#define ALICE_READING "alice:0123456789abcdef0123456789abcdef"
#define BOB "bob:ffeeddccbbaa99887766554433221100"

extern struct sf_server *server;
extern struct sf_server_options serving; /* for the next start */
extern char drive[PATH_MAX];
extern struct loopback_nic *nic;

/* Afterwards `location` is a run of Alice's on a server that has yet to be started. */
int served_set_up(void **state);
int served_tear_down(void **state);
#define SERVED(name) cmocka_unit_test_setup_teardown(name, served_set_up, served_tear_down)

/* Gives the server, and so the client, the first 1 or 2 of the stand-in NICs. */
void use_loopback_nics(size_t count);

/* It keeps its port from one start to the next. */
void start_server(void);
void stop_server(void);

/* Waits for `condition`, and fails the test if that takes half a minute. */
#define EVENTUALLY(condition)                                                                      \
    for (double until_ = sf_now_seconds() + 30; !(condition); sf_sleep(0.002))                     \
    REQUIRE(sf_now_seconds() < until_)

size_t slots_in_use(void);
uint64_t bytes_taken(void);
