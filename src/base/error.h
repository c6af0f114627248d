/* Failures: a status, and a message in thread-local storage that gains context at each level. */
#pragma once

#include "base/libc.h"
#include "stillframe.h"

#define SF_PRINTF(position) __attribute__((format(printf, position, (position) + 1)))

#define SF_TRY(call)                                                                               \
    do {                                                                                           \
        sf_status tried_ = (call);                                                                 \
        if (tried_ != SF_OK)                                                                       \
            return tried_;                                                                         \
    } while (0)

enum { SF_MESSAGE_BYTES = 4096 };

void sf_error_set(const char *format, ...) SF_PRINTF(1);
void sf_error_prefix(const char *format, ...) SF_PRINTF(1);
void sf_error_append(const char *format, ...) SF_PRINTF(1);
/* The error's words and its remedy, for the caller to put what failed in front. */
sf_status sf_error_set_cause(int number);
sf_status sf_error_set_errno(int number, const char *format, ...) SF_PRINTF(2);

static inline sf_status sf_never_ok(sf_status status)
{
    return status == SF_OK ? SF_IO : status;
}

/* Macros, so that static analysis sees which status comes back. */
#define sf_fail(status, ...) (sf_error_set(__VA_ARGS__), (sf_status)(status))
#define sf_fail_errno(number, ...) sf_never_ok(sf_error_set_errno(number, __VA_ARGS__))
#define sf_fail_memory() sf_fail(SF_NO_MEMORY, "out of host memory. Free some, or raise the limit")

/* Gives `status` back. If it is a failure, the text goes in front of its message first. */
#define sf_in_context(status, ...)                                                                 \
    ((status) == SF_OK ? SF_OK : (sf_error_prefix(__VA_ARGS__), (status)))

/* Returns that failure unless the allocation, or the condition that stands for it, succeeded. */
#define SF_CHECK_MEMORY(allocated) SF_TRY((allocated) ? SF_OK : sf_fail_memory())

/* A failure on its way from one thread to another. */
struct sf_error {
    sf_status status;
    char message[SF_MESSAGE_BYTES];
};

/* Keeps this thread's failure, unless `status` is SF_OK or an earlier one is kept. */
void sf_error_keep(struct sf_error *error, sf_status status);

/* Makes the kept failure, if any, this thread's. */
sf_status sf_error_raise(const struct sf_error *error);
