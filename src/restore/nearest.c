/* Suggests the step or the tag that was probably meant. */
#include "restore/nearest.h"

#include "base/suggest.h"
#include "store/tags.h"

enum { TAGS_SHOWN = 8 };

static void suggest_steps(const struct sf_catalog *catalog, int64_t wanted)
{
    int64_t below = -1, above = -1;
    for (size_t i = 0; i < catalog->snapshot_count; i++) {
        int64_t step = catalog->snapshots[i].id.step;
        if (step == wanted)
            return;
        if (step < wanted && step > below)
            below = step;
        if (step > wanted && (above < 0 || step < above))
            above = step;
    }
    if (below >= 0 && above >= 0)
        sf_error_append(" (did you mean %" PRId64 " or %" PRId64 "?)", below, above);
    else if (below >= 0 || above >= 0)
        sf_error_append(" (did you mean %" PRId64 "?)", below >= 0 ? below : above);
}

static void suggest_tags(const struct sf_catalog *catalog, const char *wanted)
{
    struct sf_suggestion suggestion = {.typed = wanted};
    const char *tags[TAGS_SHOWN];
    int64_t steps[TAGS_SHOWN];
    size_t count = 0;
    for (size_t i = catalog->snapshot_count; i-- > 0;) {
        const struct sf_listed *listed = &catalog->snapshots[i];
        size_t cursor = 0;
        for (const char *tag; (tag = sf_tags_next(catalog, listed, &cursor));) {
            sf_suggestion_offer(&suggestion, tag);
            if (count == TAGS_SHOWN)
                continue;
            tags[count] = tag;
            steps[count++] = listed->id.step;
        }
    }
    if (strcmp(suggestion.nearest, wanted) != 0)
        sf_error_append("%s", sf_suggestion_hint(&suggestion, "").text);
    for (size_t i = 0; i < count; i++)
        sf_error_append("%s\"%s\" on step %" PRId64, i == 0 ? ". It has " : ", ", tags[i],
                        steps[i]);
}

void sf_suggest_snapshot(const struct sf_catalog *catalog, const struct sf_selector *selector)
{
    if (selector->tag)
        suggest_tags(catalog, selector->tag);
    else if (selector->step >= 0)
        suggest_steps(catalog, selector->step);
}
