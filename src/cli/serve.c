/* `stillframe serve`: runs a server until it is told to stop. */
#include "base/environment.h"
#include "base/log.h"
#include "base/system.h"
#include "cli/cli.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum { LOOK_UP_NS = 20000000 };

static void print_json_line(const struct sf_server_facts *facts)
{
    json_t *rdma = json_array();
    for (size_t i = 0; i < facts->rdma_count; i++)
        json_array_append_new(rdma, json_string(sf_address_text(&facts->rdma[i]).text));
    json_t *json = json_pack(
        "{ss so ss? so so}", "listen", sf_address_text(&facts->address).text, "drive",
        json_text(facts->drive), "metrics",
        facts->metrics.any.sa_family ? sf_address_text(&facts->metrics).text : NULL, "rdma", rdma,
        "why_no_rdma", json_text(facts->rdma_count > 0 ? NULL : facts->why_no_rdma));
    json_dumpf(json, stdout, 0);
    json_decref(json);
    putchar('\n');
}

static void print_facts(const struct sf_server_facts *facts)
{
    printf("listening on %s, for ", sf_address_text(&facts->address).text);
    print_text(stdout, facts->drive);
    putchar('\n');
    for (size_t i = 0; i < facts->rdma_count; i++)
        printf("RDMA on %s\n", sf_address_host(&facts->rdma[i]).text);
    if (facts->rdma_count == 0)
        printf("TCP only: %s\n", facts->why_no_rdma);
    if (facts->metrics.any.sa_family)
        printf("metrics on http://%s/metrics\n", sf_address_text(&facts->metrics).text);
}

/* A second signal ends the wait. */
static void drain(struct sf_server *server, const sigset_t *signals, double seconds)
{
    double deadline = sf_now_seconds() + seconds;
    while (!sf_server_drain(server)) {
        if (sigtimedwait(signals, NULL, &(struct timespec){.tv_nsec = LOOK_UP_NS}) > 0 ||
            sf_now_seconds() > deadline) {
            sf_warn("stopping with clients still at work; they can finish once a server is back");
            return;
        }
    }
}

/* A unit or a script that was saved on Windows leaves a CR after a line's last word. */
static const struct sf_server_options *trim(const struct sf_server_options *typed)
{
    static struct sf_server_options options;
    const char **texts[] = {&options.listen, &options.keys, &options.metrics, &options.host};
    static struct sf_value values[SF_COUNT(texts)], drives[SF_MAX_MEMBERS], rdma[SF_MAX_NICS];
    options = *typed;
    for (size_t i = 0; i < SF_COUNT(texts); i++) {
        values[i] = sf_trimmed(*texts[i]);
        *texts[i] = *texts[i] ? values[i].text : NULL;
    }
    for (size_t i = 0; i < options.rdma_count; i++) {
        rdma[i] = sf_trimmed(options.rdma[i]);
        options.rdma[i] = rdma[i].text;
    }
    for (size_t i = 0; i < options.drive_count; i++) {
        char *path = drives[i].text;
        /* A store that has such a name must not give way to an empty one. */
        if (sf_expand_home(options.drives[i], path) == SF_OK &&
            (access(path, F_OK) == 0 ||
             sf_expand_home(sf_trimmed(options.drives[i]).text, path) == SF_OK))
            options.drives[i] = path;
    }
    return &options;
}

static sf_status run(const struct arguments *arguments, bool *failed)
{
    const struct sf_server_options *options = trim(&arguments->server);
    *failed = false;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    signal(SIGPIPE, SIG_IGN);
    umask(S_IRWXG | S_IRWXO);
    sf_raise_limit(RLIMIT_NOFILE);
    uint64_t lockable = sf_raise_limit(RLIMIT_MEMLOCK);

    struct sf_server *server;
    SF_TRY(sf_server_start(options, &server));
    const struct sf_server_facts *facts = sf_server_facts(server);
    if (facts->rdma_count > 0 && lockable < facts->registered_bytes * facts->rdma_count &&
        geteuid() != 0)
        sf_warn("`ulimit -l` is %s, too little to register the pool, so clients may fall back to "
                "TCP. Set it to unlimited",
                sf_format_bytes(lockable).text);
    (arguments->given & OPTION_JSON ? print_json_line : print_facts)(facts);
    fflush(stdout);

    int number;
    sigwait(&signals, &number);
    drain(server, &signals, (double)options->timeout_seconds);
    sf_server_stop(server);
    return SF_OK;
}

const struct command serve_command = {
    .name = "serve",
    .operands = "--drive DIR",
    .summary = "Store runs for clients that name sf://HOST/RUN",
    .details = "On SIGTERM it lets the snapshots that are under way finish, and then exits.",
    .options = OPTION_LISTEN | OPTION_DRIVE | OPTION_COPIES | OPTION_KEYS | OPTION_METRICS |
               OPTION_POOL | OPTION_RDMA | OPTION_TRAFFIC_CLASS | OPTION_PLAIN_DATA |
               OPTION_TIMEOUT | OPTION_REPLACE | OPTION_ACCEPT_LOSS | OPTION_HOST |
               OPTION_SCRUB_RATE | OPTION_SCRUB_EVERY | OPTION_MAX_OPEN,
    .run_alone = run,
};
