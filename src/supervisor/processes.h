/* The machine's processes as /proc shows them, and the families among them. */
#pragma once

#include "base/util.h"

#include <sys/types.h>

struct sf_process {
    pid_t pid, parent;
    char state;         /* 'T' is stopped, and 't' is held by a debugger */
    bool chosen;        /* for sf_processes_keep_families() */
    uint64_t born;      /* tells it from a later process with the same id */
    double cpu_seconds; /* with that of the children that it has waited for */
    uint64_t io_bytes;  /* 0 until sf_processes_read_io() */
};

/* In order of id. */
struct sf_processes {
    struct sf_process *items;
    size_t count, capacity;
};

/* Fails if /proc is absent, or numbers the processes of another container. */
sf_status sf_processes_check(void);

bool sf_process_read(pid_t pid, struct sf_process *process);
bool sf_process_descends_from(pid_t pid, pid_t ancestor);

/* Whether it was started with `setting`, a whole NAME=VALUE, in its environment. */
bool sf_process_has_setting(pid_t pid, const char *setting);

/* Replaces what the list held. */
sf_status sf_processes_list(struct sf_processes *list);

/* Drops all but the chosen ones and their descendants. */
void sf_processes_keep_families(struct sf_processes *list);

/* Lists that process and its descendants. */
sf_status sf_processes_list_family(struct sf_processes *list, pid_t pid);

void sf_processes_read_io(struct sf_processes *list);
bool sf_processes_include(const struct sf_processes *list, const struct sf_process *process);
void sf_processes_signal(const struct sf_processes *list, int signal);

/* Whether any did more in those seconds than a thread that polls would. */
bool sf_processes_worked(const struct sf_processes *before, const struct sf_processes *after,
                         double seconds);

void sf_processes_free(struct sf_processes *list);
