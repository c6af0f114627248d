/* `stillframe diff`: says which tensors and values differ between two snapshots. */
#include "cli/diff.h"

#include "restore/reader.h"
#include "store/tensor.h"

enum { SHOWN_VALUE_BYTES = 60 };

struct diffing {
    struct side sides[2];
    json_t *differences; /* NULL unless it prints JSON */
    size_t differing, same;
    struct progress_bar bar;
};

static const struct sf_snapshot_info *info_of(const struct side *side)
{
    return sf_reader_contents(side->reader)->info;
}

/* NULL if that side has nothing there. A C program's values may be any bytes. */
static json_t *holding_json(const struct holding *holding)
{
    json_t *value = holding->value;
    if (!holding->stored)
        return !value ? NULL
                      : json_pack("{so sI}", "value",
                                  json_is_string(value) ? json_text(json_string_value(value))
                                                        : json_incref(value),
                                  "rank", (json_int_t)holding->rank);
    const struct sf_tensor *tensor = &holding->stored->tensor;
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        json_array_append_new(shape, json_integer(whole_shape(tensor)[i]));
    return json_pack("{so so sI}", "dtype", json_text(tensor->dtype), "shape", shape, "rank",
                     (json_int_t)holding->rank);
}

/* Fifteen digits give 0.1 and not 0.10000000000000001, so they are used if they lose nothing. */
static char *format_value(const json_t *value)
{
    char *brief = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    json_t *again = brief ? json_loads(brief, JSON_DECODE_ANY, NULL) : NULL;
    bool exact = json_equal(value, again);
    json_decref(again);
    if (exact)
        return brief;
    free(brief);
    return json_dumps(value, JSON_ENCODE_ANY);
}

static void print_holding(const struct holding *holding)
{
    if (holding->stored) {
        struct sf_tensor whole = holding->stored->tensor;
        whole.shape = whole_shape(&whole);
        whole.global_shape = whole.global_offset = NULL;
        print_text(stdout, sf_tensor_format(&whole).text);
        return;
    }
    char *text = format_value(holding->value);
    bool cut = !text || strlen(text) > SHOWN_VALUE_BYTES;
    size_t end = SHOWN_VALUE_BYTES;
    while (text && cut && (text[end] & 0xc0) == 0x80)
        end--;
    if (text && cut)
        text[end] = '\0';
    print_text(stdout, text ? text : "");
    fputs(cut ? "..." : "", stdout);
    free(text);
}

static void print_difference(const char *path, const struct difference *difference)
{
    const struct holding *a = &difference->holdings[0], *b = &difference->holdings[1];
    bool added = strcmp(difference->what, "added") == 0;
    bool removed = strcmp(difference->what, "removed") == 0;
    bool in_data = strcmp(difference->what, "data") == 0;
    bool in_coverage = strcmp(difference->what, "coverage") == 0;
    fputs(added ? "+ " : removed ? "- " : "~ ", stdout);
    print_text(stdout, *path ? path : "(the state)");
    fputs(": ", stdout);
    print_holding(added ? b : a);
    if (in_data || in_coverage) {
        fputs(in_data ? " differs" : " is stored only in part, and in other parts", stdout);
    } else if (!added && !removed) {
        fputs(" -> ", stdout);
        print_holding(b);
    }
    if (a->rank > 0 && a->rank == b->rank)
        printf(" on rank %" PRIu32, a->rank);
    putchar('\n');
}

static sf_status note(struct diffing *self, const char *path, const struct difference *difference)
{
    self->same += !difference->what;
    self->differing += difference->what != NULL;
    if (difference->what && !self->differences) {
        progress_clear(&self->bar);
        print_difference(path, difference);
    }
    if (!difference->what || !self->differences)
        return SF_OK;
    json_t *row = json_pack("{so ss so? so?}", "path", json_text(path), "difference",
                            difference->what, "from", holding_json(&difference->holdings[0]), "to",
                            holding_json(&difference->holdings[1]));
    return json_array_append_new(self->differences, row) == 0 ? SF_OK : sf_fail_memory();
}

static sf_status compare(struct diffing *self)
{
    struct side *from = &self->sides[0], *to = &self->sides[1];
    uint64_t bytes = info_of(from)->bytes;
    struct sf_progress progress = progress_start(&self->bar, "comparing", bytes);
    for (size_t i = 0; i < from->count; i++) {
        const struct entry *entry = &from->entries[i], *other = find_path(to, entry->path);
        struct difference difference = {"removed", {entry->holdings[0]}};
        if (other)
            SF_TRY(compare_entries(self->sides, entry, other, &difference));
        SF_TRY(note(self, entry->path, &difference));
        for (size_t j = 0; progress.advance && j < entry->count; j++)
            if (entry->holdings[j].stored)
                progress.advance(progress.context, entry->holdings[j].stored->span_bytes);
    }
    for (size_t i = 0; i < to->count; i++)
        if (!find_path(from, to->entries[i].path))
            SF_TRY(note(self, to->entries[i].path,
                        &(struct difference){"added", {[1] = to->entries[i].holdings[0]}}));
    return SF_OK;
}

static json_t *side_json(const struct side *side)
{
    return json_pack("{so sI ss sI}", "location", json_text(side->location), "step",
                     (json_int_t)info_of(side)->step, "name", info_of(side)->name, "ranks",
                     (json_int_t)info_of(side)->ranks);
}

static sf_status report(struct diffing *self)
{
    if (self->differences)
        return print_json(json_pack("{so so sO sI sI}", "from", side_json(&self->sides[0]), "to",
                                    side_json(&self->sides[1]), "differences", self->differences,
                                    "same", (json_int_t)self->same, "read_bytes",
                                    (json_int_t)self->sides[0].read_bytes +
                                        (json_int_t)self->sides[1].read_bytes));
    printf("%zu of %zu tensors and values differ\n", self->differing, self->differing + self->same);
    return SF_OK;
}

/* One choice is for both of two runs. In one run, it is compared with the newest. */
static sf_status open_side(const struct arguments *arguments, size_t number, const char *key,
                           struct side *side)
{
    bool two_runs = arguments->operands[1];
    const struct sf_selector *selector =
        number < arguments->choice_count          ? &arguments->choices[number]
        : two_runs && arguments->choice_count > 0 ? &arguments->choices[0]
                                                  : NULL;
    side->location = arguments->operands[two_runs ? number : 0];
    struct sf_reader_options options = {.spare_limit = SF_AUTO, .allow_non_finite = true};
    SF_TRY(sf_reader_open_with(side->location, selector, options, &side->reader));
    /* An answer about an older snapshot would pass for one about the newest. */
    const struct sf_error *damage = &side->reader->selection->first_damage;
    if (sf_error_raise(damage) != SF_OK) {
        sf_error_prefix("cannot compare %s", side->location);
        sf_error_append(". Name an intact step");
        return damage->status;
    }
    return list_entries(side, key);
}

static sf_status diff(const struct arguments *arguments, const char *key, struct diffing *self)
{
    for (size_t i = 0; i < 2; i++)
        SF_TRY(open_side(arguments, i, key, &self->sides[i]));
    if (*key && self->sides[0].count + self->sides[1].count == 0)
        return sf_fail(
            SF_NOT_FOUND,
            "neither snapshot has the key \"%.200s\". `stillframe show` lists the tensors", key);
    if (arguments->given & OPTION_JSON)
        SF_CHECK_MEMORY(self->differences = json_array());
    for (size_t i = 0; !self->differences && i < 2; i++) {
        printf("%s step %" PRId64 " of ", i == 0 ? "---" : "+++", info_of(&self->sides[i])->step);
        print_text(stdout, self->sides[i].location);
        putchar('\n');
    }
    sf_status status = compare(self);
    progress_clear(&self->bar);
    return status == SF_OK ? report(self) : status;
}

static sf_status run(const struct arguments *arguments, bool *differs)
{
    struct diffing self = {0};
    char *key = strdup(arguments->key ? arguments->key : "");
    SF_CHECK_MEMORY(key);
    while (sf_has_suffix(key, "/"))
        key[strlen(key) - 1] = '\0';
    sf_status status = diff(arguments, key, &self);
    *differs = self.differing > 0;
    json_decref(self.differences);
    close_side(&self.sides[0]);
    close_side(&self.sides[1]);
    free(key);
    return status;
}

const struct command diff_command = {
    .name = "diff",
    .operands = "LOCATION [OTHER_LOCATION]",
    .summary = "Say which tensors and values differ between two snapshots",
    .details =
        "Choose them with two of --step and --tag, in order. One choice is compared with the\n"
        "newest, or is for both of two runs. Exits with 0 if they are the same, with 1 if\n"
        "they differ, and with 2 if they cannot be compared.",
    .least_operands = 1,
    .most_operands = 2,
    .options = OPTION_EACH_STEP | OPTION_EACH_TAG | OPTION_ONLY_KEY,
    .fails_as_diff = true,
    .run_alone = run,
};
