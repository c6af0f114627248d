/* Derives a key for each transfer, and runs AES-GCM through OpenSSL. */
#include "net/cipher.h"

#include "net/tls.h"

#include <endian.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

enum { NONCE_BYTES = 12 };

static sf_status check(bool succeeded)
{
    if (succeeded)
        return SF_OK;
    /* The program may use the same OpenSSL on this thread. */
    ERR_clear_error();
    return sf_fail(SF_UNREACHABLE, "OpenSSL's AES-GCM failed. Check the memory that is free");
}

sf_status sf_cipher_open(struct sf_cipher *cipher, struct sf_channel *channel)
{
    sf_cipher_close(cipher);
    cipher->context = EVP_CIPHER_CTX_new();
    sf_status status =
        check(cipher->context && sf_tls_export(channel, true, cipher->sending) &&
              sf_tls_export(channel, false, cipher->receiving) &&
              EVP_CipherInit_ex(cipher->context, EVP_aes_128_gcm(), NULL, NULL, NULL, true));
    if (status != SF_OK)
        sf_cipher_close(cipher);
    return status;
}

void sf_cipher_close(struct sf_cipher *cipher)
{
    EVP_CIPHER_CTX_free(cipher->context);
    cipher->context = NULL;
    OPENSSL_cleanse(cipher->sending, sizeof cipher->sending);
    OPENSSL_cleanse(cipher->receiving, sizeof cipher->receiving);
}

sf_status sf_cipher_begin(struct sf_cipher *cipher, bool encrypting, struct sf_envelope *envelope)
{
    static const uint8_t nonce[NONCE_BYTES];
    if (encrypting)
        envelope->number = cipher->sent_count++;
    cipher->encrypting = encrypting;
    uint64_t number = htole64(envelope->number);
    uint8_t key[SF_SECRET_BYTES];
    bool keyed = HMAC(EVP_sha256(), encrypting ? cipher->sending : cipher->receiving,
                      SF_SECRET_BYTES, (const uint8_t *)&number, sizeof number, key, NULL) &&
                 EVP_CipherInit_ex(cipher->context, NULL, NULL, key, nonce, encrypting);
    OPENSSL_cleanse(key, sizeof key);
    return check(keyed);
}

sf_status sf_cipher_apply(struct sf_cipher *cipher, uint8_t *to, const uint8_t *from, size_t size)
{
    int done;
    return check(EVP_CipherUpdate(cipher->context, to, &done, from, (int)size) &&
                 (size_t)done == size);
}

sf_status sf_cipher_end(struct sf_cipher *cipher, struct sf_envelope *envelope)
{
    uint8_t rest[EVP_MAX_BLOCK_LENGTH];
    int done;
    if (cipher->encrypting)
        return check(EVP_CipherFinal_ex(cipher->context, rest, &done) > 0 &&
                     EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_AEAD_GET_TAG, SF_TAG_BYTES,
                                         envelope->tag) > 0);
    SF_TRY(check(EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_AEAD_SET_TAG, SF_TAG_BYTES,
                                     envelope->tag) > 0));
    if (EVP_CipherFinal_ex(cipher->context, rest, &done) > 0)
        return SF_OK;
    ERR_clear_error();
    return sf_fail(SF_UNREACHABLE, "encrypted bytes were damaged or forged on their way");
}

void sf_put_envelope(struct sf_encoder *out, const struct sf_envelope *envelope)
{
    sf_put_u64(out, envelope->number);
    sf_put_bytes(out, envelope->tag, sizeof envelope->tag);
}

struct sf_envelope sf_get_envelope(struct sf_decoder *in)
{
    struct sf_envelope envelope = {.number = sf_get_u64(in)};
    sf_get_bytes(in, envelope.tag, sizeof envelope.tag);
    return envelope;
}
