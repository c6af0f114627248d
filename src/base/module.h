/* Loadable modules, which keep a library that a machine may lack out of everything else. */
#pragma once

#include "base/error.h"

typedef void (*sf_module_entry)(void);

struct sf_module {
    const char *title;    /* for messages */
    const char *variable; /* in the environment: a path that overrides the search */
    const char *file;     /* looked for beside the program, beside the library, then by dlopen() */
    const char *symbol;
    /* Calls the symbol as its true type. Returns the module's table, or NULL with a message. */
    const void *(*start)(sf_module_entry entry);
    bool survives_forks; /* it has no threads or devices of its own */

    const void *ops;
    unsigned forks_when_loaded;
};

/* After SF_OK, `module->ops` is set for good. Any failure is SF_UNSUPPORTED. */
sf_status sf_module_load(struct sf_module *module);

/* Whether a parent loaded it before forking. Its threads and devices are then the parent's. */
bool sf_module_is_inherited(const struct sf_module *module);
