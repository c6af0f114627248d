/* What the commands share: their options, their output and their exit statuses. */
#pragma once

#include "restore/selection.h"
#include "server/server.h"
#include "store/run_audit.h"
#include "supervisor/supervisor.h"

#include <jansson.h>

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

/* Macros, since an enum holds only 31 flags. */
#define OPTION_BIT(number) ((uint64_t)1 << (number))
#define OPTION_JSON OPTION_BIT(0)
#define OPTION_STEP OPTION_BIT(1)
#define OPTION_TAG OPTION_BIT(2)
#define OPTION_KEEP OPTION_BIT(3)
#define OPTION_KEEP_EVERY OPTION_BIT(4)
#define OPTION_ABANDONED OPTION_BIT(5)
#define OPTION_DAMAGED OPTION_BIT(6)
#define OPTION_DRY_RUN OPTION_BIT(7)
#define OPTION_HELP OPTION_BIT(8)
#define OPTION_LISTEN OPTION_BIT(9)
#define OPTION_DRIVE OPTION_BIT(10)
#define OPTION_COPIES OPTION_BIT(11)
#define OPTION_KEYS OPTION_BIT(12)
#define OPTION_METRICS OPTION_BIT(13)
#define OPTION_POOL OPTION_BIT(14)
#define OPTION_RDMA OPTION_BIT(15)
#define OPTION_TRAFFIC_CLASS OPTION_BIT(16)
#define OPTION_PLAIN_DATA OPTION_BIT(17)
#define OPTION_TIMEOUT OPTION_BIT(18)
#define OPTION_CLIENTS OPTION_BIT(19)
#define OPTION_SIZE OPTION_BIT(20)
#define OPTION_GPU OPTION_BIT(21)
#define OPTION_REPLACE OPTION_BIT(22)
#define OPTION_ACCEPT_LOSS OPTION_BIT(23)
#define OPTION_HOST OPTION_BIT(24)
#define OPTION_SCRUB_RATE OPTION_BIT(25)
#define OPTION_SCRUB_EVERY OPTION_BIT(26)
#define OPTION_ALL OPTION_BIT(27)
#define OPTION_MAX_RESTARTS OPTION_BIT(28)
#define OPTION_MEMORY_EVERY OPTION_BIT(29)
#define OPTION_NO_MEMORY OPTION_BIT(30)
#define OPTION_HANG_AFTER OPTION_BIT(31)
#define OPTION_GRACE OPTION_BIT(32)
#define OPTION_NEW_STEP OPTION_BIT(33)
#define OPTION_KEY OPTION_BIT(34)
#define OPTION_SKIP_UNSUPPORTED OPTION_BIT(35)
#define OPTION_MAX_OPEN OPTION_BIT(36)
#define OPTION_NO_STANDBY OPTION_BIT(37)
#define OPTION_WAIT_FOR_MACHINE OPTION_BIT(38)
#define OPTION_NO_PEER_COPIES OPTION_BIT(39)
#define OPTION_DTYPE OPTION_BIT(40)
#define OPTION_SHARD_SIZE OPTION_BIT(41)
#define OPTION_STEP_TO_TAG OPTION_BIT(42)
#define OPTION_DELETE OPTION_BIT(43)
#define OPTION_EACH_STEP OPTION_BIT(44)
#define OPTION_EACH_TAG OPTION_BIT(45)
#define OPTION_ONLY_KEY OPTION_BIT(46)

struct arguments {
    const char *operands[2];
    uint64_t given; /* option flags */
    struct sf_selector selector;
    struct sf_selector choices[2]; /* for a command that takes --step or --tag twice */
    size_t choice_count;
    const char *key;
    const char *dtype;
    uint64_t shard_bytes;
    uint64_t keep, keep_every, clients, size, gpu;
    struct sf_volume_options mirror;
    struct sf_server_options server;
    struct sf_run_options run;
};

struct command {
    const char *name, *operands, *summary, *details;
    size_t least_operands, most_operands;
    uint64_t options;
    bool fails_as_diff; /* with 2, since 1 is an answer */
    /* `catalog` lists the first location. Damage that was found and printed sets `damaged`. */
    sf_status (*run)(const struct arguments *arguments, struct sf_catalog *catalog, bool *damaged);
    /* Instead, for a command that is about no run. */
    sf_status (*run_alone)(const struct arguments *arguments, bool *failed);
    /* Instead, for a command whose operands are another program and its arguments. */
    sf_status (*run_job)(const struct arguments *arguments, int *exit_status);
};

extern const struct command ls_command, show_command, verify_command, repair_command, prune_command,
    cp_command, format_command, serve_command, keygen_command, doctor_command, bench_command,
    run_command, export_command, import_command, tag_command, diff_command;

/* In the order of --help; NULL ends them. */
extern const struct command *const commands[];

#define EACH_COMMAND(each)                                                                         \
    for (const struct command *const *at_ = commands, *(each); ((each) = *at_); at_++)

#define ABOUT_PROGRAM "Looks after the snapshots of a training run"
#define ABOUT_LOCATIONS                                                                            \
    "A location is a directory, RAW-DRIVE/RUN, sf://HOST[:PORT]/RUN or\ns3://BUCKET/PREFIX; or "   \
    "several, as "                                                                                 \
    "mirror:A,B or sf://A,B/RUN."
#define ABOUT_EXIT_STATUS                                                                          \
    "0 success, 1 failure or damage found, 2 wrong usage.\nFor diff: 0 the same, 1 different, 2 "  \
    "any failure."
#define ABOUT_GENERATE "prints the man page, or a shell's completion script."
#define GENERATED_KINDS "man bash zsh fish"

/* Returns -1 to go on, or the exit status. */
int parse_arguments(const struct command *command, int count, char **words,
                    struct arguments *arguments);

/* ---- manual.c and completion.c: for --generate ---- */

void print_manual(void);
void print_bash_completion(void);
void print_zsh_completion(void);
void print_fish_completion(void);

/* ---- output.c ---- */

/* Stored text is anyone's: this replaces what is not UTF-8. NULL gives null. */
json_t *json_text(const char *text);

/* Writes stored text with its control characters escaped. */
void print_text(FILE *stream, const char *text);

/* Prints a line of the first keys of an object, and their values that are text; or nothing. */
void print_names(const char *label, json_t *names);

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

/* ---- ls_runs.c ---- */

/* Sets `listed` unless it finds no run, and the location may be a run's own. */
sf_status list_runs(const struct arguments *arguments, bool *listed, bool *damaged);

/* ---- selection.c ---- */

/* Loads all commits, and sums the bytes of the selected snapshots. Fails if there are none. */
sf_status measure_selection(const struct sf_catalog *catalog, const struct sf_selector *selector,
                            uint64_t *bytes);

/* Returns whether the record of some tag cannot be read. */
bool warn_of_damaged_tags(const struct sf_catalog *catalog);

/* Verifies each selected snapshot and reports on it. */
sf_status scan_selection(const struct arguments *arguments, struct sf_catalog *catalog,
                         bool *damaged);

/* ---- interruption.c ---- */

/* Not 0 once a signal has come between these two calls. The second then ends the process. */
extern atomic_int deferred_signal;
void defer_signals(void);
void deliver_signals(void);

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
