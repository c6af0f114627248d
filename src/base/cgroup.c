/* Finds a process's cgroups through /proc, and reads their files. */
#include "base/cgroup.h"

#include <limits.h>

FILE *sf_open_in(const char *directory, const char *name)
{
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/%s", directory, name);
    return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

uint64_t sf_read_number(const char *directory, const char *name, const char *key,
                        uint64_t otherwise)
{
    FILE *file = sf_open_in(directory, name);
    if (!file)
        return otherwise;
    uint64_t value = otherwise;
    char line[256];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *end;
        uint64_t number = strtoull(line + strlen(key), &end, 10);
        if (end != line + strlen(key))
            value = number;
        break;
    }
    fclose(file);
    return value;
}

/* Any ancestor may hold the limit, and in a container only the topmost one is visible. */
static void visit_ancestors(const char *root, const char *mount, const char *group,
                            sf_cgroup_visitor visit, void *context)
{
    char path[PATH_MAX];
    enum sf_cgroup_version version = *mount ? SF_CGROUP_V1 : SF_CGROUP_V2;
    int length = snprintf(path, sizeof path, "%s/sys/fs/cgroup%s%s%s", root, *mount ? "/" : "",
                          mount, group);
    if (length >= (int)sizeof path)
        return;
    for (size_t mount_length = (size_t)length - strlen(group);;) {
        visit(path, version, context);
        char *slash = strrchr(path, '/');
        if (!slash || (size_t)(slash - path) < mount_length)
            return;
        *slash = '\0';
    }
}

static bool is_listed(const char *word, char *list)
{
    for (const char *item; (item = strsep(&list, ","));)
        if (strcmp(item, word) == 0)
            return true;
    return false;
}

/* A line is "number:controllers:group", and has no controllers in version 2. */
void sf_visit_cgroups(const char *root, const char *controller, sf_cgroup_visitor visit,
                      void *context)
{
    FILE *groups = sf_open_in(root, "proc/self/cgroup");
    if (!groups)
        return;
    char line[PATH_MAX / 2];
    while (fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (group && !*controllers)
            visit_ancestors(root, "", group, visit, context);
        else if (group && is_listed(controller, controllers))
            visit_ancestors(root, controller, group, visit, context);
    }
    fclose(groups);
}
