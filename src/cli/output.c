/* Prints text, JSON and reports. */
#include "cli/cli.h"
#include "safetensors/names.h"
#include "store/tags.h"

#include <time.h>

json_t *json_text(const char *text)
{
    if (!text)
        return json_null();
    json_t *json = json_string(text);
    char *ascii = json ? NULL : strdup(text);
    for (char *at = ascii; at && *at; at++)
        if (*at & 0x80)
            *at = '?';
    if (ascii)
        json = json_string(ascii);
    free(ascii);
    return json;
}

void print_text(FILE *stream, const char *text)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        bool c1_control = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0;
        if (c1_control)
            at++;
        if (c1_control || *at < ' ' || *at == 0x7f)
            fprintf(stream, "\\x%02x", *at);
        else
            fputc(*at, stream);
    }
}

void print_names(const char *label, json_t *names)
{
    if (json_object_size(names) == 0)
        return;
    printf("%s: ", label);
    print_text(stdout, sf_format_names(names).text);
    putchar('\n');
}

sf_status print_json(json_t *json)
{
    SF_CHECK_MEMORY(json);
    json_dumpf(json, stdout, JSON_INDENT(2));
    json_decref(json);
    putchar('\n');
    return SF_OK;
}

struct sf_short_text format_time(int64_t time_ms)
{
    struct sf_short_text out = {"-"};
    time_t seconds = time_ms / 1000;
    struct tm parts;
    if (time_ms > 0 && gmtime_r(&seconds, &parts))
        strftime(out.text, sizeof out.text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    return out;
}

static json_t *note_json(const char *note)
{
    return note ? json_loads(note, JSON_DECODE_ANY, NULL) : json_null();
}

/* NULL unless it has several. */
static json_t *other_tags_json(const struct sf_catalog *catalog, const struct sf_listed *listed)
{
    json_t *others = NULL;
    size_t cursor = 0;
    sf_tags_next(catalog, listed, &cursor);
    for (const char *tag; (tag = sf_tags_next(catalog, listed, &cursor));) {
        others = others ? others : json_array();
        json_array_append_new(others, json_text(tag));
    }
    return others;
}

json_t *snapshot_json(const struct sf_catalog *catalog, const struct sf_listed *listed)
{
    struct sf_name_text name;
    struct sf_snapshot_info info = sf_catalog_info(catalog, listed, &name);
    /* clang-format off */
    return json_pack("{sI ss? ss sI sI sI sI sI sI so sI sI so so* sI sb ss so so so}",
                     "step", (json_int_t)info.step,
                     "time", listed->commit ? format_time(info.time_ms).text : NULL,
                     "status", info.status,
                     "bytes", (json_int_t)info.bytes,
                     "stored_bytes", (json_int_t)info.stored_bytes,
                     sf_cause_keys[SF_CHANGED], (json_int_t)info.changed_bytes,
                     sf_cause_keys[SF_SECOND_COPY], (json_int_t)info.second_copy_bytes,
                     sf_cause_keys[SF_REWRITTEN], (json_int_t)info.rewritten_bytes,
                     sf_cause_keys[SF_UNCHANGED], (json_int_t)info.unchanged_bytes,
                     "reason", json_text(info.reason),
                     "tensor_count", (json_int_t)info.tensor_count,
                     "ranks", (json_int_t)info.ranks,
                     "tag", json_text(info.tag),
                     "other_tags", other_tags_json(catalog, listed),
                     "attempt", (json_int_t)info.attempt,
                     "abandoned", (int)info.abandoned,
                     "name", info.name,
                     "problem", json_text(info.problem),
                     "meta", note_json(info.meta),
                     "extra", note_json(info.extra));
    /* clang-format on */
}

bool report_outcome(json_t *report, const struct sf_catalog *catalog,
                    const struct sf_listed *listed, const char *outcome, struct sf_verdict verdict)
{
    if (listed->status == SF_NOT_FOUND)
        return false;
    bool usable = listed->status == SF_OK;
    const char *finding = usable && *verdict.finding ? verdict.finding : NULL;
    if (report) {
        json_t *json = snapshot_json(catalog, listed);
        json_object_set_new(json, "outcome", json_string(usable ? outcome : "failed"));
        json_object_set_new(json, "finding", json_text(finding));
        json_object_set_new(json, "copies_made", json_integer(verdict.repaired));
        json_array_append_new(report, json);
    } else {
        printf("step %" PRId64 ": ", listed->id.step);
        if (usable)
            printf("%s (%s)%s", outcome, sf_format_bytes(listed->commit->bytes).text,
                   finding ? ": " : "");
        else
            fputs(listed->status == SF_DAMAGED ? "damaged: " : "unsupported: ", stdout);
        print_text(stdout, !usable ? listed->problem : finding ? finding : "");
        putchar('\n');
        fflush(stdout);
    }
    return !usable || verdict.health != SF_WHOLE;
}

sf_status finish_report(json_t *report, sf_status status)
{
    if (status == SF_OK && report)
        return print_json(report);
    json_decref(report);
    return status;
}
