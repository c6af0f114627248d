/* A tenant's pre-shared key, and what TLS is given in its place. */
#pragma once

#include "base/error.h"

#define SF_KEYLESS_TENANT "default"
enum { SF_TENANT_BYTES = 65, SF_SECRET_BYTES = 32 };

struct sf_key {
    char tenant[SF_TENANT_BYTES];
    char identity[SF_TENANT_BYTES +
                  17]; /* the tenant, a colon, and 16 digits that tell its keys apart */
    uint8_t secret[SF_SECRET_BYTES];
    bool keyless; /* the one that everyone knows, for a server with no keys */
};

sf_status sf_check_tenant(const char *tenant);

/* No message quotes `hex`. */
sf_status sf_key_make(const char *tenant, const char *hex, struct sf_key *key);
sf_status sf_key_of_secret(const char *tenant, const uint8_t secret[SF_SECRET_BYTES],
                           struct sf_key *key);
sf_status sf_key_make_keyless(struct sf_key *key);

/* From STILLFRAME_KEY or STILLFRAME_KEY_FILE, or else the keyless one. */
sf_status sf_key_from_environment(struct sf_key *key);

/* Calls `visit` with the words of each line that has any, outside comments. */
enum { SF_MAX_KEY_WORDS = 8 };
typedef sf_status (*sf_key_line_visitor)(void *context, char **words, size_t count);
sf_status sf_key_file_read(const char *typed, sf_key_line_visitor visit, void *context);

/* Unlike sf_random(), these cannot be guessed. */
sf_status sf_random_secret(uint8_t *secret, size_t size);
bool sf_secrets_equal(const uint8_t *a, const uint8_t *b, size_t size);

/* `text` takes 2 * size + 1 bytes. */
void sf_to_hex(const uint8_t *data, size_t size, char *text);
