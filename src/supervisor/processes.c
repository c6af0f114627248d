/* Reads processes from /proc. */
#include "supervisor/processes.h"

#include <dirent.h>
#include <signal.h>

#define WORKING_CORES 0.05
#define WORKING_BYTES_PER_SECOND 65536.0

/* Fields of /proc/PID/stat, as proc(5) numbers them. */
enum { PARENT = 4, FIRST_TIME = 14, LAST_TIME = 17, BORN = 22 };

static bool read_facts(pid_t pid, const char *name, char *text, size_t size)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, size - 1);
    close(fd);
    text[length > 0 ? length : 0] = 0;
    return length > 0;
}

sf_status sf_processes_check(void)
{
    char text[32] = "";
    if (readlink("/proc/self", text, sizeof text - 1) < 0 || strtol(text, NULL, 10) != getpid())
        return sf_fail(SF_UNSUPPORTED, "cannot watch a job: /proc does not show this container's "
                                       "processes. Run: mount -t proc proc /proc");
    return SF_OK;
}

bool sf_process_read(pid_t pid, struct sf_process *process)
{
    char text[1024];
    /* The name before the last bracket may hold anything. */
    char *at = read_facts(pid, "stat", text, sizeof text) ? strrchr(text, ')') : NULL;
    if (!at || strlen(at) < 4)
        return false;
    *process = (struct sf_process){.pid = pid, .state = at[2]};
    at += 3;
    for (int field = PARENT; field <= BORN; field++) {
        uint64_t value = strtoull(at, &at, 10);
        if (field == PARENT)
            process->parent = (pid_t)value;
        if (field >= FIRST_TIME && field <= LAST_TIME)
            process->cpu_seconds += (double)value / (double)sysconf(_SC_CLK_TCK);
        if (field == BORN)
            process->born = value;
    }
    return true;
}

bool sf_process_descends_from(pid_t pid, pid_t ancestor)
{
    enum { MOST_GENERATIONS = 1024 };
    struct sf_process process = {.parent = pid};
    for (int i = 0; i < MOST_GENERATIONS && sf_process_read(process.parent, &process); i++)
        if (process.parent == ancestor)
            return true;
    return false;
}

bool sf_process_has_setting(pid_t pid, const char *setting)
{
    char path[64], *entry = NULL;
    snprintf(path, sizeof path, "/proc/%d/environ", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool found = false;
    for (size_t size = 0; !found && getdelim(&entry, &size, 0, file) > 0;)
        found = strcmp(entry, setting) == 0;
    free(entry);
    fclose(file);
    return found;
}

static int by_id(const void *a, const void *b)
{
    return SF_COMPARE(((const struct sf_process *)a)->pid, ((const struct sf_process *)b)->pid);
}

static const struct sf_process *find(const struct sf_processes *list, pid_t pid)
{
    return sf_find(&(struct sf_process){.pid = pid}, list->items, list->count, sizeof *list->items,
                   by_id);
}

sf_status sf_processes_list(struct sf_processes *list)
{
    list->count = 0;
    DIR *directory = opendir("/proc");
    if (!directory)
        return sf_fail_errno(errno, "cannot list the processes in /proc");
    sf_status status = SF_OK;
    for (const struct dirent *entry; status == SF_OK && (entry = readdir(directory));) {
        uint64_t pid;
        if (!sf_parse_number(entry->d_name, 1, INT32_MAX, &pid))
            continue;
        status = sf_grow(&list->items, list->count, &list->capacity, sizeof *list->items);
        if (status == SF_OK && sf_process_read((pid_t)pid, &list->items[list->count]))
            list->count++;
    }
    closedir(directory);
    if (status != SF_OK)
        list->count = 0;
    sf_sort(list->items, list->count, sizeof *list->items, by_id);
    return status;
}

void sf_processes_keep_families(struct sf_processes *list)
{
    /* Ids wrap around, so a child may come before its parent. */
    for (bool grew = true; grew;) {
        grew = false;
        for (size_t i = 0; i < list->count; i++) {
            const struct sf_process *parent = find(list, list->items[i].parent);
            if (!list->items[i].chosen && parent && parent->chosen)
                grew = list->items[i].chosen = true;
        }
    }
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].chosen)
            list->items[kept++] = list->items[i];
    list->count = kept;
}

sf_status sf_processes_list_family(struct sf_processes *list, pid_t pid)
{
    SF_TRY(sf_processes_list(list));
    for (size_t i = 0; i < list->count; i++)
        list->items[i].chosen = list->items[i].pid == pid;
    sf_processes_keep_families(list);
    return SF_OK;
}

void sf_processes_read_io(struct sf_processes *list)
{
    /* The last counter is for what is read through a mapping. */
    static const char *const counters[] = {"rchar:", "wchar:", "read_bytes:"};
    for (size_t i = 0; i < list->count; i++) {
        char text[512];
        if (!read_facts(list->items[i].pid, "io", text, sizeof text))
            continue;
        for (size_t k = 0; k < SF_COUNT(counters); k++) {
            const char *at = strstr(text, counters[k]);
            list->items[i].io_bytes += at ? strtoull(at + strlen(counters[k]), NULL, 10) : 0;
        }
    }
}

bool sf_processes_include(const struct sf_processes *list, const struct sf_process *process)
{
    const struct sf_process *found = find(list, process->pid);
    return found && found->born == process->born;
}

void sf_processes_signal(const struct sf_processes *list, int signal)
{
    for (size_t i = 0; i < list->count; i++)
        kill(list->items[i].pid, signal);
}

/* Each is judged alone: the polling of a hundred idle workers adds up to a core. */
bool sf_processes_worked(const struct sf_processes *before, const struct sf_processes *after,
                         double seconds)
{
    for (size_t i = 0; i < after->count; i++) {
        const struct sf_process *now = &after->items[i];
        struct sf_process then = {0};
        if (sf_processes_include(before, now))
            then = *find(before, now->pid);
        if (now->cpu_seconds - then.cpu_seconds > WORKING_CORES * seconds ||
            (double)now->io_bytes - (double)then.io_bytes > WORKING_BYTES_PER_SECOND * seconds)
            return true;
    }
    return false;
}

void sf_processes_free(struct sf_processes *list)
{
    free(list->items);
    *list = (struct sf_processes){0};
}
