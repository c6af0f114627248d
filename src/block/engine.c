#include "volume/engine.h"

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
