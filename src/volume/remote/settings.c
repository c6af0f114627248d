/* Reads a client's settings from its location and the environment. */
#include "volume/remote/settings.h"

#include "base/environment.h"

enum { DEFAULT_PATIENCE_SECONDS = 60, MAX_PATIENCE_SECONDS = 86400, SILENCES_IN_PATIENCE = 4 };

bool sf_is_remote(const char *location)
{
    return strncasecmp(location, SF_REMOTE_SCHEME, strlen(SF_REMOTE_SCHEME)) == 0;
}

bool sf_is_whole_server(const char *location)
{
    if (!sf_is_remote(location))
        return false;
    const char *run = strchrnul(location + strlen(SF_REMOTE_SCHEME), '/');
    return !run[strspn(run, "/")];
}

static sf_status read_location(const char *location, bool needs_run,
                               struct sf_remote_settings *settings)
{
    const char *host = location + strlen(SF_REMOTE_SCHEME);
    size_t host_length = strcspn(host, "/");
    SF_TRY(sf_host_parse(host, host_length, &settings->host));
    const char *run = host + host_length + (host[host_length] == '/');
    size_t length = strlen(run);
    while (length > 0 && run[length - 1] == '/')
        length--;
    if (length == 0 && !needs_run)
        return SF_OK;
    char *name = strndup(run, length);
    sf_status status = name ? sf_check_run(name, NULL) : sf_fail_memory();
    if (status == SF_OK)
        memcpy(settings->run, name, length + 1);
    free(name);
    return status;
}

static sf_status read_transport(enum sf_transport *transport)
{
    struct sf_value given = sf_variable("STILLFRAME_TRANSPORT");
    const char *text = given.text;
    if (*transport != SF_TRANSPORT_AUTO || !*text || strcasecmp(text, "auto") == 0)
        return SF_OK;
    *transport = strcasecmp(text, "rdma") == 0 ? SF_TRANSPORT_RDMA : SF_TRANSPORT_TCP;
    if (*transport == SF_TRANSPORT_RDMA || strcasecmp(text, "tcp") == 0)
        return SF_OK;
    return sf_fail(SF_INVALID, "STILLFRAME_TRANSPORT is \"%.100s\". Give rdma, tcp or auto", text);
}

sf_status sf_remote_settings_read_patience(struct sf_remote_settings *settings)
{
    uint64_t patience = DEFAULT_PATIENCE_SECONDS;
    SF_TRY(sf_seconds_from_environment("STILLFRAME_TIMEOUT", SILENCES_IN_PATIENCE,
                                       MAX_PATIENCE_SECONDS, &patience));
    settings->patience_seconds = (double)patience;
    settings->silence_seconds = (double)patience / SILENCES_IN_PATIENCE;
    return SF_OK;
}

sf_status sf_remote_settings_of_environment(enum sf_transport transport,
                                            struct sf_remote_settings *settings)
{
    *settings =
        (struct sf_remote_settings){.transport = transport, .traffic_class = SF_NO_TRAFFIC_CLASS};
    SF_TRY(read_transport(&settings->transport));
    settings->forced_by_user = settings->transport != transport;
    SF_TRY(sf_remote_settings_read_patience(settings));
    SF_TRY(sf_number_from_environment("STILLFRAME_STREAMS", 1, SF_MAX_STREAMS, &settings->streams));
    return sf_number_from_environment("STILLFRAME_TRAFFIC_CLASS", 0, UINT8_MAX,
                                      &settings->traffic_class);
}

sf_status sf_remote_settings_read(const char *location, enum sf_transport transport,
                                  struct sf_remote_settings *settings)
{
    SF_TRY(sf_remote_settings_of_environment(transport, settings));
    SF_TRY(read_location(location, true, settings));
    return sf_key_from_environment(&settings->key);
}

sf_status sf_remote_settings_read_folder(const char *location, struct sf_remote_settings *settings)
{
    SF_TRY(sf_remote_settings_of_environment(SF_TRANSPORT_AUTO, settings));
    SF_TRY(read_location(location, false, settings));
    return sf_key_from_environment(&settings->key);
}
