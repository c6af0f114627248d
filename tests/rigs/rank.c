/*
 * rank RANK RANKS: one rank of a job that starts in milliseconds, and runs where PyTorch is too
 * slow.
 *
 * It works in the current directory. It saves to "run", appends what it does to "log" as JSON, and
 * ends at the step that "last" names. It has a tensor of its own, a frozen one of its own, and one
 * that all ranks share; their bytes say which step they are at. RIG_ variables set the rest.
 * If "halt" names a number, the job halts that many rounds after its restore; for 0, before it.
 */
#include "base/environment.h"
#include "base/system.h"
#include "checkpointer/checkpointer.h"
#include "support/fixture.h"

#include <sys/socket.h>
#include <sys/un.h>

enum { OWN, FROZEN, SHARED, TENSORS, MOST_RANKS = 16, MOST_VALUES = 1 << 16, MOST_RUNS = 2 };

struct run {
    int sockets[MOST_RANKS]; /* a star around rank 0 */
    int64_t values[MOST_VALUES];
    sf_checkpointer *checkpointer;
    int64_t rounds, halt_after;
};

static uint32_t rank, ranks;
static struct run runs[MOST_RUNS];
static struct sf_tensor tensors[TENSORS];
static int64_t sizes[TENSORS];
static FILE *log_file;

static void check(bool passed, const char *what)
{
    if (passed)
        return;
    fprintf(stderr, "rank %" PRIu32 ": %s: %s\n", rank, what, sf_error_message());
    _exit(1);
}

static uint64_t setting(const char *name, uint64_t value)
{
    check(sf_number_from_environment(name, 0, INT64_MAX, &value) == SF_OK, name);
    return value;
}

static const char *text(const char *name, const char *otherwise)
{
    const char *value = getenv(name);
    return value ? value : otherwise;
}

static void tell(const struct run *run, const char *key, int64_t step)
{
    struct sf_stats stats = {.size = sizeof stats};
    sf_get_stats(run->checkpointer, &stats);
    fprintf(
        log_file,
        "{\"rank\": %" PRIu32 ", \"pid\": %d, \"run\": %d, \"%s\": %" PRId64 ", \"from\": \"%s\", "
        "\"protected\": %" PRId64 ", \"cost\": %" PRIu64 ", \"stalled\": %f, \"time\": %f}\n",
        rank, getpid(), (int)(run - runs), key, step, stats.resumed_from ? stats.resumed_from : "",
        stats.protected_step, stats.machine_loss_steps, stats.stalled_seconds, sf_now_seconds());
}

static int64_t number_in(const char *path)
{
    char line[32];
    FILE *file = fopen(path, "re");
    int64_t number = file && fgets(line, sizeof line, file) ? strtoll(line, NULL, 10) : INT64_MAX;
    if (file)
        fclose(file);
    return number;
}

/* Rank 0 does all that it can before the next round, and the others do nothing. */
static void halt_if_asked(const struct run *run)
{
    if (run->rounds != run->halt_after)
        return;
    tell(run, "halted", run->rounds);
    sf_sleep(1000);
}

static void meet(struct run *run)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "socket-%d", (int)(run - runs));
    int own = run->sockets[0] = socket(AF_UNIX, SOCK_STREAM, 0);
    check(own >= 0, "socket");
    while (rank > 0 && connect(own, (struct sockaddr *)&address, sizeof address) != 0)
        sf_sleep(0.005);
    if (rank > 0)
        return;
    unlink(address.sun_path);
    check(bind(own, (struct sockaddr *)&address, sizeof address) == 0 &&
              listen(own, MOST_RANKS) == 0,
          "bind");
    for (uint32_t i = 1; i < ranks; i++)
        run->sockets[i] = accept(own, NULL, NULL);
    unlink(address.sun_path);
}

/* As under NCCL, a rank that has lost another waits until it is killed. */
static void move(int socket, bool sending, int64_t *values, size_t count)
{
    size_t size = count * sizeof *values;
    if ((sending ? send(socket, values, size, MSG_NOSIGNAL)
                 : recv(socket, values, size, MSG_WAITALL)) != (ssize_t)size)
        sf_sleep(1000);
}

/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter): the team sets the types */
#pragma GCC diagnostic ignored "-Wunused-parameter"

static bool start_max(void *context, const int64_t *values, size_t count, char *problem,
                      size_t size)
{
    struct run *run = context;
    check(count <= MOST_VALUES, "too many values");
    memcpy(run->values, values, count * sizeof *values);
    if (rank > 0)
        move(run->sockets[0], true, run->values, count);
    else
        halt_if_asked(run);
    return true;
}

static bool finish_max(void *context, int64_t *values, size_t count, char *problem, size_t size)
{
    struct run *run = context;
    for (uint32_t i = 1; rank == 0 && i < ranks; i++) {
        move(run->sockets[i], false, values, count);
        for (size_t j = 0; j < count; j++)
            run->values[j] = values[j] > run->values[j] ? values[j] : run->values[j];
    }
    for (uint32_t i = 1; rank == 0 && i < ranks; i++)
        move(run->sockets[i], true, run->values, count);
    run->rounds++;
    if (rank > 0) {
        move(run->sockets[0], false, run->values, count);
        halt_if_asked(run);
    }
    memcpy(values, run->values, count * sizeof *values);
    return true;
}
/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */

static void fill(size_t tensor, int64_t step, uint8_t *data)
{
    uint64_t owner = tensor == SHARED ? MOST_RANKS : rank,
             age = tensor == FROZEN ? 0 : (uint64_t)step;
    fill_random(data, (size_t)sizes[tensor],
                (age * TENSORS + tensor) * (MOST_RANKS + 1) + owner + 1);
}

static struct sf_state make_state(void)
{
    static const char *const names[] = {"own", "frozen", "shared"};
    static const char *const variables[] = {"RIG_OWN_KIB", "RIG_FROZEN_KIB", "RIG_SHARED_KIB"};
    for (size_t i = 0; i < TENSORS; i++) {
        /* No size is a multiple of a page, so that chunks lie across pages. */
        sizes[i] = (int64_t)(setting(variables[i], 300) * SF_KIB + 777);
        tensors[i] = (struct sf_tensor){.name = names[i],
                                        .dtype = "uint8",
                                        .data = sf_allocate((size_t)sizes[i], 1),
                                        .shape = &sizes[i],
                                        .dimensions = 1,
                                        .item_bytes = 1,
                                        .device = SF_HOST,
                                        .flags = SF_TENSOR_TRAINED};
    }
    return (struct sf_state){.tensors = tensors, .tensor_count = TENSORS};
}

static int64_t resume(struct run *run, const struct sf_state *state)
{
    struct sf_team team = {rank, ranks, 1, run, start_max, finish_max};
    struct sf_options options = SF_OPTIONS_DEFAULT;
    int64_t step;
    run->halt_after = INT64_MAX;
    meet(run);
    options.start = setting("RIG_FRESH", 0) ? SF_START_FRESH : SF_START_RESUME;
    options.team = &team;
    options.address = text("RIG_ADDRESS", "127.0.0.1");
    options.every = setting("RIG_EVERY", 1000000);
    options.keep_every = setting("RIG_KEEP_EVERY", 0);
    options.staging_bytes =
        setting("RIG_STAGING_MIB", 0) ? setting("RIG_STAGING_MIB", 0) * SF_MIB : SF_AUTO;
    check(sf_open(run == runs ? text("RIG_LOCATION", "run") : "other", &options,
                  &run->checkpointer) == SF_OK,
          "open");
    if (number_in("halt") == 0) {
        tell(run, "halted", 0);
        sf_sleep(1000);
    }
    sf_sleep((double)setting("RIG_SETUP_MS", 0) / 1e3);
    check(sf_restore(run->checkpointer, state, NULL, &step) == SF_OK, "restore");
    for (size_t i = 0; step > 0 && i < TENSORS; i++) {
        uint8_t *expected = sf_allocate((size_t)sizes[i], 1);
        fill(i, step, expected);
        check(memcmp(expected, tensors[i].data, (size_t)sizes[i]) == 0, "WRONG BYTES");
        free(expected);
    }
    run->rounds = 0;
    run->halt_after = number_in("halt");
    tell(run, "resumed", step);
    return step;
}

/* RIG_CONTENTION_MS stands for collectives that a copy holds up. */
static void compute(void)
{
    const struct sf_checkpointer *own = runs->checkpointer;
    sf_sleep((double)setting("RIG_STEP_MS", 20) / 1e3);
    uint32_t copies = own->shm.entry->protection.copies;
    if (copies % 2 || copies != own->copies_seen)
        sf_sleep((double)setting("RIG_CONTENTION_MS", 0) / 1e3);
}

int main(int count, char **words)
{
    uint64_t number = 0, total = 1;
    check(count == 3 && sf_parse_number(words[1], 0, MOST_RANKS, &number) &&
              sf_parse_number(words[2], 1, MOST_RANKS, &total),
          "usage");
    rank = (uint32_t)number;
    ranks = (uint32_t)total;
    check((log_file = fopen("log", "ae")), "log");
    setlinebuf(log_file);
    struct sf_state state = make_state();
    struct run *end = runs + sf_min(setting("RIG_RUNS", 1), MOST_RUNS);
    int64_t step = 0;
    for (struct run *run = runs; run < end; run++) {
        int64_t resumed = resume(run, &state);
        step = resumed > step ? resumed : step;
    }
    while (step++ < number_in("last")) {
        compute();
        for (size_t i = 0; i < TENSORS; i++)
            fill(i, step, tensors[i].data);
        for (struct run *run = runs; run < end; run++) {
            check((step == 1 ? sf_save(run->checkpointer, step, &state, NULL)
                             : sf_step(run->checkpointer, step, &state, NULL)) == SF_OK,
                  "step");
            check(step > 1 || sf_wait(run->checkpointer, SF_UNTIL_DURABLE, SF_FOREVER) == SF_OK,
                  "wait");
            tell(run, "step", step);
        }
    }
    for (struct run *run = runs; run < end; run++)
        check(sf_finish(run->checkpointer, &state) == SF_OK, "finish");
    return 0;
}
