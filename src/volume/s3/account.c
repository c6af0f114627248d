/* Takes an account from the variables where they say it all, and otherwise from a process. */
#include "volume/s3/account.h"

#include "base/log.h"
#include "base/util.h"
#include "volume/s3/process.h"

#include <stdatomic.h>

#include <ctype.h>

#define INSTALL "pip install 'stillframe[s3]'"

/* The text goes into a header. It is never quoted, since it may be a secret. */
static sf_status take(const char *what, const char *text, char *into, size_t size)
{
    if ((size_t)snprintf(into, size, "%s", text ? text : "") >= size)
        return sf_fail(SF_INVALID, "%s is over %zu bytes long. Check where it is set", what,
                       size - 1);
    if (*into == '"' || *into == '\'')
        return sf_fail(SF_INVALID, "the quotes have become part of %s. Remove them", what);
    for (const char *at = into; *at; at++)
        if (iscntrl((unsigned char)*at))
            return sf_fail(SF_INVALID, "%s holds a control character. Set it again", what);
    return SF_OK;
}

#define TAKE(what, text, into) take(what, text, into, sizeof(into))

static const char *field(const json_t *answer, const char *name)
{
    return json_string_value(json_object_get(answer, name));
}

static sf_status read_expiry(const char *text, int64_t *expiry_ms)
{
    struct tm time = {0}, zone = {0};
    const char *rest = text ? strptime(text, "%Y-%m-%dT%H:%M:%S", &time) : "";
    rest = rest ? rest + strspn(rest, ".0123456789") : NULL;
    if (!rest || (*rest && !strptime(rest, "%z", &zone)))
        return sf_fail(SF_DENIED, "the keys' Expiration is no time. Have their process print one "
                                  "such as 2030-01-31T12:00:00Z");
    *expiry_ms = text ? (timegm(&time) - zone.tm_gmtoff) * 1000 : 0;
    return SF_OK;
}

static sf_status read_keys(const json_t *answer, struct sf_s3_keys *keys)
{
    SF_TRY(TAKE("the access key", field(answer, "AccessKeyId"), keys->id));
    SF_TRY(TAKE("the secret key", field(answer, "SecretAccessKey"), keys->secret));
    SF_TRY(TAKE("the session token", field(answer, "SessionToken"), keys->token));
    if (!*keys->id || !*keys->secret)
        return sf_fail(SF_DENIED, "the credential process gave no AccessKeyId or no "
                                  "SecretAccessKey. Run it by hand to see why");
    return read_expiry(field(answer, "Expiration"), &keys->expiry_ms);
}

static sf_status read_variables(struct sf_s3_account *self)
{
    char *const *all = self->environment;
    SF_TRY(TAKE("AWS_ACCESS_KEY_ID", sf_variable_in(all, "AWS_ACCESS_KEY_ID"), self->keys.id));
    SF_TRY(TAKE("AWS_SECRET_ACCESS_KEY", sf_variable_in(all, "AWS_SECRET_ACCESS_KEY"),
                self->keys.secret));
    SF_TRY(TAKE("AWS_SESSION_TOKEN", sf_either_in(all, "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"),
                self->keys.token));
    SF_TRY(TAKE("AWS_REGION", sf_either_in(all, "AWS_REGION", "AWS_DEFAULT_REGION"), self->region));
    SF_TRY(TAKE("AWS_ENDPOINT_URL", sf_either_in(all, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
                self->endpoint));
    SF_TRY(TAKE("AWS_CA_BUNDLE", sf_variable_in(all, "AWS_CA_BUNDLE"), self->ca_bundle));
    if (!*self->keys.id == !*self->keys.secret)
        return SF_OK;
    return sf_fail(SF_DENIED, "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set. Set "
                              "both, or neither");
}

static sf_status read_answer(struct sf_s3_account *self, const json_t *answer)
{
    const struct {
        const char *name;
        char *into;
        size_t size;
    } settings[] = {{"Region", self->region, sizeof self->region},
                    {"Endpoint", self->endpoint, sizeof self->endpoint},
                    {"CaBundle", self->ca_bundle, sizeof self->ca_bundle},
                    {"AddressingStyle", self->addressing_style, sizeof self->addressing_style}};
    for (size_t i = 0; i < SF_COUNT(settings); i++)
        if (field(answer, settings[i].name))
            SF_TRY(take(settings[i].name, field(answer, settings[i].name), settings[i].into,
                        settings[i].size));
    self->renewable = true;
    return read_keys(answer, &self->keys);
}

/* Names a setting that only botocore can follow, or gives NULL. */
static const char *find_other_setting(char *const *environment)
{
    static const char *const names[] = {"AWS_PROFILE",
                                        "AWS_DEFAULT_PROFILE",
                                        "AWS_USE_FIPS_ENDPOINT",
                                        "AWS_USE_DUALSTACK_ENDPOINT",
                                        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                                        "STILLFRAME_CREDENTIAL_PROCESS"};
    for (size_t i = 0; i < SF_COUNT(names); i++)
        if (*sf_variable_in(environment, names[i]))
            return names[i];
    const char *given = sf_variable_in(environment, "AWS_CONFIG_FILE");
    char path[PATH_MAX];
    return sf_expand_home(*given ? given : "~/.aws/config", path) == SF_OK &&
                   access(path, F_OK) == 0
               ? "AWS's config file"
               : NULL;
}

static sf_status do_without_botocore(const struct sf_s3_account *self, const char *setting)
{
    if (!*self->keys.id) {
        sf_error_prefix("there are no keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and "
                        "profiles and roles need botocore");
        sf_error_append(". Set them, or run: " INSTALL);
        return SF_DENIED;
    }
    /* The setting may name another store, to which the snapshots were meant to go. */
    if (!*self->endpoint) {
        sf_error_prefix("%s needs botocore", setting);
        sf_error_append(". Set AWS_ENDPOINT_URL, or run: " INSTALL);
        return SF_UNSUPPORTED;
    }
    sf_warn_once("%s is not followed, since %s. For it, run: " INSTALL, setting,
                 sf_error_message());
    return SF_OK;
}

static atomic_bool remembers;
static json_t *_Atomic remembered;

void sf_s3_account_remember(void)
{
    remembers = true;
}

static sf_status ask_botocore(const struct sf_s3_account *self, double patience_seconds,
                              json_t **answer)
{
    if ((*answer = json_deep_copy(remembered)))
        return SF_OK;
    SF_TRY(sf_s3_process_ask(self->environment, patience_seconds, answer));
    json_t *copy = remembers ? json_deep_copy(*answer) : NULL, *none = NULL;
    if (!atomic_compare_exchange_strong(&remembered, &none, copy))
        json_decref(copy);
    return SF_OK;
}

sf_status sf_s3_account_find(struct sf_s3_account *self, double patience_seconds)
{
    SF_TRY(sf_environment_copy(&self->environment));
    SF_TRY(read_variables(self));
    const char *setting = find_other_setting(self->environment);
    if (*self->keys.id && !setting)
        return SF_OK;
    json_t *answer = NULL;
    sf_status status = ask_botocore(self, patience_seconds, &answer);
    if (status == SF_UNSUPPORTED)
        return do_without_botocore(self, setting);
    if (status == SF_OK)
        status = read_answer(self, answer);
    json_decref(answer);
    return status;
}

sf_status sf_s3_account_renew(const struct sf_s3_account *self, double patience_seconds,
                              struct sf_s3_keys *keys)
{
    json_t *answer;
    SF_TRY(sf_s3_process_ask(self->environment, patience_seconds, &answer));
    sf_status status = read_keys(answer, keys);
    json_decref(answer);
    return status;
}

void sf_s3_account_free(struct sf_s3_account *self)
{
    sf_environment_free(self->environment);
    explicit_bzero(self, sizeof *self);
}
