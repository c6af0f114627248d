/* "Did you mean": the nearest of the names that exist, to one that does not. */
#pragma once

#include <stddef.h>

/* Longer names are near to nothing. */
enum { SF_MAX_SUGGESTED_BYTES = 255 };

/* Start with only `typed` set. */
struct sf_suggestion {
    const char *typed;
    char nearest[SF_MAX_SUGGESTED_BYTES + 1]; /* "" while none is near */
    size_t distance;
};

void sf_suggestion_offer(struct sf_suggestion *suggestion, const char *name);

struct sf_hint {
    char text[SF_MAX_SUGGESTED_BYTES + 64];
};

/* " (did you mean PREFIX+NEAREST?)", or "" if none is near. */
struct sf_hint sf_suggestion_hint(const struct sf_suggestion *suggestion, const char *prefix);
