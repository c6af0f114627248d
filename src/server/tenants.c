/* Reads the keys file. */
#include "server/tenants.h"

#include "base/environment.h"
#include "base/log.h"
#include "base/util.h"

#include <sys/stat.h>

#define QUOTA_WORD "quota="
#define READ_ONLY_WORD "read-only"

static sf_status tenant_named(struct sf_tenants *tenants, const char *name,
                              struct sf_tenant **tenant)
{
    struct sf_tenant **link = &tenants->first;
    while (*link && strcmp((*link)->name, name) != 0)
        link = &(*link)->next;
    if (!*link) {
        SF_CHECK_MEMORY(*link = sf_allocate(1, sizeof **link));
        snprintf((*link)->name, sizeof(*link)->name, "%s", name);
        sf_monitor_init(&(*link)->space);
        (*link)->charged_bytes = INT64_MAX;
        tenants->count++;
    }
    *tenant = *link;
    return SF_OK;
}

/* The word is not quoted, since it may be a key. */
static sf_status refuse_word(const char *word)
{
    char name[SF_MAX_SUGGESTED_BYTES + 1];
    snprintf(name, sizeof name, "%.*s", (int)sf_min(strcspn(word, "=") + 1, sizeof name), word);
    struct sf_suggestion suggestion = {.typed = name};
    sf_suggestion_offer(&suggestion, READ_ONLY_WORD);
    if (strcmp(name, QUOTA_WORD) != 0)
        sf_suggestion_offer(&suggestion, QUOTA_WORD);
    return sf_fail(
        SF_INVALID,
        "a word after the key is not known%s. Give read-only, or a quota such as quota=500G",
        sf_suggestion_hint(&suggestion, "").text);
}

/* Moves `at` past the word, and past the unit in "quota=500 GB". */
static sf_status read_word(char **words, size_t count, size_t *at, struct sf_credential *credential)
{
    const char *word = words[(*at)++];
    if (strcmp(word, READ_ONLY_WORD) == 0) {
        credential->read_only = true;
        return SF_OK;
    }
    if (strncmp(word, QUOTA_WORD, strlen(QUOTA_WORD)) != 0)
        return refuse_word(word);
    const char *size = word + strlen(QUOTA_WORD);
    char with_unit[64];
    uint64_t bytes;
    if (*at < count &&
        snprintf(with_unit, sizeof with_unit, "%s %s", size, words[*at]) < (int)sizeof with_unit &&
        sf_parse_bytes(with_unit, &bytes))
        (*at)++;
    else if (!sf_parse_bytes(size, &bytes))
        bytes = 0;
    if (bytes == 0)
        return refuse_word(word);
    if (credential->tenant->quota_bytes != 0 && credential->tenant->quota_bytes != bytes)
        return sf_fail(SF_INVALID, "tenant %s has another quota above. Give one",
                       credential->tenant->name);
    credential->tenant->quota_bytes = bytes;
    return SF_OK;
}

static sf_status add_credential(struct sf_tenants *tenants, struct sf_credential credential,
                                char **words, size_t count)
{
    if (sf_tenants_find(tenants, credential.key.identity, strlen(credential.key.identity)))
        return sf_fail(SF_INVALID, "this key of tenant %s stands above too. Give it once",
                       credential.key.tenant);
    SF_TRY(tenant_named(tenants, credential.key.tenant, &credential.tenant));
    for (size_t at = 0; at < count;)
        SF_TRY(read_word(words, count, &at, &credential));
    SF_TRY(sf_grow(&tenants->credentials, tenants->credential_count, &tenants->credential_capacity,
                   sizeof credential));
    tenants->credentials[tenants->credential_count++] = credential;
    return SF_OK;
}

static sf_status add_line(void *tenants, char **words, size_t count)
{
    struct sf_credential credential = {0};
    SF_TRY(sf_key_make(words[0], words[1], &credential.key));
    return add_credential(tenants, credential, words + 2, count - 2);
}

/* `keygen | tee` leaves a file that all may read. */
static void hide_keys(const char *typed)
{
    char path[PATH_MAX];
    struct stat about;
    if (sf_expand_home(typed, path) != SF_OK || stat(path, &about) != 0 ||
        !(about.st_mode & S_IROTH))
        return;
    if (S_ISREG(about.st_mode) && chmod(path, about.st_mode & S_IRWXU) == 0)
        sf_warn("every user could read the keys in %s until now. Replace any that may be known",
                path);
    else
        sf_warn("every user can read the keys in %s. Run `chmod 600` on it", path);
}

sf_status sf_tenants_of_key(struct sf_tenants *tenants, const struct sf_key *key)
{
    return add_credential(tenants, (struct sf_credential){.key = *key}, NULL, 0);
}

sf_status sf_tenants_load(struct sf_tenants *tenants, const char *keys_path)
{
    if (!keys_path) {
        struct sf_key key;
        SF_TRY(sf_key_make_keyless(&key));
        return sf_tenants_of_key(tenants, &key);
    }
    SF_TRY(sf_key_file_read(keys_path, add_line, tenants));
    if (tenants->count == 0)
        return sf_fail(SF_INVALID, "%s holds no key. Add one with `stillframe keygen TENANT`",
                       keys_path);
    hide_keys(keys_path);
    return SF_OK;
}

void sf_tenants_free(struct sf_tenants *tenants)
{
    while (tenants->first) {
        struct sf_tenant *tenant = tenants->first;
        tenants->first = tenant->next;
        sf_monitor_destroy(&tenant->space);
        free(tenant);
    }
    free(tenants->credentials);
}

const struct sf_key *sf_tenants_find(void *context, const char *identity, size_t length)
{
    const struct sf_tenants *tenants = context;
    for (size_t i = 0; i < tenants->credential_count; i++) {
        const struct sf_key *key = &tenants->credentials[i].key;
        if (strlen(key->identity) == length && memcmp(key->identity, identity, length) == 0)
            return key;
    }
    return NULL;
}

static void offer_run(void *suggestion, const struct sf_run_usage *usage)
{
    char run[SF_MAX_RUN_BYTES + 1];
    if (sf_run_of_directory(usage->directory_name, run))
        sf_suggestion_offer(suggestion, run);
}

struct sf_hint sf_tenant_suggest_run(const struct sf_tenant *tenant, struct sf_volume *store,
                                     const char *run)
{
    struct sf_suggestion suggestion = {.typed = run};
    (void)sf_tenant_each_run(tenant, store, offer_run, &suggestion);
    return sf_suggestion_hint(&suggestion, "");
}
