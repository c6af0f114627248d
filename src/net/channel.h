/*
 * A TCP connection, in the clear or under TLS, on which every wait has a deadline. One thread uses
 * it at a time. Every failure is SF_UNREACHABLE, and leaves it fit only to be closed.
 */
#pragma once

#include "base/bytes.h"
#include "base/descriptor.h"
#include "net/address.h"

struct sf_channel {
    struct sf_descriptor socket;
    struct ssl_st *tls;     /* or NULL */
    double silence_seconds; /* that it may take to move 256 KiB, or less if that is all there is */
    double deadline;
    int cause; /* errno of the latest failure; 0 if the peer hung up */
    bool open;
    struct sf_encoder *records; /* where TLS gathers what it is about to send; or NULL */
    uint64_t sent_bytes;        /* under the present TLS key */
    /* May be NULL. Called before and after each wait for the peer. Its time is no silence. */
    void (*on_wait)(void *waiter, bool waiting);
    void *waiter;
};

sf_status sf_listen(union sf_address *address, int *fd);

sf_status sf_channel_connect(struct sf_channel *channel, const union sf_address *address,
                             double silence_seconds);

/* `fd` must not block. */
void sf_channel_adopt(struct sf_channel *channel, int fd, double silence_seconds);

void sf_channel_set_traffic_class(struct sf_channel *channel, uint8_t traffic_class);

sf_status sf_channel_send(struct sf_channel *channel, const void *data, size_t size);
sf_status sf_channel_receive(struct sf_channel *channel, void *data, size_t size);

/* Whether bytes, or the end of them, arrive within `seconds`. */
bool sf_channel_stirs(struct sf_channel *channel, double seconds);

/* From any thread: makes every wait on it fail. */
void sf_channel_break(struct sf_channel *channel);

/* A zeroed or closed channel may be closed. */
void sf_channel_close(struct sf_channel *channel);

/* ---- Below TLS: these move some bytes by `deadline`, or return 0 and set `cause` ---- */

size_t sf_channel_send_raw(struct sf_channel *channel, const void *data, size_t size);
size_t sf_channel_receive_raw(struct sf_channel *channel, void *data, size_t size, int flags);
sf_status sf_channel_failure(const struct sf_channel *channel);
