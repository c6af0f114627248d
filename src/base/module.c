/* Finds and loads a module. */
#include "base/module.h"

#include "base/environment.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned forks;

static void in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    forks++;
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(NULL, NULL, in_child);
}

static bool find_beside(const char *neighbour, const char *file, char *path)
{
    char resolved[PATH_MAX];
    if (!realpath(neighbour, resolved))
        return false;
    *strrchr(resolved, '/') = '\0';
    return snprintf(path, PATH_MAX, "%s/%s", resolved, file) < PATH_MAX && access(path, F_OK) == 0;
}

static sf_status load(struct sf_module *module)
{
    char given[PATH_MAX], beside[PATH_MAX];
    Dl_info self;
    if (sf_expand_home(sf_trimmed(secure_getenv(module->variable)).text, given) != SF_OK)
        return SF_UNSUPPORTED;
    const char *path = given;
    if (!*path)
        path = find_beside("/proc/self/exe", module->file, beside) ||
                       (dladdr(&lock, &self) && self.dli_fname[0] == '/' &&
                        find_beside(self.dli_fname, module->file, beside))
                   ? beside
                   : module->file;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *symbol = library ? dlsym(library, module->symbol) : NULL;
    if (!symbol)
        return sf_fail(SF_UNSUPPORTED, "the %s module does not load (%s)", module->title,
                       dlerror());
    sf_module_entry entry;
    memcpy(&entry, &symbol, sizeof entry);
    module->forks_when_loaded = forks;
    module->ops = module->start(entry);
    return module->ops ? SF_OK : SF_UNSUPPORTED;
}

bool sf_module_is_inherited(const struct sf_module *module)
{
    return module->ops && !module->survives_forks && module->forks_when_loaded != forks;
}

sf_status sf_module_load(struct sf_module *module)
{
    pthread_mutex_lock(&lock);
    sf_status status = SF_OK;
    if (sf_module_is_inherited(module))
        status = sf_fail(SF_UNSUPPORTED,
                         "this process was forked from one that uses %s; spawn it instead",
                         module->title);
    else if (!module->ops)
        status = load(module);
    pthread_mutex_unlock(&lock);
    return status;
}
