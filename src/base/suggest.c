/* Measures how far apart two names are. */
#include "base/suggest.h"

#include "base/util.h"

#include <ctype.h>

enum { MAX_EDITS = 3, LETTERS_FOR_AN_EDIT = 3 };

static bool alike(char a, char b)
{
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* Letters added, dropped, changed or swapped with a neighbour. Case is free. */
static size_t edits_between(const char *a, size_t a_length, const char *b, size_t b_length)
{
    size_t rows[3][SF_MAX_SUGGESTED_BYTES + 1] = {{0}};
    for (size_t i = 0; i <= a_length; i++) {
        size_t *row = rows[i % 3];
        const size_t *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        for (size_t j = 0; j <= b_length; j++) {
            row[j] = i == 0 || j == 0 ? i + j
                                      : sf_min(sf_min(above[j], row[j - 1]) + 1,
                                               above[j - 1] + !alike(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && alike(a[i - 1], b[j - 2]) && alike(a[i - 2], b[j - 1]))
                row[j] = sf_min(row[j], two_above[j - 2] + 1);
        }
    }
    return rows[a_length % 3][b_length];
}

void sf_suggestion_offer(struct sf_suggestion *suggestion, const char *name)
{
    size_t typed_length = strnlen(suggestion->typed, SF_MAX_SUGGESTED_BYTES + 1);
    size_t length = strnlen(name, SF_MAX_SUGGESTED_BYTES + 1);
    size_t longer = sf_max(typed_length, length);
    size_t allowed = sf_min(MAX_EDITS, sf_divide_up(longer, LETTERS_FOR_AN_EDIT));
    if (longer > SF_MAX_SUGGESTED_BYTES || longer - sf_min(typed_length, length) > allowed)
        return;
    size_t distance = edits_between(suggestion->typed, typed_length, name, length);
    if (distance > allowed || distance == longer)
        return;
    /* Ties go by the alphabet, so that the order of a listing does not matter. */
    if (!*suggestion->nearest || distance < suggestion->distance ||
        (distance == suggestion->distance && strcmp(name, suggestion->nearest) < 0)) {
        memcpy(suggestion->nearest, name, length + 1);
        suggestion->distance = distance;
    }
}

struct sf_hint sf_suggestion_hint(const struct sf_suggestion *suggestion, const char *prefix)
{
    struct sf_hint hint = {""};
    if (*suggestion->nearest)
        snprintf(hint.text, sizeof hint.text, " (did you mean %.32s%s?)", prefix,
                 suggestion->nearest);
    return hint;
}
