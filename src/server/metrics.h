/* What a server counts. */
#pragma once

#include <stdatomic.h>

enum sf_trouble {
    SF_TROUBLE_KEY,
    SF_TROUBLE_TOKEN,
    SF_TROUBLE_PROTOCOL,
    SF_TROUBLE_CONNECTION,
    SF_TROUBLE_DIGEST,
    SF_TROUBLE_RDMA,
    SF_TROUBLE_READ_ONLY,
    SF_TROUBLE_SPACE,
    SF_TROUBLE_DRIVE,
    SF_TROUBLE_OVERLOAD,
    SF_TROUBLES
};

enum sf_timed { SF_TIMED_WRITE, SF_TIMED_READ, SF_TIMED_SEAL, SF_TIMED_SLOT_WAIT, SF_TIMED_KINDS };
enum { SF_LATENCY_BUCKETS = 12 };

struct sf_metrics {
    atomic_uint_fast64_t troubles[SF_TROUBLES];
    atomic_uint_fast64_t scrubs, scrubbed_bytes, copies_made, files_short, files_broken;
    struct sf_latencies {
        atomic_uint_fast64_t counts[SF_LATENCY_BUCKETS], sum_us;
    } latencies[SF_TIMED_KINDS];
};

void sf_metrics_time(struct sf_metrics *metrics, enum sf_timed timed, double started_at);
