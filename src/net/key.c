/* Reads keys from files and from the environment, and derives their secrets. */
#include "net/key.h"

#include "base/environment.h"
#include "base/util.h"
#include "net/tls.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
enum { MIN_KEY_BYTES = 16, MAX_KEY_BYTES = 128, ID_BYTES = 8, MAX_FILE_BYTES = 4 << 20 };

sf_status sf_check_tenant(const char *tenant)
{
    if (sf_is_plain_name(tenant) && strlen(tenant) < SF_TENANT_BYTES)
        return SF_OK;
    return sf_fail(SF_INVALID, "the tenant's name is not valid. Give up to 64 letters, digits, "
                               "dots, dashes and underscores, with no dot first");
}

void sf_to_hex(const uint8_t *data, size_t size, char *text)
{
    for (size_t i = 0; i < size; i++)
        snprintf(text + 2 * i, 3, "%02x", data[i]);
}

/*
 * The key goes in as HMAC's message. As HMAC's key, it would give the same result with zeros added.
 */
static bool derive(const uint8_t *raw, size_t size, const char *label, uint8_t *out)
{
    return HMAC(EVP_sha256(), label, (int)strlen(label), raw, size, out, NULL);
}

sf_status sf_key_make(const char *tenant, const char *hex, struct sf_key *key)
{
    SF_TRY(sf_tls_start());
    SF_TRY(sf_check_tenant(tenant));
    uint8_t raw[MAX_KEY_BYTES];
    size_t size = 0;
    bool valid = OPENSSL_hexstr2buf_ex(raw, sizeof raw, &size, hex, '\0') && size >= MIN_KEY_BYTES;
    *key = (struct sf_key){0};
    uint8_t id[SF_SECRET_BYTES];
    bool derived = valid && derive(raw, size, "stillframe secret", key->secret) &&
                   derive(raw, size, "stillframe identity", id);
    OPENSSL_cleanse(raw, sizeof raw);
    /* An error left in this thread's queue would be taken for the program's own. */
    ERR_clear_error();
    if (!valid)
        return sf_fail(SF_INVALID, "the key is not 32 to 256 hexadecimal digits. Make one with "
                                   "`stillframe keygen TENANT`");
    SF_CHECK_MEMORY(derived);
    snprintf(key->tenant, sizeof key->tenant, "%s", tenant);
    sf_to_hex(id, ID_BYTES,
              key->identity + snprintf(key->identity, sizeof key->identity, "%s:", tenant));
    return SF_OK;
}

sf_status sf_key_of_secret(const char *tenant, const uint8_t secret[SF_SECRET_BYTES],
                           struct sf_key *key)
{
    char hex[2 * SF_SECRET_BYTES + 1];
    sf_to_hex(secret, SF_SECRET_BYTES, hex);
    sf_status status = sf_key_make(tenant, hex, key);
    OPENSSL_cleanse(hex, sizeof hex);
    return status;
}

sf_status sf_key_make_keyless(struct sf_key *key)
{
    SF_TRY(sf_key_make(SF_KEYLESS_TENANT, "00000000000000000000000000000000", key));
    key->keyless = true;
    return SF_OK;
}

static sf_status visit_line(char *line, sf_key_line_visitor visit, void *context)
{
    char *words[SF_MAX_KEY_WORDS];
    size_t count = 0;
    /* A byte order mark is skipped on any line, since files get joined. */
    if (strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        line += strlen(BYTE_ORDER_MARK);
    line[strcspn(line, "#")] = '\0';
    for (char *word, *rest = line; (word = strsep(&rest, " \t\r\n:"));) {
        if (*word && count == SF_MAX_KEY_WORDS)
            return sf_fail(SF_INVALID, "it has too many words. Give TENANT HEX-KEY");
        if (*word)
            words[count++] = word;
    }
    if (count == 1)
        return sf_fail(SF_INVALID, "it has one word. Give the tenant, and then the key");
    return count == 0 ? SF_OK : visit(context, words, count);
}

static sf_status visit_lines(char *text, size_t size, sf_key_line_visitor visit, void *context)
{
    const char *end = text + size;
    for (size_t number = 1; text; number++) {
        const char *stop = text + strcspn(text, "\r\n");
        sf_status status =
            !*stop && stop < end
                ? sf_fail(SF_INVALID,
                          "it has a zero byte, as text in UTF-16 has. Save the file as UTF-8")
                : visit_line(strsep(&text, strncmp(stop, "\r\n", 2) == 0 ? "\n" : "\r\n"), visit,
                             context);
        if (status != SF_OK) {
            sf_error_prefix("line %zu", number);
            return status;
        }
    }
    return SF_OK;
}

sf_status sf_key_file_read(const char *typed, sf_key_line_visitor visit, void *context)
{
    char path[PATH_MAX];
    SF_TRY(sf_expand_home(typed, path));
    char *text = sf_allocate(MAX_FILE_BYTES + 1, 1);
    SF_CHECK_MEMORY(text);
    FILE *file = fopen(path, "re");
    size_t size = file ? fread(text, 1, MAX_FILE_BYTES, file) : 0;
    sf_status status = !file || ferror(file) ? sf_fail_errno(errno, "it cannot be read")
                       : size == MAX_FILE_BYTES
                           ? sf_fail(SF_INVALID, "it is not under 4 MiB. Name a file of keys")
                           : visit_lines(text, size, visit, context);
    if (file)
        fclose(file);
    OPENSSL_cleanse(text, size);
    free(text);
    if (status == SF_OK)
        return SF_OK;
    sf_error_prefix("cannot use the keys in %s", path);
    return SF_INVALID;
}

static sf_status take_only_key(void *context, char **words, size_t count)
{
    (void)count;
    struct sf_key *key = context;
    if (key->tenant[0])
        return sf_fail(SF_INVALID, "it is a second key. Give a client only its own");
    return sf_key_make(words[0], words[1], key);
}

sf_status sf_key_from_environment(struct sf_key *key)
{
    struct sf_value line = sf_variable("STILLFRAME_KEY"), path = sf_variable("STILLFRAME_KEY_FILE");
    bool given = *line.text;
    *key = (struct sf_key){0};
    if (given) {
        sf_status status = visit_line(line.text, take_only_key, key);
        OPENSSL_cleanse(&line, sizeof line);
        SF_TRY(sf_in_context(status, "STILLFRAME_KEY is not TENANT:HEX-KEY"));
    } else if (*path.text) {
        SF_TRY(sf_key_file_read(path.text, take_only_key, key));
    } else {
        return sf_key_make_keyless(key);
    }
    return key->tenant[0] ? SF_OK
                          : sf_fail(SF_INVALID, "%s holds no key. Give TENANT:HEX-KEY",
                                    given ? "STILLFRAME_KEY" : path.text);
}

sf_status sf_random_secret(uint8_t *secret, size_t size)
{
    SF_TRY(sf_tls_start());
    return RAND_bytes(secret, (int)size) == 1
               ? SF_OK
               : sf_fail(SF_IO, "OpenSSL has no random numbers. Check getrandom()");
}

bool sf_secrets_equal(const uint8_t *a, const uint8_t *b, size_t size)
{
    return CRYPTO_memcmp(a, b, size) == 0;
}
