/* Walks a catalog from the newest snapshot, past damaged, diverged and abandoned ones. */
#include "restore/selection.h"

#include "base/log.h"
#include "restore/nearest.h"
#include "store/tags.h"
#include "volume/directory/misnamed.h"

enum { MAX_CATCH_UPS = 8, MAX_RELISTS = 1000, STEPS_SHOWN = 8 };

sf_status sf_fail_unselected(const struct sf_catalog *catalog, const struct sf_selector *selector)
{
    sf_error_set("%s has no snapshot", catalog->volume->location);
    if (selector->step >= 0)
        sf_error_append(" of step %" PRId64, selector->step);
    if (selector->tag)
        sf_error_append(" tagged \"%s\"", selector->tag);
    sf_suggest_snapshot(catalog, selector);
    size_t count = catalog->snapshot_count;
    size_t first = count - sf_min(count, STEPS_SHOWN);
    for (size_t i = first; i < count; i++)
        sf_error_append("%s%" PRId64, i == first ? ". Its newest steps are " : ", ",
                        catalog->snapshots[i].id.step);
    sf_error_append(count > 0 ? "; `stillframe ls` shows all" : ". Check the path");
    if (count == 0)
        sf_suggest_run(catalog->volume->location);
    return sf_names_one(selector) ? SF_NOT_FOUND : SF_EMPTY;
}

static void pass_over(struct sf_selection *selection, const struct sf_listed *listed,
                      const char *problem)
{
    sf_warn("passing over step %" PRId64 " of %s, which is damaged: %s", listed->id.step,
            selection->catalog.volume->location, problem);
    sf_error_keep(&selection->first_damage,
                  sf_fail(SF_DAMAGED, "step %" PRId64 " is damaged: %s", listed->id.step, problem));
}

static sf_status open_part(struct sf_selection *selection, const struct sf_listed *listed)
{
    return sf_part_open(selection->catalog.volume, listed->commit,
                        selection->rank % listed->commit->manifest_count, &selection->part);
}

static bool is_by_name(const struct sf_selection *selection)
{
    return sf_names_one(&(struct sf_selector){selection->step, selection->tag});
}

static bool is_candidate(const struct sf_selection *selection, const struct sf_listed *listed)
{
    struct sf_selector selector = {selection->step, listed->commit ? selection->tag : NULL};
    /* Unless asked for by name, a snapshot that the run left behind is no fallback. */
    bool abandoned = !is_by_name(selection) && selection->newest &&
                     sf_commit_abandons(selection->newest, listed->id);
    return !abandoned && sf_is_selected(&selection->catalog, listed, &selector);
}

static bool skips_as_diverged(struct sf_selection *selection, const struct sf_listed *listed)
{
    const char *cause = listed->commit ? listed->commit->diverged : NULL;
    if (!cause || !selection->healthy)
        return false;
    if (is_by_name(selection)) {
        sf_warn("step %" PRId64 " of %s has diverged: %s", listed->id.step,
                selection->catalog.volume->location, cause);
        return false;
    }
    sf_warn("passing over step %" PRId64 " of %s, which has diverged: %s. It loads by its step",
            listed->id.step, selection->catalog.volume->location, cause);
    sf_error_keep(&selection->first_damage,
                  sf_fail(SF_DAMAGED,
                          "step %" PRId64 " has diverged, and loads only by its step: %s",
                          listed->id.step, cause));
    return true;
}

static sf_status nothing_left(const struct sf_selection *selection)
{
    if (sf_error_raise(&selection->first_damage) == SF_OK)
        return sf_fail_unselected(&selection->catalog,
                                  &(struct sf_selector){selection->step, selection->tag});
    sf_error_prefix("cannot load from %s", selection->catalog.volume->location);
    sf_error_append(". No other snapshot can stand in. Run `stillframe verify`, then name an "
                    "intact step, copy one back, or start over with fresh=True");
    return SF_DAMAGED;
}

/* Looks below `end`. SF_PENDING means that a running job pruned the candidate just now. */
static sf_status search(struct sf_selection *selection, size_t end)
{
    struct sf_catalog *catalog = &selection->catalog;
    if (selection->tag)
        SF_TRY(sf_tags_check(catalog, selection->tag));
    SF_TRY(sf_catalog_newest(catalog, &selection->newest));
    while (end-- > 0) {
        struct sf_listed *listed = &catalog->snapshots[end];
        SF_TRY(sf_catalog_load(catalog, listed));
        if (!is_candidate(selection, listed) || skips_as_diverged(selection, listed))
            continue;
        sf_part_close(&selection->part);
        if (listed->status == SF_OK)
            SF_TRY(sf_catalog_blame(catalog, listed, open_part(selection, listed)));
        switch (listed->status) {
        case SF_OK:
            if (selection->tag && sf_commit_abandons(selection->newest, listed->id))
                sf_warn("the tag \"%s\" of %s is on step %" PRId64
                        ", which the run has since left behind",
                        selection->tag, catalog->volume->location, listed->id.step);
            selection->listed = listed;
            return SF_OK;
        case SF_DAMAGED:
            pass_over(selection, listed, listed->problem);
            break;
        case SF_NOT_FOUND:
            return sf_fail(SF_PENDING,
                           "the snapshots of %s go faster than they can be opened. "
                           "Raise keep",
                           catalog->volume->location);
        default:
            return sf_fail(listed->status, "cannot load step %" PRId64 " of %s: %s",
                           listed->id.step, catalog->volume->location, listed->problem);
        }
    }
    return nothing_left(selection);
}

static sf_status choose(struct sf_selection *selection, size_t end)
{
    selection->listed = NULL;
    sf_status status = search(selection, end);
    for (int round = 0; status == SF_PENDING && round < MAX_RELISTS; round++) {
        SF_TRY(sf_catalog_refresh(&selection->catalog));
        status = search(selection, selection->catalog.snapshot_count);
    }
    return status == SF_PENDING ? SF_IO : status;
}

sf_status sf_selection_open(struct sf_selection *selection, const char *location,
                            const struct sf_selector *selector)
{
    *selection = (struct sf_selection){0};
    SF_TRY(sf_catalog_open(&selection->catalog, location, SF_VOLUME_EXISTING));
    return sf_selection_make(selection, selector);
}

sf_status sf_selection_make(struct sf_selection *selection, const struct sf_selector *selector)
{
    return sf_selection_make_below(selection, selector, selection->catalog.snapshot_count);
}

sf_status sf_selection_make_below(struct sf_selection *selection,
                                  const struct sf_selector *selector, size_t end)
{
    selection->step = selector ? selector->step : -1;
    if (selector && selector->tag) {
        SF_TRY(sf_check_tag(selector->tag));
        SF_TRY(sf_copy_text(selector->tag, &selection->tag));
    }
    if (!selection->unwatched)
        SF_TRY(sf_catalog_check_for_losses(&selection->catalog));
    return choose(selection, end);
}

sf_status sf_selection_fall_back(struct sf_selection *selection, const struct sf_error *damage)
{
    if (damage)
        pass_over(selection, selection->listed, damage->message);
    return choose(selection, (size_t)(selection->listed - selection->catalog.snapshots));
}

sf_status sf_selection_catch_up(struct sf_selection *selection)
{
    struct sf_catalog *catalog = &selection->catalog;
    int64_t step = selection->listed->id.step;
    selection->listed = NULL;
    if (++selection->catch_ups > MAX_CATCH_UPS)
        return sf_fail(SF_IO,
                       "the snapshots of %s are pruned faster than they can be read. Raise keep",
                       catalog->volume->location);
    sf_note("step %" PRId64 " of %s was pruned while it was being read", step,
            catalog->volume->location);
    SF_TRY(sf_catalog_refresh(catalog));
    return choose(selection, catalog->snapshot_count);
}

void sf_selection_close(struct sf_selection *selection)
{
    sf_part_close(&selection->part);
    sf_catalog_close(&selection->catalog);
    free(selection->tag);
}
