/* Counts how long the store has been away, warns of it, and fails at the limit. */
#include "save/outage.h"

#include "base/log.h"
#include "base/system.h"
#include "volume/remote/remote.h"

#define WARNING_SECONDS 60.0

static double seconds_left(const struct sf_outage *outage)
{
    return outage->since + outage->limit_seconds - sf_now_seconds();
}

static bool is_mounted(const struct sf_volume *volume)
{
    return !strstr(volume->location, SF_REMOTE_SCHEME) && !volume->in_bucket;
}

static void say_limit_is_reached(const struct sf_outage *outage)
{
    sf_error_append(". Nothing could be saved for %.0f s, and outage_seconds is %.0f",
                    sf_now_seconds() - outage->since, outage->limit_seconds);
}

bool sf_outage_allows_drop(struct sf_outage *outage, const struct sf_volume *volume, int64_t step,
                           double called_at)
{
    if (outage->since == 0)
        outage->since = called_at;
    if (seconds_left(outage) <= 0) {
        say_limit_is_reached(outage);
        return false;
    }
    outage->warned_at = sf_now_seconds();
    sf_warn("dropped the snapshot of step %" PRId64
            " for %s: %s. Training goes on for up to %.0f s more, and it is retaken %s",
            step, volume->location, sf_error_message(), seconds_left(outage),
            is_mounted(volume) ? "at the next step, if the mount answers"
                               : "once the server answers");
    return true;
}

sf_status sf_outage_probe(struct sf_outage *outage, struct sf_volume *volume)
{
    if (volume->ops->answers(volume))
        return SF_OK;
    sf_error_prefix("cannot reach %s", volume->location);
    if (seconds_left(outage) <= 0) {
        say_limit_is_reached(outage);
        sf_error_append(". Bring the %s back, and resume from its newest snapshot",
                        is_mounted(volume) ? "mount" : "server");
        return SF_UNREACHABLE;
    }
    if (sf_now_seconds() - outage->warned_at >= WARNING_SECONDS) {
        outage->warned_at = sf_now_seconds();
        sf_warn("%s. Training goes on, unsaved, for up to %.0f s more", sf_error_message(),
                seconds_left(outage));
    }
    return SF_PENDING;
}
