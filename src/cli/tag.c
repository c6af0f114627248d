/* `stillframe tag`: names a snapshot, or releases a name. */
#include "base/log.h"
#include "cli/cli.h"
#include "restore/nearest.h"
#include "store/tagging.h"
#include "store/tags.h"

static json_t *step_json(int64_t step)
{
    return step < 0 ? json_null() : json_integer(step);
}

/* A step of -1 stands for none. Two snapshots may have one step, so the steps do not show a move.
 */
static sf_status report(const struct arguments *arguments, int64_t step, int64_t previous,
                        bool moved)
{
    const char *tag = arguments->operands[1];
    if (arguments->given & OPTION_JSON)
        return print_json(json_pack("{so so so sb}", "tag", json_text(tag), "step", step_json(step),
                                    "previous_step", step_json(previous), "moved", moved));
    printf("step %" PRId64 " %s the tag ", step < 0 ? previous : step,
           step < 0 ? "no longer has" : "has");
    print_text(stdout, tag);
    if (moved)
        printf(", which %sstep %" PRId64 " had", previous == step ? "another snapshot of " : "",
               previous);
    putchar('\n');
    return SF_OK;
}

static sf_status release(const struct arguments *arguments, struct sf_catalog *catalog)
{
    struct sf_selector selector = {.step = -1, .tag = arguments->operands[1]};
    struct sf_id holder;
    sf_status status = sf_tag_release(catalog, selector.tag, &holder);
    if (status == SF_NOT_FOUND)
        sf_suggest_snapshot(catalog, &selector);
    return status == SF_OK ? report(arguments, -1, holder.step, false) : status;
}

static sf_status set(const struct arguments *arguments, struct sf_selection *selection)
{
    const char *tag = arguments->operands[1];
    struct sf_catalog *catalog = &selection->catalog;
    SF_TRY(sf_selection_make(selection, &arguments->selector));
    SF_TRY(sf_catalog_load_all(catalog));
    struct sf_id id = selection->listed->id;
    struct sf_claim before = sf_tags_claim(catalog, tag);
    if (sf_commit_abandons(selection->newest, id))
        sf_warn("the run has left step %" PRId64 " behind", id.step);
    SF_TRY(sf_tag_set(catalog, tag, id));
    return report(arguments, id.step, before.held ? before.holder.step : -1,
                  before.held && sf_id_order(before.holder, id) != 0);
}

static sf_status run(const struct arguments *arguments, bool *failed)
{
    *failed = false;
    SF_TRY(sf_check_tag(arguments->operands[1]));
    struct sf_selection selection = {.healthy = true};
    sf_status status =
        sf_catalog_open(&selection.catalog, arguments->operands[0], SF_VOLUME_EXISTING);
    if (status == SF_OK)
        status = arguments->given & OPTION_DELETE ? release(arguments, &selection.catalog)
                                                  : set(arguments, &selection);
    sf_selection_close(&selection);
    return status;
}

const struct command tag_command = {
    .name = "tag",
    .operands = "LOCATION NAME",
    .summary = "Name a snapshot, so that it is kept",
    .details = "The name moves from any snapshot that has it. It is safe beside a running job.",
    .least_operands = 2,
    .most_operands = 2,
    .options = OPTION_STEP_TO_TAG | OPTION_DELETE,
    .run_alone = run,
};
