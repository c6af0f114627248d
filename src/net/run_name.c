/* Checks a run's name, and makes a directory's name of it. */
#include "net/run_name.h"

#include <jansson.h>

static const char *fault_of(const char *run)
{
    json_t *text = json_string(run);
    json_decref(text);
    if (!text)
        return "is not UTF-8";
    for (const char *at = run; *at; at++)
        if ((uint8_t)*at < ' ' || *at == 0x7f)
            return "holds a control character";
    for (const char *part = run;; part += strcspn(part, "/") + 1) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length)
            return *run ? "has a part that is empty, \".\" or \"..\"" : "is missing";
        if (!part[length])
            return NULL;
    }
}

sf_status sf_check_run(const char *run, char directory[SF_MAX_RUN_BYTES + 1])
{
    const char *fault = fault_of(run);
    char escaped[SF_MAX_RUN_BYTES + sizeof "%2F"] = "";
    size_t length = 0;
    for (const char *at = run; *at && length <= SF_MAX_RUN_BYTES; at++) {
        bool special = *at == '/' || *at == '%' || (*at == '.' && at == run);
        length += (size_t)snprintf(escaped + length, sizeof escaped - length,
                                   special ? "%%%02X" : "%c", *at);
    }
    if (fault || length > SF_MAX_RUN_BYTES)
        return sf_fail(SF_INVALID, "the run's name %s. Give one like sf://HOST/project/run1",
                       fault ? fault : "is longer than 255 bytes");
    if (directory)
        memcpy(directory, escaped, length + 1);
    return SF_OK;
}

bool sf_run_of_directory(const char *directory, char run[SF_MAX_RUN_BYTES + 1])
{
    size_t length = 0;
    for (const char *at = directory; *at && length < SF_MAX_RUN_BYTES; at++) {
        bool escape = at[0] == '%' && at[1] == '2' && at[2];
        run[length++] = (char)(!escape ? *at : at[2] == 'F' ? '/' : at[2] == 'E' ? '.' : '%');
        at += escape ? 2 : 0;
    }
    run[length] = '\0';
    char again[SF_MAX_RUN_BYTES + 1];
    return sf_check_run(run, again) == SF_OK && strcmp(again, directory) == 0;
}
