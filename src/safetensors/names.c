/* Formats lists of names for reports. */
#include "safetensors/names.h"

#include <string.h>

enum { NAMES_SHOWN = 12 };

bool sf_is_utf8(const char *text)
{
    json_t *json = json_string(text);
    bool valid = json;
    json_decref(json);
    return valid;
}

bool sf_may_name_tie(const char *name)
{
    return strchr(name, '.');
}

struct sf_names_text sf_format_names(json_t *names)
{
    struct sf_names_text out = {""};
    char *at = out.text;
    size_t shown = 0;
    const char *name;
    json_t *note;
    json_object_foreach (names, name, note) {
        if (shown == NAMES_SHOWN) {
            sprintf(at, " and %zu more", json_object_size(names) - shown);
            break;
        }
        at += sprintf(at, "%s%.120s", shown++ > 0 ? ", " : "", name);
        if (json_is_string(note))
            at += sprintf(at, " (%.120s)", json_string_value(note));
    }
    return out;
}
