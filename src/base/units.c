/* Sizes and durations, as people type them. */
#include "base/util.h"

#include <ctype.h>

static const char *skip_spaces(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

/* Exact, and the same in every locale. */
struct decimal {
    uint64_t digits, scale;
};

/* Digits with at most one point. Returns what follows them and any spaces, or NULL. */
static const char *read_decimal(const char *text, struct decimal *number)
{
    *number = (struct decimal){0, 1};
    bool point = false, any = false;
    for (; isdigit((unsigned char)*text) || (*text == '.' && !point); text++) {
        if (*text == '.') {
            point = true;
            continue;
        }
        any = true;
        if (number->digits > INT64_MAX / 10 || number->scale > INT64_MAX / 10)
            return NULL;
        number->digits = number->digits * 10 + (uint64_t)(*text - '0');
        number->scale *= point ? 10 : 1;
    }
    return any ? skip_spaces(text) : NULL;
}

static size_t word_length(const char *text)
{
    size_t length = 0;
    while (isalpha((unsigned char)text[length]))
        length++;
    return length;
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && strncasecmp(text, word, length) == 0;
}

/* 0 if it is none. */
static uint64_t size_unit(const char *text, size_t length)
{
    static const char prefixes[] = "KMGTP";
    if (length == 0 || is_word(text, length, "B") || is_word(text, length, "bytes"))
        return 1;
    const char *prefix = strchr(prefixes, toupper((unsigned char)*text));
    uint64_t base =
        is_word(text + 1, length - 1, "B") ? 1000
        : length == 1 || is_word(text + 1, length - 1, "iB") || is_word(text + 1, length - 1, "i")
            ? 1024
            : 0;
    uint64_t unit = prefix ? base : 0;
    for (const char *at = prefixes; prefix && at < prefix; at++)
        unit *= base;
    return unit;
}

bool sf_parse_bytes(const char *text, uint64_t *bytes)
{
    struct decimal number;
    const char *word = read_decimal(skip_spaces(text), &number);
    size_t length = word ? word_length(word) : 0;
    uint64_t unit = word && !*skip_spaces(word + length) ? size_unit(word, length) : 0;
    /* "1.000" is a thousand to many, and no size has a part of a byte. */
    if (unit == 0 || (unit == 1 && number.scale > 1))
        return false;
    __extension__ unsigned __int128 product =
        (unsigned __int128)number.digits * unit / number.scale;
    *bytes = (uint64_t)product;
    return product <= INT64_MAX;
}

/* 0 if it is none. */
static double duration_unit(const char *text, size_t length)
{
    static const struct {
        double seconds;
        const char *names[5];
    } units[] = {{0.001, {"ms"}},
                 {1, {"s", "sec", "secs", "second", "seconds"}},
                 {60, {"m", "min", "mins", "minute", "minutes"}},
                 {3600, {"h", "hr", "hrs", "hour", "hours"}},
                 {86400, {"d", "day", "days"}},
                 {604800, {"w", "week", "weeks"}}};
    for (size_t i = 0; i < SF_COUNT(units); i++)
        for (size_t j = 0; j < SF_COUNT(units[i].names) && units[i].names[j]; j++)
            if (is_word(text, length, units[i].names[j]))
                return units[i].seconds;
    return 0;
}

/* Slurm's [DAYS-]HH:MM:SS. With one colon, nobody can tell hours from minutes. */
static bool parse_clock(const char *text, double *seconds)
{
    static const double units[] = {86400, 3600, 60, 1};
    size_t first = strchr(text, '-') ? 0 : 1;
    for (size_t i = first; i < SF_COUNT(units); i++) {
        struct decimal number;
        text = read_decimal(text, &number);
        if (!text || number.scale > 1 || (i > 1 && number.digits >= 60) || *text++ != "-::"[i])
            return false;
        *seconds += units[i] * (double)number.digits;
    }
    return true;
}

bool sf_parse_duration(const char *text, double *seconds)
{
    *seconds = 0;
    text = skip_spaces(text);
    if (strchr(text, ':'))
        return parse_clock(text, seconds);
    do {
        struct decimal number;
        const char *word = read_decimal(text, &number);
        size_t length = word ? word_length(word) : 0;
        double unit = duration_unit(word, length);
        if (!word || unit == 0)
            return false;
        *seconds += unit * (double)number.digits / (double)number.scale;
        text = skip_spaces(word + length);
    } while (*text);
    return true;
}
