/* The settings with which a supervisor's memory is opened as a remote volume. */
#include "shm/peer_memory.h"

#include "base/environment.h"
#include "volume/remote/settings.h"

#define KEY_OFFSET (SF_ARENA_BYTES / 2)
/* Nothing waits for a copy or a question, but the next one should not wait long behind it. */
#define BRIEF_SILENCE_SECONDS 5.0
/* DSCP CS1, which networks commonly give to traffic that should yield. */
enum { LOW_PRIORITY_CLASS = 32 };

static sf_status move_key(const struct sf_shm *shm, bool write, struct sf_key *key)
{
    int failure = sf_move_at(shm->file.fd, write, key, sizeof *key, KEY_OFFSET);
    return failure ? sf_fail_errno(failure, "cannot use the memory of `stillframe run`") : SF_OK;
}

sf_status sf_peer_memory_set_key(const struct sf_shm *shm, const struct sf_key *key)
{
    return move_key(shm, true, (struct sf_key *)key);
}

sf_status sf_peer_traffic_class(uint64_t *traffic_class)
{
    *traffic_class = LOW_PRIORITY_CLASS;
    return sf_number_from_environment("STILLFRAME_PEER_TRAFFIC_CLASS", 0, UINT8_MAX, traffic_class);
}

sf_status sf_peer_memory_open(const struct sf_shm *shm, const union sf_address *server,
                              enum sf_peer_use use, struct sf_volume **volume)
{
    struct sf_remote_settings settings;
    SF_TRY(sf_remote_settings_of_environment(
        use == SF_TO_ASK ? SF_TRANSPORT_TCP : SF_TRANSPORT_AUTO, &settings));
    if (use != SF_TO_RESTORE) {
        SF_TRY(sf_peer_traffic_class(&settings.traffic_class));
        settings.in_background = true;
        settings.patience_seconds = settings.silence_seconds = BRIEF_SILENCE_SECONDS;
    }
    snprintf(settings.host.name, sizeof settings.host.name, "%s", sf_address_host(server).text);
    settings.host.port = sf_address_port(server);
    snprintf(settings.run, sizeof settings.run, "memory");
    char name[128];
    snprintf(name, sizeof name, "the memory of the supervisor at %s", sf_address_text(server).text);
    SF_TRY(move_key(shm, false, &settings.key));
    sf_status status = sf_remote_open_with(name, &settings, SF_VOLUME_EXISTING, volume);
    explicit_bzero(&settings.key, sizeof settings.key);
    return sf_in_context(status, "cannot reach %s", name);
}
