/* Counts the runs that are writing. */
#include "server/writers.h"

#include "base/util.h"
#include "volume/volume.h"

#include <search.h>

struct sf_writing_run {
    char folder[SF_FOLDER_BYTES]; /* first, so that these sort as names do */
    size_t sessions, recent_segments;
};

static int folder_order(const void *a, const void *b)
{
    return strcmp(a, b);
}

void sf_writers_init(struct sf_writers *writers)
{
    *writers = (struct sf_writers){0};
    TAILQ_INIT(&writers->recent);
}

sf_status sf_writers_join(struct sf_writers *writers, const char *folder,
                          struct sf_writing_run **writer)
{
    struct sf_writing_run *fresh = sf_allocate(1, sizeof *fresh);
    SF_CHECK_MEMORY(fresh);
    snprintf(fresh->folder, sizeof fresh->folder, "%s", folder);
    struct sf_writing_run **found = tsearch(fresh, &writers->runs, folder_order);
    if (!found || *found != fresh)
        free(fresh);
    SF_CHECK_MEMORY(found);
    *writer = *found;
    (*writer)->sessions++;
    return SF_OK;
}

void sf_writers_leave(struct sf_writers *writers, struct sf_writing_run *writer)
{
    if (!writer || --writer->sessions > 0)
        return;
    tdelete(writer, &writers->runs, folder_order);
    free(writer);
}

void sf_writing_note(struct sf_writers *writers, struct sf_writing *writing,
                     struct sf_writing_run *writer, double now)
{
    sf_writing_stop(writers, writing);
    writing->writer = writer;
    writing->moved_at = now;
    TAILQ_INSERT_TAIL(&writers->recent, writing, link);
    writers->count += writer->recent_segments++ == 0;
}

void sf_writing_stop(struct sf_writers *writers, struct sf_writing *writing)
{
    if (!writing->writer)
        return;
    TAILQ_REMOVE(&writers->recent, writing, link);
    writers->count -= --writing->writer->recent_segments == 0;
    writing->writer = NULL;
}

uint32_t sf_writers_besides(struct sf_writers *writers, const struct sf_writing_run *asker,
                            double now)
{
    for (struct sf_writing *oldest;
         (oldest = TAILQ_FIRST(&writers->recent)) && now - oldest->moved_at > SF_WRITING_SECONDS;)
        sf_writing_stop(writers, oldest);
    return writers->count - (asker->recent_segments > 0);
}
