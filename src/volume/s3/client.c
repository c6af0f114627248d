/* Retries a request with backoff, and on the way renews keys and follows the store's corrections.
 */
#include "volume/s3/client.h"

#include "base/log.h"
#include "base/module.h"
#include "base/util.h"
#include "volume/s3/verdict.h"

#define FIRST_PAUSE_SECONDS 0.05
#define LONGEST_PAUSE_SECONDS 5.0
#define BRIEF_SECONDS 1.0
#define WARNING_SECONDS 60.0
/* EC2 offers a role's new keys five minutes before the old ones expire. */
#define RENEW_AHEAD_SECONDS 240.0
#define RENEW_REST_SECONDS 1.0
/* A store that trickles must not hold a request for ever. */
#define PATIENCES_IN_A_TRY 10
#define LEAST_BYTES_PER_SECOND 4096.0
enum { MAX_CORRECTIONS = 4 };

/* ---- Keys ---- */

/* The caller holds the lock, which is released meanwhile. */
static void renew(struct sf_s3_client *self)
{
    struct sf_s3_keys keys = {0}, *held = &self->account.keys;
    self->renewing = true;
    sf_unlock(&self->monitor);
    sf_status status = sf_s3_account_renew(&self->account, self->patience_seconds, &keys);
    sf_lock(&self->monitor);
    if (status != SF_OK && self->renewal.status == SF_OK && self->accepted)
        sf_warn("the keys for %s could not be renewed: %s", self->volume->location,
                sf_error_message());
    self->renewal.status = SF_OK;
    sf_error_keep(&self->renewal, status);
    if (status == SF_OK) {
        self->edition += strcmp(keys.id, held->id) != 0 || strcmp(keys.secret, held->secret) != 0 ||
                         strcmp(keys.token, held->token) != 0;
        *held = keys;
    }
    explicit_bzero(&keys, sizeof keys);
    self->renewed_at = sf_now_seconds();
    self->renewing = false;
    sf_notify(&self->monitor);
}

/* It asks again each time that half of what was left has passed. The caller holds the lock. */
static bool is_renewal_due(const struct sf_s3_client *self)
{
    double left = (double)(self->account.keys.expiry_ms - sf_wall_time_ms() - self->skew_ms) / 1e3;
    double rested = sf_now_seconds() - self->renewed_at;
    return self->account.keys.expiry_ms > 0 && !self->renewing && left > 0 &&
           left < RENEW_AHEAD_SECONDS && rested > sf_later(left, RENEW_REST_SECONDS);
}

/* Whether there are now other keys than the ones that were refused. The caller holds the lock. */
static bool replace_keys(struct sf_s3_client *self, uint64_t refused)
{
    struct sf_error refusal = {0};
    sf_error_keep(&refusal, SF_DENIED);
    while (self->renewing)
        sf_await(&self->monitor);
    if (self->edition == refused && self->account.renewable &&
        sf_now_seconds() - self->renewed_at > RENEW_REST_SECONDS)
        renew(self);
    sf_error_raise(&refusal);
    if (self->renewal.status != SF_OK)
        sf_error_append(". To renew them failed, since %.1000s", self->renewal.message);
    return self->edition != refused;
}

/* ---- One try ---- */

/* What a try was made with. Other threads may change the client's own meanwhile. */
struct sending {
    struct sf_s3_keys keys;
    struct sf_s3_endpoint endpoint;
    struct sf_s3_signer signer;
    uint64_t edition;
    void *connection;
};

static void prepare(struct sf_s3_client *self, struct sending *sending)
{
    sf_lock(&self->monitor);
    if (is_renewal_due(self))
        renew(self);
    sending->keys = self->account.keys;
    sending->endpoint = self->endpoint;
    sending->edition = self->edition;
    sending->signer = (struct sf_s3_signer){.module = self->module,
                                            .endpoint = &sending->endpoint,
                                            .keys = &sending->keys,
                                            .bucket = self->location.bucket,
                                            .time_ms = sf_wall_time_ms() + self->skew_ms};
    sending->connection = self->idle_count > 0 ? self->idle[--self->idle_count] : NULL;
    sf_unlock(&self->monitor);
    if (!sending->connection)
        sending->connection = self->module->open();
}

static void put_back(struct sf_s3_client *self, void *connection)
{
    sf_lock(&self->monitor);
    if (sf_grow(&self->idle, self->idle_count, &self->idle_capacity, sizeof connection) == SF_OK)
        self->idle[self->idle_count++] = connection;
    else
        self->module->close(connection);
    sf_unlock(&self->monitor);
}

static struct sf_s3_verdict try_once(struct sf_s3_client *self, struct sending *sending,
                                     const struct sf_s3_request *request, struct sf_s3_reply *reply)
{
    struct sf_s3_signed wire;
    prepare(self, sending);
    if (!sending->connection)
        return (struct sf_s3_verdict){.status = sf_fail_memory()};
    sf_status status = sf_s3_sign(&sending->signer, request, &wire);
    /* Asking first costs a round trip, but shows a refusal that a hang-up may have hidden. */
    bool asks_first = reply->tries > 1 && request->body_bytes > SF_MIB;
    sf_put_format(&wire.headers, "expect:%s%c", asks_first ? " 100-continue" : "", '\0');
    struct sf_http_request http = {
        .url = (char *)wire.url.data,
        .headers = (char *)wire.headers.data,
        .ca_bundle = sending->endpoint.ca_bundle,
        .proxy = sending->endpoint.proxy,
        .no_proxy = sending->endpoint.no_proxy,
        .silence_seconds = request->completes ? self->patience_seconds : self->silence_seconds,
        .most_seconds = PATIENCES_IN_A_TRY * self->patience_seconds +
                        (double)(request->body_bytes + request->capacity) / LEAST_BYTES_PER_SECOND};
    double since = sf_now_seconds();
    bool ready = status == SF_OK && !wire.headers.failed;
    enum sf_http_outcome outcome =
        ready ? sf_s3_exchange(self->module, sending->connection, http, request, reply)
              : SF_HTTP_BROKEN;
    sending->signer.time_ms += (int64_t)((sf_now_seconds() - since) * 1000);
    sf_s3_signed_free(&wire);
    put_back(self, sending->connection);
    self->requests++;
    self->retries += reply->tries > 1;
    return ready ? sf_s3_judge(&sending->signer, request, outcome, reply)
                 : (struct sf_s3_verdict){.status = sf_fail_memory()};
}

/* ---- Trying again ---- */

/* Returns whether to try again at once. Otherwise it may turn the verdict into an outage. */
static bool correct(struct sf_s3_client *self, const struct sending *sending,
                    const struct sf_s3_reply *reply, struct sf_s3_verdict *verdict)
{
    bool corrected = false;
    sf_lock(&self->monitor);
    self->accepted |= verdict->status == SF_OK;
    if (verdict->cure == SF_S3_SET_CLOCK) {
        self->skew_ms = reply->date_ms - sf_wall_time_ms();
        sf_warn_once("this machine's clock is %.0f s from that of %s, so requests go by the "
                     "store's. Set the clock",
                     (double)llabs(self->skew_ms) / 1e3, self->endpoint.host);
        corrected = true;
    } else if (verdict->cure == SF_S3_MOVE_REGION) {
        corrected = sf_s3_endpoint_move(&self->endpoint, reply->region);
    } else if (verdict->cure == SF_S3_RENEW_KEYS) {
        corrected = replace_keys(self, sending->edition);
        /* Keys that have worked may come back, as after a new login, so training should go on. */
        if (!corrected && self->accepted && self->account.renewable)
            *verdict = (struct sf_s3_verdict){SF_UNREACHABLE, SF_S3_WAIT};
    }
    sf_unlock(&self->monitor);
    return corrected;
}

static bool is_stopped(const struct sf_s3_request *request)
{
    return request->stopped && *request->stopped;
}

/* The pause is random, or all ranks would come back at the same moment. */
static bool pause_before_retry(const struct sf_s3_client *self, const struct sf_s3_request *request,
                               unsigned tries, double give_up_at)
{
    const struct sf_volume *volume = self->volume;
    double longest =
        sf_earlier(FIRST_PAUSE_SECONDS * (1 << sf_min(tries, 10)), LONGEST_PAUSE_SECONDS);
    double now = sf_now_seconds(),
           until = sf_earlier(now + longest * sf_random_share(), give_up_at);
    if (now >= give_up_at || (volume->may_give_up && volume->may_give_up(volume->holder)))
        return false;
    while (!is_stopped(request) && (now = sf_now_seconds()) < until)
        sf_sleep(sf_earlier(until - now, FIRST_PAUSE_SECONDS));
    return true;
}

/* An address that has never answered is more often mistyped than away. */
static double patience_for(struct sf_s3_client *self, const struct sf_s3_request *request,
                           const struct sf_s3_reply *reply)
{
    sf_lock(&self->monitor);
    bool is_store = self->accepted || *reply->code;
    sf_unlock(&self->monitor);
    return request->brief ? BRIEF_SECONDS
           : is_store     ? self->patience_seconds
                          : self->silence_seconds;
}

/* A few failures are normal, so it speaks up only when the pauses have grown long. */
static void warn_of_delay(struct sf_s3_client *self, double failing_since, double give_up_at)
{
    double now = sf_now_seconds();
    sf_lock(&self->monitor);
    if (give_up_at - now > BRIEF_SECONDS && now - failing_since > LONGEST_PAUSE_SECONDS &&
        (self->warned_at == 0 || now - self->warned_at > WARNING_SECONDS)) {
        self->warned_at = now;
        sf_warn("lost touch with %s: %s. Trying again for up to %.0f s", self->volume->location,
                sf_error_message(), give_up_at - now);
    }
    sf_unlock(&self->monitor);
}

static sf_status persist(struct sf_s3_client *self, struct sending *sending,
                         const struct sf_s3_request *request, struct sf_s3_reply *reply)
{
    double failing_since = 0, give_up_at = 0;
    for (unsigned corrections = 0; !is_stopped(request);) {
        double started_at = sf_now_seconds();
        *reply = (struct sf_s3_reply){.tries = reply->tries + 1};
        struct sf_s3_verdict verdict = try_once(self, sending, request, reply);
        if (verdict.status != SF_OK || !request->root) {
            free(reply->xml.data);
            reply->xml = (struct sf_encoder){0};
        }
        if (correct(self, sending, reply, &verdict) && corrections++ < MAX_CORRECTIONS)
            continue;
        if (verdict.cure != SF_S3_WAIT)
            return verdict.status;
        /* On a slow link, the time for which the bytes were moving is no outage. */
        if (failing_since == 0) {
            failing_since = sf_later(started_at, sf_now_seconds() - self->silence_seconds);
            give_up_at = failing_since + patience_for(self, request, reply);
        }
        if (!is_stopped(request))
            warn_of_delay(self, failing_since, give_up_at);
        if (!pause_before_retry(self, request, reply->tries, give_up_at))
            return verdict.status;
    }
    return sf_fail(SF_CANCELLED, "the request was stopped");
}

sf_status sf_s3_send(struct sf_s3_client *self, const struct sf_s3_request *request,
                     struct sf_s3_reply *reply)
{
    struct sending *sending = sf_allocate(1, sizeof *sending);
    *reply = (struct sf_s3_reply){0};
    SF_CHECK_MEMORY(sending);
    sf_status status = persist(self, sending, request, reply);
    explicit_bzero(&sending->keys, sizeof sending->keys);
    free(sending);
    return status;
}

int64_t sf_s3_time_ms(struct sf_s3_client *self)
{
    sf_lock(&self->monitor);
    int64_t time_ms = sf_wall_time_ms() + self->skew_ms;
    sf_unlock(&self->monitor);
    return time_ms;
}

/* ---- Opening and closing ---- */

static const void *start_module(sf_module_entry entry)
{
    sf_error_set("the S3 module is of another version. Install stillframe again");
    return ((__typeof__(sf_s3_module) *)entry)(SF_S3_MODULE_VERSION);
}

sf_status sf_s3_client_open(struct sf_s3_client *self)
{
    static struct sf_module module = {.title = "S3",
                                      .variable = "STILLFRAME_S3_MODULE",
                                      .file = "libstillframe-s3.so",
                                      .symbol = "sf_s3_module",
                                      .start = start_module,
                                      .survives_forks = true};
    sf_monitor_init(&self->monitor);
    if (sf_module_load(&module) != SF_OK) {
        sf_error_append(". Build stillframe with libcurl, expat and libdeflate, or use its wheel");
        return SF_UNSUPPORTED;
    }
    self->module = module.ops;
    SF_TRY(sf_s3_account_find(&self->account, self->patience_seconds));
    self->renewed_at = sf_now_seconds();
    return sf_s3_endpoint_find(&self->account, self->location.bucket, &self->endpoint);
}

void sf_s3_client_close(struct sf_s3_client *self)
{
    while (self->idle_count > 0)
        self->module->close(self->idle[--self->idle_count]);
    free(self->idle);
    sf_s3_account_free(&self->account);
    sf_monitor_destroy(&self->monitor);
}
