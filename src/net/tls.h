/* TLS 1.3 on a channel, with a pre-shared key and no certificates. */
#pragma once

#include "net/channel.h"
#include "net/key.h"

/* The first byte that a TLS client sends. */
enum { SF_TLS_FIRST_BYTE = 0x16 };

/* Readies OpenSSL, once. */
sf_status sf_tls_start(void);

/* Both return SF_DENIED if the other side does not hold the key. */
sf_status sf_tls_connect(struct sf_channel *channel, const struct sf_key *key);

typedef const struct sf_key *(*sf_key_finder)(void *context, const char *identity, size_t length);
sf_status sf_tls_accept(struct sf_channel *channel, sf_key_finder find, void *context,
                        const struct sf_key **key);

/* A secret of this connection alone, for what this side is sending, or else receiving. */
bool sf_tls_export(struct sf_channel *channel, bool sending, uint8_t secret[SF_SECRET_BYTES]);

/* ---- For channel.c ---- */

size_t sf_tls_move(struct sf_channel *channel, bool sending, uint8_t *data, size_t size);
bool sf_tls_has_pending(const struct sf_channel *channel);
void sf_tls_end(struct sf_channel *channel);
