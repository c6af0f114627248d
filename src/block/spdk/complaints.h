/* SPDK's and DPDK's logs. Errors join our messages or become warnings; the rest is dropped. */
#pragma once

#include "block/spdk_module.h"

void sf_spdk_take_logs(sf_spdk_warner warn);

/* Whether this thread's complaints are kept for sf_spdk_fail(). Forgets those that were. */
void sf_spdk_collect_complaints(bool collect);

/* Says `what`, and why: in SPDK's words if it had any, or else from `result`, a negative errno. */
void sf_spdk_explain(int result, const char *what);

#define sf_spdk_fail(result, what) (sf_spdk_explain(result, what), (sf_status)SF_IO)
