/*
 * Which runs are writing. Unsealed segments queue by when they last moved, so keeping the count
 * costs the same however many there are. The caller holds the server's monitor.
 */
#pragma once

#include "base/error.h"

#include <sys/queue.h>

/* For which a segment that was created or written counts. */
#define SF_WRITING_SECONDS 5.0

/* One for all the sessions of a run. */
struct sf_writing_run;

/* An open segment's part in this. Zeroed, it does not count. */
struct sf_writing {
    struct sf_writing_run *writer;
    double moved_at;
    TAILQ_ENTRY(sf_writing) link;
};

struct sf_writers {
    void *runs;                      /* a tsearch() tree */
    TAILQ_HEAD(, sf_writing) recent; /* oldest first */
    uint32_t count;                  /* of the runs among those */
};

void sf_writers_init(struct sf_writers *writers);

/* For a session of the run TENANT/RUN. Leave after its segments have stopped. It takes NULL. */
sf_status sf_writers_join(struct sf_writers *writers, const char *folder,
                          struct sf_writing_run **writer);
void sf_writers_leave(struct sf_writers *writers, struct sf_writing_run *writer);

void sf_writing_note(struct sf_writers *writers, struct sf_writing *writing,
                     struct sf_writing_run *writer, double now);
void sf_writing_stop(struct sf_writers *writers, struct sf_writing *writing);

uint32_t sf_writers_besides(struct sf_writers *writers, const struct sf_writing_run *asker,
                            double now);
