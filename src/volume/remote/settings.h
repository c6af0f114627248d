/* What a client is told by its location and its environment. */
#pragma once

#include "net/key.h"
#include "net/wire.h"
#include "volume/remote/remote.h"

struct sf_remote_settings {
    struct sf_host host;
    char run[SF_MAX_RUN_BYTES + 1];
    struct sf_key key;
    enum sf_transport transport;
    bool forced_by_user;
    double patience_seconds; /* that an operation keeps trying */
    double silence_seconds;  /* after which a connection counts as dead */
    uint64_t streams;        /* or 0: enough for the routes */
    uint64_t traffic_class;  /* or SF_NO_TRAFFIC_CLASS: the server's */
    bool in_background; /* TCP has the traffic class too, and the caller reports what happens */
};

/* Sets only the two times. */
sf_status sf_remote_settings_read_patience(struct sf_remote_settings *settings);

/* All but the host, the run and the key. */
sf_status sf_remote_settings_of_environment(enum sf_transport transport,
                                            struct sf_remote_settings *settings);

sf_status sf_remote_settings_read(const char *location, enum sf_transport transport,
                                  struct sf_remote_settings *settings);

/* The same for a folder of runs, whose name may be empty. */
sf_status sf_remote_settings_read_folder(const char *location, struct sf_remote_settings *settings);

/* Gives `status` back, and names the location in a failure. */
sf_status sf_remote_explain(const char *location, sf_status status);

/* Like sf_remote_open(). Messages call the volume `name`. */
sf_status sf_remote_open_with(const char *name, const struct sf_remote_settings *settings,
                              enum sf_volume_mode mode, struct sf_volume **volume);
