/* Where cores are idle, keeps to the faster of compressing and not, and tries the other at times.
 */
#include "save/compression.h"

#include "save/packer.h"

/* A smaller save is not timed, since its commit takes most of its time. */
#define LEAST_TIMED_BYTES (8 * SF_MIB)
/* A quicker one has too little to gain, and the kernel counts idle time in hundredths. */
#define LEAST_SECONDS 0.1
/* Compressing takes CPU time, so it must save this share of both the time and the bytes. */
#define LEAST_GAIN 0.03
/* What a slow core packs. It unpacks faster. */
#define CORE_BYTES_PER_SECOND 1e9
/*
 * So many times the cores that packing takes must be idle. That leaves training its own, and lets a
 * restore keep up with a store that reads faster than it writes.
 */
#define HEADROOM 3.0
enum { SNAPSHOTS_BETWEEN_TRIALS = 15 };

bool sf_compression_is_due(const struct sf_compression *self, bool by_gpudirect)
{
    if (self->mode != SF_COMPRESS_AUTO)
        return self->mode == SF_COMPRESS_ON;
    if (by_gpudirect || !self->affordable)
        return false;
    if (self->streak >= SNAPSHOTS_BETWEEN_TRIALS)
        return !self->latest;
    return self->seconds_per_byte[true] == 0 ||
           (self->shrinks &&
            self->seconds_per_byte[true] < self->seconds_per_byte[false] * (1 - LEAST_GAIN));
}

static bool is_affordable(const struct sf_data_written *written)
{
    if (written->seconds < LEAST_SECONDS)
        return false;
    double needed = (double)written->bytes / written->seconds / CORE_BYTES_PER_SECOND;
    double free = written->idle_cores + (written->compressed ? needed : 0);
    return free >= 1 && needed * HEADROOM <= sf_earlier(free, SF_MAX_PACKERS);
}

void sf_compression_note(struct sf_compression *self, struct sf_data_written written)
{
    if (written.bytes < LEAST_TIMED_BYTES)
        return;
    /* The first waits for staging memory, which makes the store look slow. */
    if (!self->warm) {
        self->warm = true;
        return;
    }
    self->affordable = is_affordable(&written);
    if (written.compressed)
        self->shrinks = (double)written.stored_bytes < (double)written.bytes * (1 - LEAST_GAIN);
    self->seconds_per_byte[written.compressed] = written.seconds / (double)written.bytes;
    self->streak = written.compressed == self->latest ? self->streak + 1 : 1;
    self->latest = written.compressed;
}
