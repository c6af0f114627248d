/*
 * A job of many processes that saves, ends, and resumes. It prints "WHAT VALUE" for each phase: its
 * seconds on the slowest rank, or the largest rank's bytes of memory.
 */
#include "stillframe.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_VALUES = 1 << 20, ROUNDS = 3, NAME_BYTES = 32 };

/* Shared by the processes. A rank starts a round only once it has finished the one before. */
struct meeting {
    pthread_mutex_t lock;
    pthread_barrier_t barrier;
    struct round {
        pthread_cond_t full;
        uint32_t given, taken;
        int64_t values[MAX_VALUES];
    } rounds[ROUNDS];
    double longest;
};

struct rank {
    struct meeting *meeting;
    const char *location;
    uint32_t number, ranks;
    size_t round, tensor_count;
    int64_t words, snapshots; /* words in each tensor */
    uint64_t keep;
    uint64_t *data;
    struct sf_state state;
    double since;
};

static void must(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "cannot %s: %s\n", what, sf_error_message());
    _exit(1);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static bool start_max(void *context, const int64_t *values, size_t count, char *problem,
                      size_t problem_bytes)
{
    struct rank *rank = context;
    struct round *round = &rank->meeting->rounds[rank->round % ROUNDS];
    if (count > MAX_VALUES) {
        snprintf(problem, problem_bytes, "a round has over %d values", MAX_VALUES);
        return false;
    }
    pthread_mutex_lock(&rank->meeting->lock);
    for (size_t i = 0; i < count; i++)
        if (round->given == 0 || values[i] > round->values[i])
            round->values[i] = values[i];
    if (++round->given == rank->ranks)
        pthread_cond_broadcast(&round->full);
    pthread_mutex_unlock(&rank->meeting->lock);
    return true;
}

static bool finish_max(void *context, int64_t *values, size_t count, char *problem,
                       size_t problem_bytes)
{
    struct rank *rank = context;
    struct round *round = &rank->meeting->rounds[rank->round++ % ROUNDS];
    pthread_mutex_lock(&rank->meeting->lock);
    while (round->given < rank->ranks)
        pthread_cond_wait(&round->full, &rank->meeting->lock);
    memcpy(values, round->values, count * sizeof *values);
    if (++round->taken == rank->ranks)
        round->given = round->taken = 0;
    pthread_mutex_unlock(&rank->meeting->lock);
    snprintf(problem, problem_bytes, "none");
    return true;
}

static void begin(struct rank *rank)
{
    pthread_barrier_wait(&rank->meeting->barrier);
    rank->since = now();
}

static void report_largest(struct rank *rank, const char *what, double value)
{
    struct meeting *meeting = rank->meeting;
    pthread_mutex_lock(&meeting->lock);
    meeting->longest = value > meeting->longest ? value : meeting->longest;
    pthread_mutex_unlock(&meeting->lock);
    pthread_barrier_wait(&meeting->barrier);
    if (rank->number == 0) {
        printf("%s %f\n", what, meeting->longest);
        meeting->longest = 0;
    }
    begin(rank);
}

static void end(struct rank *rank, const char *what)
{
    report_largest(rank, what, now() - rank->since);
}

static void make_state(struct rank *rank)
{
    size_t count = rank->tensor_count;
    struct sf_tensor *tensors = calloc(count, sizeof *tensors);
    char *names = calloc(count, NAME_BYTES);
    rank->data = calloc(count * (size_t)rank->words, sizeof *rank->data);
    must(tensors && names && rank->data, "allocate the state");
    for (size_t i = 0; i < count; i++) {
        snprintf(names + i * NAME_BYTES, NAME_BYTES, "layer.%zu", i);
        tensors[i] = (struct sf_tensor){.name = names + i * NAME_BYTES,
                                        .dtype = "uint64",
                                        .data = rank->data + i * (size_t)rank->words,
                                        .shape = &rank->words,
                                        .dimensions = 1,
                                        .item_bytes = sizeof *rank->data,
                                        .device = SF_HOST};
    }
    rank->state = (struct sf_state){.tensors = tensors, .tensor_count = count};
}

/* Every word differs from rank to rank and from step to step. Returns whether they were so. */
static bool set_step(struct rank *rank, int64_t step)
{
    uint64_t seed = (uint64_t)step << 52 | (uint64_t)rank->number << 34;
    bool same = true;
    for (size_t i = 0; i < rank->tensor_count * (size_t)rank->words; i++) {
        uint64_t word = (seed + i) * 0x9e3779b97f4a7c15;
        same &= rank->data[i] == word;
        rank->data[i] = word;
    }
    return same;
}

static sf_checkpointer *open_run(struct rank *rank)
{
    struct sf_team team = {rank->number, rank->ranks, 1, rank, start_max, finish_max};
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.team = rank->ranks > 1 ? &team : NULL;
    options.keep = rank->keep;
    sf_checkpointer *checkpointer;
    must(sf_open(rank->location, &options, &checkpointer) == SF_OK, "open");
    return checkpointer;
}

static void save(struct rank *rank)
{
    sf_checkpointer *checkpointer = open_run(rank);
    int64_t step;
    must(sf_restore(checkpointer, &rank->state, NULL, &step) == SF_OK && step == 0, "start");
    while (step++ < rank->snapshots) {
        set_step(rank, step);
        begin(rank);
        must(sf_save(checkpointer, step, &rank->state, NULL) == SF_OK &&
                 sf_wait(checkpointer, SF_UNTIL_DURABLE, SF_FOREVER) == SF_OK,
             "save");
        double durable_at = now();
        must(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER) == SF_OK, "prune");
        double pruned_at = now();
        report_largest(rank, "save", durable_at - rank->since);
        report_largest(rank, "prune", pruned_at - durable_at);
    }
    must(sf_close(checkpointer) == SF_OK, "close");
}

static void resume(struct rank *rank)
{
    set_step(rank, 0);
    begin(rank);
    sf_checkpointer *checkpointer = open_run(rank);
    end(rank, "open");
    sf_reader *reader;
    must(sf_resume_reader(checkpointer, NULL, &reader) == SF_OK, "choose");
    end(rank, "choose");
    sf_reader_close(reader);
    int64_t step;
    begin(rank);
    must(sf_restore(checkpointer, &rank->state, NULL, &step) == SF_OK, "restore");
    end(rank, "restore");
    must(step == rank->snapshots && set_step(rank, step), "find the values that were saved");
    must(sf_close(checkpointer) == SF_OK, "close");
}

static _Noreturn void work(struct rank *rank)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    make_state(rank);
    save(rank);
    resume(rank);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    report_largest(rank, "memory", 1024.0 * (double)usage.ru_maxrss);
    _exit(fflush(stdout) != 0);
}

static struct meeting *make_meeting(uint32_t ranks)
{
    struct meeting *meeting =
        mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    must(meeting != MAP_FAILED, "map shared memory");
    pthread_mutexattr_t for_lock;
    pthread_mutexattr_init(&for_lock);
    pthread_mutexattr_setpshared(&for_lock, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&meeting->lock, &for_lock);
    pthread_barrierattr_t for_barrier;
    pthread_barrierattr_init(&for_barrier);
    pthread_barrierattr_setpshared(&for_barrier, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&meeting->barrier, &for_barrier, ranks);
    pthread_condattr_t for_round;
    pthread_condattr_init(&for_round);
    pthread_condattr_setpshared(&for_round, PTHREAD_PROCESS_SHARED);
    for (size_t i = 0; i < ROUNDS; i++)
        pthread_cond_init(&meeting->rounds[i].full, &for_round);
    return meeting;
}

int main(int count, char **arguments)
{
    if (count != 7) {
        fputs("usage: scale_driver LOCATION RANKS TENSORS TENSOR_BYTES SNAPSHOTS KEEP\n", stderr);
        return 2;
    }
    struct rank rank = {.location = arguments[1],
                        .ranks = (uint32_t)strtoul(arguments[2], NULL, 10),
                        .tensor_count = strtoul(arguments[3], NULL, 10),
                        .words = strtol(arguments[4], NULL, 10) / (long)sizeof *rank.data,
                        .snapshots = strtol(arguments[5], NULL, 10),
                        .keep = strtoul(arguments[6], NULL, 10)};
    rank.meeting = make_meeting(rank.ranks);
    for (; rank.number < rank.ranks; rank.number++) {
        pid_t child = fork();
        must(child >= 0, "start a rank");
        if (child == 0)
            work(&rank);
    }
    for (int status; wait(&status) > 0;)
        if (status != 0)
            return 1;
    return 0;
}
