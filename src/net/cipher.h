/*
 * AES-128-GCM for the payload that goes by RDMA, beside a stream's TLS connection.
 *
 * Each side numbers the transfers that it sends, and each transfer has a key of its own. So no key
 * and nonce meet twice, whatever is tried again, and no key nears AES-GCM's limit on bytes.
 */
#pragma once

#include "base/bytes.h"
#include "net/channel.h"
#include "net/key.h"

enum { SF_TAG_BYTES = 16 };

/* What the receiver needs besides the bytes. It goes in a frame, under TLS. */
struct sf_envelope {
    uint64_t number;
    uint8_t tag[SF_TAG_BYTES];
};

struct sf_cipher {
    struct evp_cipher_ctx_st *context; /* NULL unless it is open */
    uint8_t sending[SF_SECRET_BYTES], receiving[SF_SECRET_BYTES];
    uint64_t sent_count; /* outlasts a close, since the same secrets may come again */
    bool encrypting;
};

/* The caller zeroes it before its first use. The channel must be under TLS. */
sf_status sf_cipher_open(struct sf_cipher *cipher, struct sf_channel *channel);
void sf_cipher_close(struct sf_cipher *cipher);

/* A transfer calls these in order. Encrypting fills in `envelope`, and decrypting reads it. */
sf_status sf_cipher_begin(struct sf_cipher *cipher, bool encrypting, struct sf_envelope *envelope);
sf_status sf_cipher_apply(struct sf_cipher *cipher, uint8_t *to, const uint8_t *from, size_t size);
/* SF_UNREACHABLE if what was decrypted is not what was sent. None of it may then be used. */
sf_status sf_cipher_end(struct sf_cipher *cipher, struct sf_envelope *envelope);

void sf_put_envelope(struct sf_encoder *out, const struct sf_envelope *envelope);
struct sf_envelope sf_get_envelope(struct sf_decoder *in);
