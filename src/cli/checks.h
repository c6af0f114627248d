/* What `stillframe doctor` looks at. Each check gives one or more verdicts. */
#pragma once

#include "cli/cli.h"

/* ABSENT is for what stillframe does well without. Only FAIL makes the exit status 1. */
enum verdict { VERDICT_OK, VERDICT_ABSENT, VERDICT_WARN, VERDICT_FAIL };

struct findings {
    json_t *rows; /* or NULL, to print each */
    bool failed;
};

/* `fix` is dropped for VERDICT_OK. */
void find(struct findings *findings, const char *check, enum verdict verdict, const char *fix,
          const char *format, ...) SF_PRINTF(5);

/* Returns GPU 0, or NULL. */
struct sf_device *check_gpu(struct findings *findings);
void check_rdma(struct findings *findings);
void check_store(struct findings *findings, const char *location, struct sf_device *gpu);
