/* Warnings. They queue for a binding to collect, so that no library thread ever calls into one. */
#pragma once

#include "base/error.h"

#include <stdatomic.h>

void sf_warn(const char *format, ...) SF_PRINTF(1);

/* For what is worth knowing and needs no action. */
void sf_note(const char *format, ...) SF_PRINTF(1);

#define sf_warn_once(...)                                                                          \
    do {                                                                                           \
        static atomic_flag warned_ = ATOMIC_FLAG_INIT;                                             \
        if (!atomic_flag_test_and_set(&warned_))                                                   \
            sf_warn(__VA_ARGS__);                                                                  \
    } while (0)
