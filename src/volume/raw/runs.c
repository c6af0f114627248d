/* Finds the runs in a raw drive's table. */
#include "volume/runs.h"

#include "volume/raw/drive.h"
#include "volume/raw/raw.h"

struct finding {
    struct sf_run_search *search;
    const char *folder;
    sf_status status;
};

static void note_file(void *context, const struct sf_stored *stored)
{
    struct finding *finding = context;
    if (finding->status == SF_OK && finding->search->is_of_run(stored->name))
        finding->status =
            sf_runs_add_below(finding->search, finding->folder, stored->folder, stored->bytes);
}

sf_status sf_raw_find_runs(const char *location, struct sf_run_search *search)
{
    struct sf_raw_place place;
    struct sf_volume *drive;
    if (!sf_raw_locate(location, &place))
        return sf_fail(SF_NOT_FOUND, "%s is not a raw drive. Check the path", location);
    SF_TRY(sf_raw_open(place.disk, SF_VOLUME_EXISTING, &drive));
    struct finding finding = {.search = search, .folder = place.folder};
    sf_status status = drive->ops->survey(drive, NULL, note_file, &finding);
    sf_volume_close(drive);
    return status == SF_OK ? finding.status : status;
}
