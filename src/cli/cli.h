/* What the commands share: their options, their output and their exit statuses. */
#ifndef SF_CLI_CLI_H
#define SF_CLI_CLI_H

#include "server/server.h"
#include "store/checkup.h"
#include "store/choice.h"

#include <jansson.h>

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

enum option_flag {
    OPTION_JSON = 1 << 0,
    OPTION_STEP = 1 << 1,
    OPTION_TAG = 1 << 2,
    OPTION_KEEP = 1 << 3,
    OPTION_KEEP_EVERY = 1 << 4,
    OPTION_ABANDONED = 1 << 5,
    OPTION_DAMAGED = 1 << 6,
    OPTION_DRY_RUN = 1 << 7,
    OPTION_HELP = 1 << 8,
    OPTION_LISTEN = 1 << 9,
    OPTION_DRIVE = 1 << 10,
    OPTION_COPIES = 1 << 11,
    OPTION_KEYS = 1 << 12,
    OPTION_METRICS = 1 << 13,
    OPTION_POOL = 1 << 14,
    OPTION_RDMA = 1 << 15,
    OPTION_TRAFFIC_CLASS = 1 << 16,
    OPTION_PLAIN_DATA = 1 << 17,
    OPTION_TIMEOUT = 1 << 18,
    OPTION_CLIENTS = 1 << 19,
    OPTION_SIZE = 1 << 20,
    OPTION_GPU = 1 << 21,
    OPTION_REPLACE = 1 << 22,
    OPTION_ACCEPT_LOSS = 1 << 23,
    OPTION_HOST = 1 << 24,
    OPTION_SCRUB_RATE = 1 << 25,
    OPTION_SCRUB_EVERY = 1 << 26,
    OPTION_ALL = 1 << 27,
};

struct arguments {
    const char *operands[2];
    unsigned given; /* option flags */
    struct sf_selector selector;
    uint64_t keep, keep_every, clients, size, gpu;
    struct sf_mirror_options mirror;
    struct sf_server_options server;
};

struct command {
    const char *name, *operands, *summary, *details;
    size_t least_operands, most_operands;
    unsigned options;
    /* `catalog` lists the first location. Damage that was found and printed sets `damaged`. */
    sf_status (*run)(const struct arguments *arguments, struct sf_catalog *catalog, bool *damaged);
    /* Instead, for a command that is about no run. */
    sf_status (*run_alone)(const struct arguments *arguments, bool *failed);
};

extern const struct command ls_command, show_command, verify_command, repair_command, prune_command,
    cp_command, format_command, serve_command, keygen_command, doctor_command, bench_command;

/* Returns -1 to go on, or the exit status. */
int parse_arguments(const struct command *command, int count, char **words,
                    struct arguments *arguments);

/* ---- output.c ---- */

/* Stored text is anyone's: this replaces what is not UTF-8. NULL gives null. */
json_t *json_text(const char *text);

/* Writes stored text with its control characters escaped. */
void print_text(FILE *stream, const char *text);

/* Prints and frees. */
sf_status print_json(json_t *json);

json_t *snapshot_json(const struct sf_catalog *catalog, const struct sf_listed *listed);
struct sf_short_text format_time(int64_t time_ms);

/*
 * Prints "step N: OUTCOME" or its problem, or adds it to `report` if that is not NULL. Returns
 * whether something is wrong with it.
 */
bool report_outcome(json_t *report, const struct sf_catalog *catalog,
                    const struct sf_listed *listed, const char *outcome, struct sf_verdict verdict);

/* Prints the report, if there is one and nothing has failed, and frees it. */
sf_status finish_report(json_t *report, sf_status status);

/* ---- selection.c ---- */

/* Loads all commits, and sums the bytes of the selected snapshots. Fails if there are none. */
sf_status measure_selection(const struct sf_catalog *catalog, const struct sf_selector *selector,
                            uint64_t *bytes);

/* Verifies each selected snapshot and reports on it, copying it too unless `to` is NULL. */
sf_status scan_selection(const struct arguments *arguments, struct sf_catalog *catalog,
                         struct sf_catalog *to, bool *damaged);

/* ---- progress.c: a bar on stderr, if that is a terminal ---- */

struct progress_bar {
    const char *verb;
    bool shown;
    uint64_t done, total;
    double started_at, drawn_at;
};

struct sf_progress progress_start(struct progress_bar *bar, const char *verb, uint64_t total);
struct sf_audit progress_of_audit(struct progress_bar *bar);
void progress_clear(struct progress_bar *bar);

#endif
