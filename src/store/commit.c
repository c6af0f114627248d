/* Writes and parses a commit's JSON. */
#include "store/commit.h"

#include "base/util.h"
#include "volume/record.h"

#include <jansson.h>

enum { HEX_DIGITS = 16 };

const char *const sf_cause_keys[SF_CAUSES] = {[SF_CHANGED] = "changed_bytes",
                                              [SF_SECOND_COPY] = "second_copy_bytes",
                                              [SF_REWRITTEN] = "rewritten_bytes",
                                              [SF_UNCHANGED] = "unchanged_bytes"};

bool sf_gap_holds(struct sf_gap gap, struct sf_id id)
{
    return id.attempt < gap.before_attempt &&
           (id.attempt == gap.after_attempt ? id.sequence > gap.after_sequence
                                            : id.attempt > gap.after_attempt);
}

struct sf_name sf_commit_file(const struct sf_commit *commit, size_t number)
{
    if (number-- == 0)
        return (struct sf_name){.kind = SF_KIND_COMMIT, .id = commit->id};
    return number < commit->manifest_count ? commit->manifests[number].name
                                           : commit->segments[number - commit->manifest_count];
}

bool sf_commit_abandons(const struct sf_commit *commit, struct sf_id id)
{
    for (size_t i = 0; i < commit->gap_count; i++)
        if (sf_gap_holds(commit->gaps[i], id))
            return true;
    return false;
}

sf_status sf_check_tag(const char *tag)
{
    if (!tag)
        return SF_OK;
    json_t *text = json_string(tag);
    bool valid = text && *tag && strlen(tag) <= SF_MAX_TAG_BYTES;
    json_decref(text);
    for (const unsigned char *at = (const unsigned char *)tag; valid && *at; at++)
        valid = *at >= ' ' && *at != 0x7f;
    return valid ? SF_OK
                 : sf_fail(SF_INVALID,
                           "the tag is not valid. Use 1 to %d bytes of UTF-8 with no control "
                           "characters, such as \"best\"",
                           SF_MAX_TAG_BYTES);
}

sf_status sf_check_note(const char *what, const char *json)
{
    if (!json)
        return SF_OK;
    if (strlen(json) > SF_MAX_NOTE_BYTES)
        return sf_fail(SF_INVALID, "%s is larger than the limit of %d MiB. Put it in the state",
                       what, SF_MAX_NOTE_BYTES >> 20);
    /* Inside an array, so that the parser's depth limit is met as it will be in the commit. */
    char *nested;
    if (asprintf(&nested, "[%s]", json) < 0)
        return sf_fail_memory();
    json_error_t error = {.text = "expected one value"};
    json_t *value = json_loads(nested, 0, &error);
    bool valid = json_array_size(value) == 1;
    json_decref(value);
    free(nested);
    return valid ? SF_OK
                 : sf_fail(SF_INVALID, "%s is not valid JSON (%s). Pass JSON or NULL", what,
                           value ? "expected one value" : error.text);
}

/* These return NULL once anything fails, and json_pack() passes that on. */
static json_t *append(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

static json_t *note_to_json(const char *note)
{
    return note ? json_loads(note, JSON_DECODE_ANY, NULL) : json_null();
}

/* A tensor's name may be any bytes, or be cut short within a letter. */
static json_t *text_to_json(const char *text)
{
    if (!text)
        return NULL;
    json_t *json = json_string(text);
    return json ? json : json_string("a tensor holds non-finite values");
}

static json_t *policy_to_json(const struct sf_commit *commit)
{
    if (!commit->has_policy)
        return json_null();
    return json_pack("{so sI}", "keep",
                     commit->keep == SF_AUTO
                         ? json_string("auto")
                         : json_integer((json_int_t)sf_min(commit->keep, INT64_MAX)),
                     "keep_every", (json_int_t)sf_min(commit->keep_every, INT64_MAX));
}

static json_t *to_json(const struct sf_commit *commit)
{
    json_t *gaps = json_array();
    json_t *manifests = json_array();
    json_t *segments = json_array();
    for (size_t i = 0; i < commit->gap_count; i++) {
        const struct sf_gap *gap = &commit->gaps[i];
        gaps = append(gaps,
                      json_pack("[III]", (json_int_t)gap->after_attempt,
                                (json_int_t)gap->after_sequence, (json_int_t)gap->before_attempt));
    }
    for (size_t i = 0; i < commit->manifest_count; i++) {
        const struct sf_manifest_link *link = &commit->manifests[i];
        json_t *digest =
            json_sprintf("%016" PRIx64 "%016" PRIx64, link->digest.high, link->digest.low);
        manifests = append(manifests, json_pack("{ss so}", "name", sf_name_format(&link->name).text,
                                                "digest", digest));
    }
    for (size_t i = 0; i < commit->segment_count; i++)
        segments = append(segments, json_string(sf_name_format(&commit->segments[i]).text));

    /* clang-format off */
    return json_pack("{ss so sI sI so sb sI sI sI ss* ss? ss? so* so so so so so}",
                     "name", sf_name_of(SF_KIND_COMMIT, commit->id).text,
                     "run", json_sprintf("%016" PRIx64, commit->run),
                     "time_ms", (json_int_t)commit->time_ms,
                     "began_ms", (json_int_t)commit->began_ms,
                     "retention", policy_to_json(commit),
                     "heeds_tag_records", (int)commit->heeds_tag_records,
                     "tensors", (json_int_t)commit->tensor_count,
                     "bytes", (json_int_t)commit->bytes,
                     "stored_bytes", (json_int_t)commit->stored_bytes,
                     "reason", commit->reason,
                     "tag", commit->tag,
                     "resumed_from", commit->resumed_from,
                     "diverged", text_to_json(commit->diverged),
                     "gaps", gaps,
                     "manifests", manifests,
                     "segments", segments,
                     "meta", note_to_json(commit->meta),
                     "extra", note_to_json(commit->extra));
    /* clang-format on */
}

char *sf_commit_format(const struct sf_commit *commit)
{
    json_t *json = to_json(commit);
    bool whole = json;
    for (size_t i = 0; whole && i < SF_CAUSES; i++)
        whole = json_object_set_new(json, sf_cause_keys[i],
                                    json_integer((json_int_t)commit->bytes_by_cause[i])) == 0;
    char *text = whole ? json_dumps(json, JSON_COMPACT) : NULL;
    json_decref(json);
    return text;
}

sf_status sf_commit_write(struct sf_volume *volume, const struct sf_commit *commit)
{
    char *text = sf_commit_format(commit);
    SF_CHECK_MEMORY(text);
    sf_status status =
        strlen(text) > SF_MAX_COMMIT_BYTES
            ? sf_fail(SF_INVALID, "the commit is too large. Keep less in meta and extra")
            : sf_record_write(volume, sf_name_of(SF_KIND_COMMIT, commit->id).text, text,
                              strlen(text));
    free(text);
    return status;
}

static bool is_hex(const char *text, size_t digits)
{
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

static uint64_t from_hex(const char *text)
{
    char digits[HEX_DIGITS + 1] = {0};
    memcpy(digits, text, HEX_DIGITS);
    return strtoull(digits, NULL, 16);
}

static bool parse_link(const char *text, enum sf_kind kind, struct sf_id latest,
                       struct sf_name *name)
{
    return text && sf_name_parse(text, name) && name->kind == kind &&
           sf_id_order(name->id, latest) <= 0;
}

static bool parse_lists(struct sf_commit *commit, json_t *gaps, json_t *manifests, json_t *segments)
{
    for (size_t i = 0; i < commit->gap_count; i++) {
        json_int_t attempt, sequence, before;
        if (json_unpack(json_array_get(gaps, i), "[III]", &attempt, &sequence, &before) != 0 ||
            (uint64_t)(attempt | sequence | before) > UINT32_MAX || before > commit->id.attempt)
            return false;
        commit->gaps[i] = (struct sf_gap){(uint32_t)attempt, (uint32_t)sequence, (uint32_t)before};
    }
    for (size_t i = 0; i < commit->manifest_count; i++) {
        const char *name, *digest;
        if (json_unpack(json_array_get(manifests, i), "{ss ss}", "name", &name, "digest",
                        &digest) != 0 ||
            !parse_link(name, SF_KIND_MANIFEST, commit->id, &commit->manifests[i].name) ||
            !is_hex(digest, 2 * (size_t)HEX_DIGITS))
            return false;
        /* A reader holds each one that is named, so one manifest must not pass for thousands. */
        if (i > 0 && commit->manifests[i].name.rank <= commit->manifests[i - 1].name.rank)
            return false;
        commit->manifests[i].digest =
            (struct sf_digest){.high = from_hex(digest), .low = from_hex(digest + HEX_DIGITS)};
    }
    for (size_t i = 0; i < commit->segment_count; i++)
        if (!parse_link(json_string_value(json_array_get(segments, i)), SF_KIND_DATA, commit->id,
                        &commit->segments[i]))
            return false;
    return commit->manifest_count > 0;
}

static bool copy_text(const json_t *value, char **text)
{
    return !json_is_string(value) || (*text = strdup(json_string_value(value))) != NULL;
}

static bool copy_note(const json_t *value, char **note)
{
    return json_is_null(value) ||
           (*note = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY)) != NULL;
}

/* One that is absent, or makes no sense, is unknown. */
static void policy_from_json(json_t *json, struct sf_commit *commit)
{
    json_t *keep;
    json_int_t keep_every;
    commit->has_policy =
        json_unpack(json, "{so sI}", "keep", &keep, "keep_every", &keep_every) == 0 &&
        (keep_every | json_integer_value(keep)) >= 0;
    if (!commit->has_policy)
        return;
    commit->keep = json_is_string(keep) ? SF_AUTO : (uint64_t)json_integer_value(keep);
    commit->keep_every = (uint64_t)keep_every;
}

static sf_status from_json(json_t *json, const char *name, struct sf_commit *commit)
{
    const char *stored_name, *run;
    json_int_t time_ms, tensors, bytes, stored_bytes;
    json_t *tag, *resumed_from, *gaps, *manifests, *segments, *meta, *extra;
    /* clang-format off */
    bool valid = json_unpack(json, "{ss ss sI sI sI sI so so so so so so so}",
                             "name", &stored_name, "run", &run, "time_ms", &time_ms,
                             "tensors", &tensors, "bytes", &bytes, "stored_bytes", &stored_bytes,
                             "tag", &tag, "resumed_from", &resumed_from, "gaps", &gaps,
                             "manifests", &manifests, "segments", &segments,
                             "meta", &meta, "extra", &extra) == 0;
    /* clang-format on */
    if (!valid || !is_hex(run, HEX_DIGITS) || (tensors | bytes | stored_bytes) < 0 ||
        sf_check_tag(json_string_value(tag)) != SF_OK)
        return sf_fail(SF_DAMAGED, "%s is not a commit", name);
    if (strcmp(stored_name, name) != 0)
        return sf_fail(SF_DAMAGED, "%s was renamed or overwritten", name);

    commit->run = from_hex(run);
    commit->time_ms = time_ms;
    commit->began_ms = json_integer_value(json_object_get(json, "began_ms"));
    policy_from_json(json_object_get(json, "retention"), commit);
    commit->heeds_tag_records = json_is_true(json_object_get(json, "heeds_tag_records"));
    commit->tensor_count = (uint64_t)tensors;
    commit->bytes = (uint64_t)bytes;
    commit->stored_bytes = (uint64_t)stored_bytes;
    for (size_t i = 0; i < SF_CAUSES; i++)
        commit->bytes_by_cause[i] = sf_min(
            (uint64_t)json_integer_value(json_object_get(json, sf_cause_keys[i])), commit->bytes);
    commit->gap_count = json_array_size(gaps);
    commit->manifest_count = json_array_size(manifests);
    commit->segment_count = json_array_size(segments);
    commit->gaps = sf_allocate(commit->gap_count, sizeof *commit->gaps);
    commit->manifests = sf_allocate(commit->manifest_count, sizeof *commit->manifests);
    commit->segments = sf_allocate(commit->segment_count, sizeof *commit->segments);
    if (!commit->gaps || !commit->manifests || !commit->segments || !copy_text(tag, &commit->tag) ||
        !copy_text(resumed_from, &commit->resumed_from) ||
        !copy_text(json_object_get(json, "reason"), &commit->reason) ||
        !copy_text(json_object_get(json, "diverged"), &commit->diverged) ||
        !copy_note(meta, &commit->meta) || !copy_note(extra, &commit->extra))
        return sf_fail_memory();
    return parse_lists(commit, gaps, manifests, segments)
               ? SF_OK
               : sf_fail(SF_DAMAGED, "%s is not a commit", name);
}

static sf_status parse(const char *text, size_t size, struct sf_id id, struct sf_commit **commit)
{
    struct sf_name_text name = sf_name_of(SF_KIND_COMMIT, id);
    json_t *json = json_loadb(text, size, 0, NULL);
    struct sf_commit *parsed = sf_allocate(1, sizeof *parsed);
    if (parsed)
        parsed->id = id;
    sf_status status = parsed ? from_json(json, name.text, parsed) : sf_fail_memory();
    json_decref(json);
    if (status == SF_OK)
        *commit = parsed;
    else
        sf_commit_free(parsed);
    return status;
}

sf_status sf_commit_parse(const char *text, struct sf_id id, struct sf_commit **commit)
{
    return parse(text, strlen(text), id, commit);
}

sf_status sf_commit_read(struct sf_volume *volume, struct sf_id id, struct sf_commit **commit)
{
    uint8_t *text;
    size_t size;
    SF_TRY(sf_record_read(volume, sf_name_of(SF_KIND_COMMIT, id).text, SF_MAX_COMMIT_BYTES, &text,
                          &size));
    sf_status status = parse((const char *)text, size, id, commit);
    free(text);
    return status;
}

void sf_commit_free(struct sf_commit *commit)
{
    if (!commit)
        return;
    free(commit->reason);
    free(commit->tag);
    free(commit->meta);
    free(commit->extra);
    free(commit->resumed_from);
    free(commit->diverged);
    free(commit->gaps);
    free(commit->manifests);
    free(commit->segments);
    free(commit);
}
