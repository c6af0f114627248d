/* Keeps to the faster of compressing and not, and tries the other now and then. */
#include "save/compression.h"

#include "base/util.h"

/* A smaller save is not timed, since its commit takes most of its time. */
#define LEAST_TIMED_BYTES (8 * SF_MIB)
/* Compressing takes CPU time from training, so it must win by this much. */
#define LEAST_GAIN 0.03
enum { SNAPSHOTS_BETWEEN_TRIALS = 15 };

bool sf_compression_is_due(const struct sf_compression *self)
{
    if (self->mode != SF_COMPRESS_AUTO)
        return self->mode == SF_COMPRESS_ON;
    if (self->streak >= SNAPSHOTS_BETWEEN_TRIALS)
        return !self->latest;
    return self->seconds_per_byte[true] < self->seconds_per_byte[false] * (1 - LEAST_GAIN);
}

void sf_compression_note(struct sf_compression *self, bool compressed, uint64_t bytes,
                         double seconds)
{
    if (bytes < LEAST_TIMED_BYTES)
        return;
    self->seconds_per_byte[compressed] = seconds / (double)bytes;
    self->streak = compressed == self->latest ? self->streak + 1 : 1;
    self->latest = compressed;
}
