/* The metrics, in Prometheus's text format. */
#include "net/sysfs.h"
#include "server/state.h"

static const double bounds[SF_LATENCY_BUCKETS - 1] = {.001, .0025, .005, .01, .025, .05,
                                                      .1,   .25,   1,    5,   30};
static const char *const timed_names[SF_TIMED_KINDS] = {"write", "read", "seal", "slot_wait"};
static const char *const trouble_names[SF_TROUBLES] = {
    "key",  "token",     "protocol", "connection", "digest",
    "rdma", "read_only", "space",    "drive",      "overload"};

void sf_metrics_time(struct sf_metrics *metrics, enum sf_timed timed, double started_at)
{
    double seconds = sf_now_seconds() - started_at;
    size_t bucket = 0;
    while (bucket < SF_COUNT(bounds) && seconds > bounds[bucket])
        bucket++;
    metrics->latencies[timed].counts[bucket]++;
    metrics->latencies[timed].sum_us += (uint64_t)(seconds * 1e6);
}

static void head(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP stillframe_%s %s\n# TYPE stillframe_%s %s\n", name, help, name, type);
}

static void gauge(FILE *out, const char *name, const char *help, uint64_t value)
{
    head(out, name, "gauge", help);
    fprintf(out, "stillframe_%s %" PRIu64 "\n", name, value);
}

static void label(FILE *out, const char *before, const char *value)
{
    fprintf(out, "%s=\"", before);
    for (const char *at = value; *at; at++)
        fprintf(out, *at == '\n' ? "\\n" : *at == '"' || *at == '\\' ? "\\%c" : "%c", *at);
    fputc('"', out);
}

static void write_gauges(struct sf_server *server, FILE *out)
{
    pthread_mutex_lock(&server->slots.lock);
    size_t taken = server->slots.taken, waiting = server->slots.waiting;
    pthread_mutex_unlock(&server->slots.lock);
    gauge(out, "slots", "Slots of 8 MiB in the pool.", server->slots.count);
    gauge(out, "slots_in_use", "Slots that a transfer holds.", taken);
    gauge(out, "slots_awaited", "Transfers that wait for a slot.", waiting);

    size_t connections = 0;
    sf_lock(&server->monitor);
    for (const struct sf_connection *at = server->connections; at; at = at->next)
        connections += !at->finished && !at->for_http;
    size_t sessions = server->session_count;
    sf_unlock(&server->monitor);
    gauge(out, "connections", "Control and data connections.", connections);
    gauge(out, "sessions", "Clients.", sessions);

    uint64_t free_bytes;
    if (server->store->ops->examine(server->store, &free_bytes) == SF_OK)
        gauge(out, "drive_free_bytes", "Free space on the drives.", free_bytes);
}

static void counter(FILE *out, const char *name, const char *help, uint64_t value)
{
    head(out, name, "counter", help);
    fprintf(out, "stillframe_%s %" PRIu64 "\n", name, value);
}

static void write_drives(struct sf_server *server, FILE *out)
{
    struct sf_census census = sf_volume_census(server->store);
    struct sf_metrics *metrics = &server->metrics;
    gauge(out, "drives", "Drives that the store has.", census.members);
    gauge(out, "drives_absent", "Those of them that are not there.", census.absent);
    gauge(out, "files_short", "Files that the last scrub left short of a copy.",
          metrics->files_short);
    gauge(out, "files_broken", "Files of which it found no intact copy.", metrics->files_broken);
    counter(out, "scrubs_total", "Scrubs that read everything.", metrics->scrubs);
    counter(out, "scrub_bytes_total", "Bytes that scrubs have read.", metrics->scrubbed_bytes);
    counter(out, "scrub_copies_total", "Copies that scrubs have made.", metrics->copies_made);
}

static void write_counters(struct sf_server *server, FILE *out)
{
    head(out, "bytes_total", "counter", "Payload moved.");
    for (struct sf_tenant *tenant = server->tenants.first; tenant; tenant = tenant->next)
        for (size_t i = 0; i < 4; i++)
            fprintf(
                out,
                "stillframe_bytes_total{tenant=\"%s\",direction=\"%s\",transport=\"%s\"} %" PRIu64
                "\n",
                tenant->name, i / 2 ? "write" : "read", i % 2 ? "rdma" : "tcp",
                (uint64_t)tenant->moved_bytes[i / 2][i % 2]);
    head(out, "errors_total", "counter", "Refusals and failures.");
    for (size_t i = 0; i < SF_TROUBLES; i++)
        fprintf(out, "stillframe_errors_total{kind=\"%s\"} %" PRIu64 "\n", trouble_names[i],
                (uint64_t)server->metrics.troubles[i]);

    head(out, "latency_seconds", "histogram", "Time from a request to its end.");
    for (size_t i = 0; i < SF_TIMED_KINDS; i++) {
        struct sf_latencies *latencies = &server->metrics.latencies[i];
        uint64_t count = 0;
        for (size_t j = 0; j < SF_LATENCY_BUCKETS; j++) {
            count += latencies->counts[j];
            fprintf(out, "stillframe_latency_seconds_bucket{operation=\"%s\",le=\"",
                    timed_names[i]);
            if (j < SF_COUNT(bounds))
                fprintf(out, "%g", bounds[j]);
            fprintf(out, "%s\"} %" PRIu64 "\n", j < SF_COUNT(bounds) ? "" : "+Inf", count);
        }
        fprintf(out, "stillframe_latency_seconds_sum{operation=\"%s\"} %.6f\n", timed_names[i],
                (double)latencies->sum_us / 1e6);
        fprintf(out, "stillframe_latency_seconds_count{operation=\"%s\"} %" PRIu64 "\n",
                timed_names[i], count);
    }
}

/* Each metric's lines must stand together, so the ages wait in a second stream. */
struct run_lines {
    const struct sf_tenant *tenant;
    FILE *sizes, *ages;
};

static void run_labels(FILE *out, const char *metric, const struct sf_tenant *tenant,
                       const char *run)
{
    fprintf(out, "stillframe_%s{tenant=\"%s\"", metric, tenant->name);
    label(out, ",run", run);
}

static void write_run(void *context, const struct sf_run_usage *usage)
{
    const struct run_lines *lines = context;
    char run[SF_MAX_RUN_BYTES + 1];
    if (!sf_run_of_directory(usage->directory_name, run))
        return;
    run_labels(lines->sizes, "run_bytes", lines->tenant, run);
    fprintf(lines->sizes, "} %" PRIu64 "\n", usage->bytes);
    /* A run with no commit yet gets an age too, so that failing saves raise an alert. */
    int64_t since_ms = usage->newest_commit_ms ? usage->newest_commit_ms : usage->first_attempt_ms;
    if (since_ms == 0)
        return;
    run_labels(lines->ages, "snapshot_age_seconds", lines->tenant, run);
    fprintf(lines->ages, "} %.3f\n", (double)(sf_wall_time_ms() - since_ms) / 1000);
}

static void write_runs(const struct sf_server *server, FILE *out)
{
    char *ages;
    size_t size;
    struct run_lines lines = {.sizes = out, .ages = open_memstream(&ages, &size)};
    if (!lines.ages)
        return;
    head(out, "run_bytes", "gauge", "Space that a run takes.");
    head(lines.ages, "snapshot_age_seconds", "gauge",
         "Time since a run's newest commit, or else its first try.");
    for (lines.tenant = server->tenants.first; lines.tenant; lines.tenant = lines.tenant->next)
        (void)sf_tenant_each_run(lines.tenant, server->store, write_run, &lines);
    if (fclose(lines.ages) == 0)
        fwrite(ages, 1, size, out);
    free(ages);
}

static void write_nic_counter(void *out, const struct sf_nic_port *port, const char *name,
                              uint64_t value)
{
    label(out, "stillframe_nic_events_total{nic", port->nic);
    label(out, ",port", port->number);
    label(out, ",counter", name);
    fprintf(out, "} %" PRIu64 "\n", value);
}

static void write_port(void *out, const struct sf_nic_port *port)
{
    sf_each_congestion_counter(port, write_nic_counter, out);
}

void sf_metrics_write(struct sf_server *server, FILE *out)
{
    write_gauges(server, out);
    write_drives(server, out);
    write_counters(server, out);
    write_runs(server, out);
    head(out, "nic_events_total", "counter",
         "A NIC's own ECN, CNP, PFC and retransmission counters.");
    sf_each_nic_port("", write_port, out);
}
