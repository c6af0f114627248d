/*
 * saver LOCATION MIB STEPS: resumes, requires the right bytes, and saves that many more steps. It
 * prints "restored N", "durable N" for each, and then its route.
 */
#include "support/fixture.h"

#include <inttypes.h>

static sf_status run(const char *where, struct model *model, int64_t steps)
{
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.keep = 1;
    sf_checkpointer *checkpointer;
    int64_t done;
    SF_TRY(sf_open(where, &options, &checkpointer));
    SF_TRY(sf_restore(checkpointer, &model->state, NULL, &done));
    if (done > 0 && !model_is(model, done))
        return sf_fail(SF_DAMAGED, "step %" PRId64 " came back wrong", done);
    printf("restored %" PRId64 "\n", done);
    for (int64_t step = done + 1; step <= done + steps; step++) {
        SF_TRY(save_step(checkpointer, model, step, NULL));
        printf("durable %" PRId64 "\n", step);
    }
    struct sf_stats stats = {.size = sizeof stats};
    sf_get_stats(checkpointer, &stats);
    puts(stats.route);
    return sf_close(checkpointer);
}

int main(int count, char **words)
{
    uint64_t mib, steps;
    if (count != 4 || !sf_parse_number(words[2], 1, 4096, &mib) ||
        !sf_parse_number(words[3], 0, INT32_MAX, &steps))
        return 2;
    setlinebuf(stdout);
    static struct model model;
    model_init(&model, mib * SF_MIB);
    if (run(words[1], &model, (int64_t)steps) == SF_OK)
        return 0;
    fprintf(stderr, "%s\n", sf_error_message());
    return 1;
}
