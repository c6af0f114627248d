/* Asks a server for the runs of the key's tenant. */
#include "volume/runs.h"

#include "volume/remote/client.h"

static sf_status ask(struct sf_remote *remote, struct sf_encoder *listing)
{
    SF_TRY(sf_session_reach(remote, &remote->welcome.address));
    struct sf_encoder out = sf_frame_begin(SF_FRAME_RUNS);
    sf_put_u32(&out, (uint32_t)(remote->settings.silence_seconds * 1000));
    SF_TRY(sf_frame_send(&remote->control, &out));
    sf_status status = sf_session_collect(remote, listing);
    /* The key was accepted, so it is the request that an older server refuses. */
    if (status == SF_DENIED)
        sf_error_append(". If the server is older than this client, upgrade it, or name one run");
    return status;
}

static sf_status take_runs(struct sf_decoder in, const char *folder, struct sf_run_search *search)
{
    while (in.left > 0) {
        const char *run = sf_get_text(&in, SF_MAX_RUN_BYTES);
        uint64_t bytes = sf_get_u64(&in);
        if (in.failed || sf_check_run(run, NULL) != SF_OK)
            return sf_fail(SF_IO, "the server's listing is malformed. Check its version");
        SF_TRY(sf_runs_add_below(search, folder, run, bytes));
    }
    return SF_OK;
}

sf_status sf_remote_find_runs(const char *location, struct sf_run_search *search)
{
    struct sf_remote *remote = sf_allocate(1, sizeof *remote);
    SF_CHECK_MEMORY(remote);
    struct sf_encoder listing = {0};
    sf_status status = sf_remote_settings_read_folder(location, &remote->settings);
    if (status == SF_OK)
        status = ask(remote, &listing);
    if (status == SF_OK)
        status = take_runs((struct sf_decoder){.at = listing.data, .left = listing.size},
                           remote->settings.run, search);
    sf_channel_close(&remote->control);
    explicit_bzero(&remote->settings.key, sizeof remote->settings.key);
    free(remote);
    free(listing.data);
    return sf_remote_explain(location, status);
}
