/* Sends and listens for heartbeats, and proves a job on this machine dead. */
#include "store/lease.h"

#include "base/log.h"
#include "volume/record.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#define BEAT_SECONDS 2.0
#define BUCKET_BEAT_SECONDS 5.0
#define LEASE_SECONDS 20.0
#define LOOK_SECONDS 0.25
#define BUCKET_LOOK_SECONDS 1.0

static double beat_seconds(const struct sf_volume *volume)
{
    return volume->in_bucket ? BUCKET_BEAT_SECONDS : BEAT_SECONDS;
}

/* The same for processes that can see each other's abstract sockets. It is 0 if unknown. */
static int64_t this_machine(void)
{
    struct {
        char boot[40], host[72];
        uint64_t network;
    } facts = {0};
    struct stat network;
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    bool known = file && fgets(facts.boot, sizeof facts.boot, file) &&
                 gethostname(facts.host, sizeof facts.host) == 0 &&
                 stat("/proc/self/ns/net", &network) == 0;
    if (file)
        fclose(file);
    facts.network = known ? network.st_ino : 0;
    return known ? (int64_t)(sf_digest_of(&facts, sizeof facts).low >> 1) : 0;
}

/* Returns a socket, or -1. Nothing listens on it: only that its name is taken matters. */
static int bind_presence(const struct sf_name *holder)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "stillframe-%.80s",
                          sf_name_format(holder).text);
    socklen_t size = (socklen_t)offsetof(struct sockaddr_un, sun_path) + 1 + (socklen_t)length;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) == 0)
        return fd;
    close(fd);
    return -1;
}

static bool is_provably_dead(const struct sf_name *holder)
{
    int fd = holder->id.step != 0 && holder->id.step == this_machine() ? bind_presence(holder) : -1;
    if (fd >= 0)
        close(fd);
    return fd >= 0;
}

static sf_status stamp_marker(struct sf_volume *volume, struct sf_id attempt, bool renew,
                              int64_t *time_ms)
{
    return sf_volume_stamp(volume, sf_name_of(SF_KIND_ATTEMPT, attempt).text, renew, time_ms);
}

/* ---- As a newcomer ---- */

const struct sf_name *sf_lease_holder(const struct sf_catalog *catalog)
{
    for (size_t i = catalog->entry_count; i-- > 0;) {
        const struct sf_entry *entry = &catalog->entries[i];
        if (entry->name.id.attempt < catalog->highest_attempt)
            break;
        if (entry->sealed && entry->name.kind == SF_KIND_HOLDER)
            return &entry->name;
    }
    return NULL;
}

static const struct sf_name *find_rival(const struct sf_lease *lease,
                                        const struct sf_catalog *catalog)
{
    const struct sf_name *holder = sf_lease_holder(catalog);
    bool own = holder && lease->volume && sf_name_order(holder, &lease->holder) == 0;
    return holder && !own && !is_provably_dead(holder) ? holder : NULL;
}

/* Times are only ever compared for a change, so the machines' clocks need not agree. */
static sf_status listen_for_beat(struct sf_lease *lease, struct sf_volume *volume,
                                 const struct sf_name *rival, bool *heard)
{
    int64_t beat_ms = 0;
    sf_status status = stamp_marker(volume, rival->id, false, &beat_ms);
    if (status != SF_OK && status != SF_NOT_FOUND && status != SF_UNSUPPORTED)
        return status;
    *heard = lease->watched_attempt != rival->id.attempt || lease->beat_ms != beat_ms;
    if (*heard)
        lease->silent_since = sf_now_seconds();
    lease->watched_attempt = rival->id.attempt;
    lease->beat_ms = beat_ms;
    return SF_OK;
}

void sf_lease_watch(struct sf_lease *lease, const struct sf_catalog *catalog)
{
    const struct sf_name *rival = find_rival(lease, catalog);
    bool heard;
    /* A failure here only makes the wait longer. */
    if (rival)
        (void)listen_for_beat(lease, catalog->volume, rival, &heard);
    lease->waiting = false;
}

sf_status sf_lease_await(struct sf_lease *lease, const struct sf_catalog *catalog)
{
    const struct sf_name *rival = find_rival(lease, catalog);
    bool heard, was_waiting = lease->waiting;
    lease->waiting = false;
    if (!rival)
        return SF_OK;
    SF_TRY(listen_for_beat(lease, catalog->volume, rival, &heard));
    /* A beat from before the wait proves nothing: the job may have been killed since. */
    if (heard && was_waiting)
        return sf_fail(SF_SUPERSEDED,
                       "another job is running there (attempt %" PRIu32 "), and keeps the run. "
                       "Stop that job first, or give this one a location of its own",
                       rival->id.attempt);
    double silence = sf_now_seconds() - lease->silent_since;
    if (silence > 2 * beat_seconds(catalog->volume) && !lease->told)
        sf_warn("the job that holds %s has fallen silent. This one takes over once that has lasted "
                "%.0f s",
                catalog->volume->location, LEASE_SECONDS);
    lease->told = silence > 2 * beat_seconds(catalog->volume);
    if (silence >= LEASE_SECONDS)
        return SF_OK;
    lease->waiting = true;
    sf_sleep(catalog->volume->in_bucket ? BUCKET_LOOK_SECONDS : LOOK_SECONDS);
    return sf_fail(SF_PENDING, "another job may hold the run");
}

sf_status sf_lease_check_free(struct sf_lease *lease, struct sf_catalog *catalog)
{
    sf_status status;
    while ((status = sf_lease_await(lease, catalog)) == SF_PENDING)
        SF_TRY(sf_catalog_refresh(catalog));
    return status;
}

/* ---- As the holder ---- */

static void *beat(void *context)
{
    struct sf_lease *lease = context;
    sf_lock(&lease->monitor);
    for (double next = sf_now_seconds() + beat_seconds(lease->volume); !lease->stopping;) {
        if (sf_await_until(&lease->monitor, next))
            continue;
        sf_unlock(&lease->monitor);
        int64_t time_ms;
        /* The next snapshot reports an outage, or a marker that a later job has removed. */
        (void)stamp_marker(lease->volume, lease->holder.id, true, &time_ms);
        next = sf_now_seconds() + beat_seconds(lease->volume);
        sf_lock(&lease->monitor);
    }
    sf_unlock(&lease->monitor);
    return NULL;
}

static void give_up(struct sf_lease *lease)
{
    struct sf_volume *volume = lease->volume;
    struct sf_error callers = {0};
    sf_error_keep(&callers, SF_IO);
    bool answers = !volume->ops->answers || volume->ops->answers(volume);
    if (answers && volume->ops->remove(volume, sf_name_format(&lease->holder).text, true) != SF_OK)
        sf_warn("the next job on %s may wait %.0f s for this one's lease: %s", volume->location,
                LEASE_SECONDS, sf_error_message());
    if (lease->holder.id.step != 0)
        sf_descriptor_close(&lease->presence);
    sf_monitor_destroy(&lease->monitor);
    lease->volume = NULL;
    sf_error_raise(&callers);
}

static sf_status announce(struct sf_lease *lease)
{
    int64_t time_ms;
    SF_TRY(sf_record_write(lease->volume, sf_name_format(&lease->holder).text, NULL, 0));
    sf_status status = stamp_marker(lease->volume, lease->holder.id, true, &time_ms);
    if (status == SF_UNSUPPORTED)
        sf_warn("a second job on %s would take this one for dead: %s", lease->volume->location,
                sf_error_message());
    return sf_thread_start(&lease->thread, "sf-lease", beat, lease);
}

sf_status sf_lease_take(struct sf_lease *lease, struct sf_volume *volume, struct sf_id attempt)
{
    sf_lease_release(lease);
    *lease = (struct sf_lease){
        .volume = volume,
        .holder = {
            .kind = SF_KIND_HOLDER,
            .id = {.attempt = attempt.attempt, .nonce = attempt.nonce, .step = this_machine()}}};
    int fd = lease->holder.id.step != 0 ? bind_presence(&lease->holder) : -1;
    /* Without the socket, a newcomer on this machine must go by the heartbeat like any other. */
    if (fd < 0)
        lease->holder.id.step = 0;
    else
        sf_descriptor_adopt(&lease->presence, fd);
    sf_monitor_init(&lease->monitor);
    sf_status status = announce(lease);
    if (status != SF_OK)
        give_up(lease);
    return status;
}

void sf_lease_release(struct sf_lease *lease)
{
    if (!lease->volume)
        return;
    sf_announce(&lease->monitor, &lease->stopping);
    pthread_join(lease->thread, NULL);
    give_up(lease);
}
