/* The scrub's thread. */
#include "server/scrub.h"

#include "base/log.h"
#include "base/system.h"
#include "store/run_audit.h"

#include <math.h>

#define LOOK_SECONDS 1.0
#define RETRY_SECONDS 60.0
/*
 * The first pass comes this soon, so that a server which is often restarted gets round to it, but
 * not at each start.
 */
#define FIRST_PASS_SECONDS 3600.0

struct pass {
    bool shallow, failed;
    char reached[SF_FOLDER_BYTES]; /* the runs up to this one are done */
    uint64_t counts[SF_BROKEN + 1];
};

struct sf_scrub {
    struct sf_volume *store;
    struct sf_metrics *metrics;
    double bytes_per_second, interval_seconds;
    pthread_t thread;
    struct sf_monitor monitor;
    bool stopping;
    double next_read_at;
    struct sf_census census; /* when the pass under way began or went on */
};

static bool wait_until(struct sf_scrub *self, double time)
{
    sf_lock(&self->monitor);
    while (!self->stopping && sf_await_until(&self->monitor, time))
        continue;
    bool going_on = !self->stopping;
    sf_unlock(&self->monitor);
    return going_on;
}

static sf_status keep_pace(void *context, uint64_t bytes)
{
    struct sf_scrub *self = context;
    self->metrics->scrubbed_bytes += bytes;
    double share = (double)bytes / self->bytes_per_second, now = sf_now_seconds();
    /* The time that this read took counts, and idleness before it does not. */
    self->next_read_at = self->next_read_at + share > now ? self->next_read_at + share : now;
    bool going_on = wait_until(self, self->next_read_at) &&
                    sf_volume_census(self->store).changes == self->census.changes;
    return going_on ? SF_OK : sf_fail(SF_PENDING, "the scrub was interrupted");
}

static void report(const char *what, const char *folder, const struct sf_verdict *verdict)
{
    if (verdict->health != SF_WHOLE || verdict->repaired > 0)
        (verdict->health == SF_WHOLE ? sf_note : sf_warn)(
            "scrub: %s of %s is %s: %s", what, folder, sf_verdict_word(verdict), verdict->finding);
}

static void report_stray(void *folder, const char *name, const struct sf_verdict *verdict)
{
    report(name, folder, verdict);
}

/* A run that is one member of a client's mirror has no catalog; its files' names give the steps. */
static sf_status report_run(struct sf_run_audit *run_audit, const char *folder)
{
    struct sf_catalog catalog = {.volume = run_audit->volume};
    sf_status status = sf_catalog_refresh(&catalog);
    for (size_t i = 0; status == SF_OK && i < catalog.snapshot_count; i++) {
        struct sf_verdict verdict;
        struct sf_short_text what;
        snprintf(what.text, sizeof what.text, "step %" PRId64, catalog.snapshots[i].id.step);
        status = sf_run_audit_snapshot(run_audit, &catalog, &catalog.snapshots[i], &verdict);
        if (status == SF_OK && catalog.snapshots[i].status != SF_NOT_FOUND)
            report(what.text, folder, &verdict);
    }
    sf_catalog_free(&catalog);
    sf_run_audit_each_stray(run_audit, report_stray, (void *)folder);
    return status == SF_INVALID ? SF_OK : status;
}

static sf_status scrub_run(struct sf_scrub *self, struct pass *pass, const char *folder)
{
    struct sf_volume *volume;
    SF_TRY(self->store->ops->open_folder(self->store, folder, SF_VOLUME_EXISTING, &volume));
    struct sf_run_audit run_audit;
    sf_status status = sf_run_audit_begin(
        &run_audit, volume,
        (struct sf_audit){
            .repair = true, .shallow = pass->shallow, .advance = keep_pace, .context = self});
    if (status == SF_OK)
        status = sf_run_audit_all(&run_audit);
    if (status == SF_OK)
        status = report_run(&run_audit, folder);
    self->metrics->copies_made += run_audit.repaired;
    for (size_t i = 0; status == SF_OK && i < SF_COUNT(pass->counts); i++)
        pass->counts[i] += run_audit.counts[i];
    sf_run_audit_end(&run_audit);
    sf_volume_close(volume);
    return status;
}

static void note_folder(void *context, const struct sf_stored *stored)
{
    struct sf_listing *folders = context;
    if (*stored->name &&
        (folders->count == 0 || strcmp(folders->all[folders->count - 1].name, stored->folder) != 0))
        (void)sf_listing_add(folders, stored->folder, true);
}

/* Returns whether it came to the end. */
static bool go_on_with(struct sf_scrub *self, struct pass *pass)
{
    struct sf_listing folders = {0};
    if (self->store->ops->survey(self->store, NULL, note_folder, &folders) != SF_OK) {
        sf_warn("scrub: %s", sf_error_message());
        pass->failed = true;
    }
    sf_listing_tidy(&folders);
    pass->failed |= folders.failed;
    sf_status status = SF_OK;
    for (size_t i = 0; status != SF_PENDING && i < folders.count; i++) {
        const char *folder = folders.all[i].name;
        if (strcmp(folder, pass->reached) <= 0 || (status = keep_pace(self, 0)) == SF_PENDING ||
            (status = scrub_run(self, pass, folder)) == SF_PENDING)
            continue;
        if (status != SF_OK && status != SF_NOT_FOUND) {
            sf_warn("scrub: passing over %s: %s", folder, sf_error_message());
            pass->failed = true;
        }
        snprintf(pass->reached, sizeof pass->reached, "%s", folder);
    }
    sf_listing_free(&folders);
    if (status == SF_PENDING)
        return false;
    self->metrics->files_short = pass->counts[SF_SHORT];
    if (!pass->shallow || pass->counts[SF_BROKEN] > self->metrics->files_broken)
        self->metrics->files_broken = pass->counts[SF_BROKEN];
    if (!pass->failed && pass->counts[SF_SHORT] == 0 &&
        sf_volume_settle(self->store, &self->census) != SF_OK)
        sf_warn("scrub: %s", sf_error_message());
    return true;
}

static void *run(void *context)
{
    struct sf_scrub *self = context;
    struct pass deep = {0};
    double deep_at = sf_now_seconds() + sf_earlier(self->interval_seconds, FIRST_PASS_SECONDS);
    double shallow_at = 0;
    do {
        uint64_t unused, changes = self->census.changes;
        (void)self->store->ops->examine(self->store, &unused);
        self->census = sf_volume_census(self->store);
        self->next_read_at = sf_now_seconds();
        if (self->census.changes != changes)
            shallow_at = 0;
        if (self->census.copies > 1 && sf_now_seconds() >= shallow_at) {
            struct pass pass = {.shallow = true};
            if (go_on_with(self, &pass))
                shallow_at = pass.failed || pass.counts[SF_SHORT] > 0
                                 ? sf_now_seconds() + RETRY_SECONDS
                                 : INFINITY;
        } else if (sf_now_seconds() >= deep_at && go_on_with(self, &deep)) {
            if (deep.counts[SF_SHORT] > 0)
                shallow_at = sf_now_seconds() + RETRY_SECONDS;
            self->metrics->scrubs += !deep.failed;
            deep = (struct pass){0};
            deep_at = sf_now_seconds() + self->interval_seconds;
        }
    } while (wait_until(self, sf_now_seconds() + LOOK_SECONDS));
    return NULL;
}

sf_status sf_scrub_start(struct sf_volume *store, const struct sf_server_options *options,
                         struct sf_metrics *metrics, struct sf_scrub **scrub)
{
    struct sf_scrub *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    *self = (struct sf_scrub){.store = store,
                              .metrics = metrics,
                              .bytes_per_second = (double)options->scrub_bytes_per_second,
                              .interval_seconds = (double)options->scrub_seconds};
    sf_monitor_init(&self->monitor);
    sf_status status = sf_thread_start(&self->thread, "sf-scrub", run, self);
    if (status == SF_OK) {
        *scrub = self;
        return SF_OK;
    }
    sf_monitor_destroy(&self->monitor);
    free(self);
    return status;
}

void sf_scrub_stop(struct sf_scrub *self)
{
    if (!self)
        return;
    sf_announce(&self->monitor, &self->stopping);
    pthread_join(self->thread, NULL);
    sf_monitor_destroy(&self->monitor);
    free(self);
}
