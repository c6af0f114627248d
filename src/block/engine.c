/* Chooses between io_uring and threads. */
#include "block/engine.h"

#include "base/log.h"

sf_status sf_engine_open(struct sf_engine **engine)
{
    if (sf_engine_open_uring(engine) == SF_OK)
        return SF_OK;
    sf_warn_once("io_uring is not available (%s); using a thread pool. Docker's default seccomp "
                 "profile blocks it",
                 sf_error_message());
    return sf_engine_open_threads(engine);
}

void sf_engine_submit(struct sf_engine *engine, struct sf_file *file, struct sf_io *io)
{
    sf_file_begin(file, io);
    engine->submit(engine, io);
}

const char *sf_engine_describe(const struct sf_engine *engine, bool direct)
{
    if (direct)
        return engine->uring ? "io_uring, direct" : "threads, direct";
    return engine->uring ? "io_uring, buffered" : "threads, buffered";
}
