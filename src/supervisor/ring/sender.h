/* Copies this machine's images of one snapshot to the next machine, on threads of its own. */
#pragma once

#include "supervisor/ring/served.h"

enum { SF_MAX_SENDING_THREADS = 8 };

/* It starts as zeros. */
struct sf_sender {
    /* The caller sets these before a start. `previous` is as in sf_copies_offer(). */
    struct sf_served *served;
    union sf_address next;
    uint64_t serial, previous;

    /* These are set once a copy has ended. */
    struct sf_error error;
    struct sf_id id;
    const char *transport;
    _Atomic uint64_t sent_bytes;

    bool running;
    pthread_t thread;
    atomic_bool cancelled, ended;
    struct sf_volume *connection; /* or NULL */
    union sf_address connected_to;
    struct sf_region buffers[SF_MAX_SENDING_THREADS];
};

/* It first makes this machine's offer. Its end raises SIGCHLD in this process. */
sf_status sf_sender_start(struct sf_sender *sender);

/* Returns true once for each copy that has ended, and never waits. */
bool sf_sender_collect(struct sf_sender *sender);

void sf_sender_close(struct sf_sender *sender);
