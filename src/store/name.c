/* Formats and parses segments' names. */
#include "store/name.h"

#include "base/util.h"

#define STEM "step-%010" PRId64 ".%" PRIu32 "-%" PRIu32 "-%08" PRIx32

/* Of the names that start with a step. */
static const char *const suffixes[] = {
    [SF_KIND_COMMIT] = ".commit",   [SF_KIND_MANIFEST] = ".manifest", [SF_KIND_DATA] = ".data",
    [SF_KIND_RECEIPT] = ".receipt", [SF_KIND_UNTAG] = ".untag",       [SF_KIND_PIN] = ".pin",
    [SF_KIND_TAG] = ".tag"};

struct sf_name_text sf_name_format(const struct sf_name *name)
{
    struct sf_name_text out = {{0}};
    const struct sf_id *id = &name->id;
    switch (name->kind) {
    case SF_KIND_COMMIT:
        snprintf(out.text, sizeof out.text, STEM ".commit", id->step, id->attempt, id->sequence,
                 id->nonce);
        break;
    case SF_KIND_MANIFEST:
    case SF_KIND_RECEIPT:
        snprintf(out.text, sizeof out.text, STEM ".%" PRIu32 "%s", id->step, id->attempt,
                 id->sequence, id->nonce, name->rank, suffixes[name->kind]);
        break;
    case SF_KIND_DATA:
    case SF_KIND_UNTAG:
    case SF_KIND_PIN:
    case SF_KIND_TAG:
        snprintf(out.text, sizeof out.text, STEM ".%" PRIu32 ".%" PRIu32 "%s", id->step,
                 id->attempt, id->sequence, id->nonce, name->rank, name->part,
                 suffixes[name->kind]);
        break;
    case SF_KIND_ATTEMPT:
        snprintf(out.text, sizeof out.text, "attempt-%" PRIu32, id->attempt);
        break;
    case SF_KIND_HOLDER:
        snprintf(out.text, sizeof out.text, "holder-%" PRIu32 "-%08" PRIx32 "-%016" PRIx64,
                 id->attempt, id->nonce, (uint64_t)id->step);
        break;
    case SF_KIND_COMMITTED:
        snprintf(out.text, sizeof out.text, "committed-%" PRIu32, id->attempt);
        break;
    }
    return out;
}

struct sf_name_text sf_name_of(enum sf_kind kind, struct sf_id id)
{
    return sf_name_format(&(struct sf_name){.kind = kind, .id = id});
}

struct sf_name_text sf_name_for_trial(uint64_t random)
{
    return sf_name_of(SF_KIND_DATA, (struct sf_id){.sequence = (uint32_t)(random >> 32),
                                                   .nonce = (uint32_t)random});
}

/* Steps over one separator, and reads the number after it. */
static uint64_t next_number(const char **at, int base)
{
    char *end;
    uint64_t value = strtoull(*at + (**at != '\0'), &end, base);
    *at = end;
    return value;
}

/* Reads loosely, then accepts only a name that formats back to the very same text. */
bool sf_name_parse(const char *text, struct sf_name *name)
{
    *name = (struct sf_name){0};
    const char *at = text + strcspn(text, "-");
    if (text[0] == 's') {
        for (size_t kind = 0; kind < SF_COUNT(suffixes); kind++)
            if (suffixes[kind] && sf_has_suffix(text, suffixes[kind]))
                name->kind = (enum sf_kind)kind;
        name->id.step = (int64_t)(next_number(&at, 10) & INT64_MAX);
        name->id.attempt = (uint32_t)next_number(&at, 10);
        name->id.sequence = (uint32_t)next_number(&at, 10);
        name->id.nonce = (uint32_t)next_number(&at, 16);
        name->rank = (uint32_t)next_number(&at, 10);
        name->part = (uint32_t)next_number(&at, 10);
    } else if (text[0] == 'h') {
        name->kind = SF_KIND_HOLDER;
        name->id.attempt = (uint32_t)next_number(&at, 10);
        name->id.nonce = (uint32_t)next_number(&at, 16);
        name->id.step = (int64_t)(next_number(&at, 16) & INT64_MAX);
    } else {
        name->kind = text[0] == 'a' ? SF_KIND_ATTEMPT : SF_KIND_COMMITTED;
        name->id.attempt = (uint32_t)next_number(&at, 10);
    }
    return strcmp(sf_name_format(name).text, text) == 0;
}

bool sf_name_is(const char *text, enum sf_kind kind)
{
    char whole[SF_SEGMENT_NAME_BYTES];
    snprintf(whole, sizeof whole, "%.*s", (int)strcspn(text, SF_STRIPE_MARKS), text);
    struct sf_name name;
    return sf_name_parse(whole, &name) && name.kind == kind;
}

int sf_id_order(struct sf_id a, struct sf_id b)
{
    return a.attempt != b.attempt     ? SF_COMPARE(a.attempt, b.attempt)
           : a.sequence != b.sequence ? SF_COMPARE(a.sequence, b.sequence)
           : a.nonce != b.nonce       ? SF_COMPARE(a.nonce, b.nonce)
                                      : SF_COMPARE(a.step, b.step);
}

int sf_name_order(const void *a, const void *b)
{
    const struct sf_name *x = a;
    const struct sf_name *y = b;
    int order = sf_id_order(x->id, y->id);
    return order != 0           ? order
           : x->kind != y->kind ? SF_COMPARE(x->kind, y->kind)
           : x->rank != y->rank ? SF_COMPARE(x->rank, y->rank)
                                : SF_COMPARE(x->part, y->part);
}
