/*
 * Fits a line by gradient descent, with checkpoints. Stop it in any way and run it again.
 *
 *     cc examples/train.c -lstillframe -o train && ./train checkpoints/line 1000
 */
#include <stillframe.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void check(sf_status status)
{
    if (status != SF_OK) {
        fprintf(stderr, "%s\n", sf_error_message());
        exit(1);
    }
}

static void train_one_step(double line[2], int64_t step)
{
    double x = (double)(step % 21 - 10) / 10;
    double error = line[0] * x + line[1] - (3 * x + 2);
    line[0] -= 0.01 * error * x;
    line[1] -= 0.01 * error;
}

int main(int count, char **words)
{
    if (count != 3) {
        fprintf(stderr, "Usage: %s LOCATION STEPS\n", words[0]);
        return 2;
    }
    int64_t total = strtoll(words[2], NULL, 10);

    double line[2] = {0, 0};
    struct sf_tensor tensor = {.name = "line",
                               .dtype = "float64",
                               .data = line,
                               .shape = (int64_t[]){2},
                               .dimensions = 1,
                               .item_bytes = sizeof line[0],
                               .device = SF_HOST};
    struct sf_state state = {.tensors = &tensor, .tensor_count = 1};
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.every = 100;

    sf_checkpointer *checkpointer;
    int64_t done;
    check(sf_open(words[1], &options, &checkpointer));
    check(sf_restore(checkpointer, &state, NULL, &done));
    for (int64_t step = done + 1; step <= total; step++) {
        train_one_step(line, step);
        check(sf_step(checkpointer, step, &state, NULL));
    }
    check(sf_finish(checkpointer, &state));
    printf("from step %" PRId64 ": y = %.17g x + %.17g\n", done, line[0], line[1]);
    return 0;
}
