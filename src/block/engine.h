/* An engine runs file I/O in the background. */
#pragma once

#include "block/file.h"

struct sf_engine {
    /* Leads to io->done(). The submitting thread must live until then. */
    void (*submit)(struct sf_engine *engine, struct sf_io *io);
    /* All I/O must be done first. */
    void (*destroy)(struct sf_engine *engine);
    bool uring;
};

/* io_uring, or else threads with a warning. */
sf_status sf_engine_open(struct sf_engine **engine);
sf_status sf_engine_open_uring(struct sf_engine **engine);
sf_status sf_engine_open_threads(struct sf_engine **engine);

void sf_engine_submit(struct sf_engine *engine, struct sf_file *file, struct sf_io *io);

/* Such as "io_uring, direct". */
const char *sf_engine_describe(const struct sf_engine *engine, bool direct);
