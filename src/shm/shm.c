/* Creates and opens the shared memory, and hands out its entries. */
#include "shm/shm.h"

#include "base/system.h"
#include "shm/image.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

/* The size includes the layout's number, so that a library with another layout refuses it. */
enum { LAYOUT = 5 };
#define SHM_BYTES (sf_arena_offset(SF_RANK_ENTRIES) + LAYOUT)

static sf_status map_header(struct sf_shm *shm, int fd)
{
    void *header = mmap(NULL, sizeof *shm->header, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (header == MAP_FAILED)
        return sf_fail_errno(errno, "cannot map the memory of `stillframe run`");
    /* A mapping in a forked worker would keep this process's entry locked. */
    madvise(header, sizeof *shm->header, MADV_DONTFORK);
    shm->header = header;
    sf_descriptor_adopt(&shm->file, fd);
    return SF_OK;
}

static sf_status check_file_size_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < SHM_BYTES)
        return sf_fail(SF_UNSUPPORTED, "`ulimit -f` is too low for the memory of `stillframe run`. "
                                       "Set it to unlimited");
    return SF_OK;
}

sf_status sf_shm_create(struct sf_shm *shm, uint64_t memory_every)
{
    *shm = (struct sf_shm){0};
    SF_TRY(check_file_size_limit());
    int fd = memfd_create("stillframe-run", MFD_CLOEXEC);
    if (fd < 0)
        return sf_fail_errno(errno, "cannot make a memfd");
    sf_status status = ftruncate(fd, (off_t)SHM_BYTES) == 0
                           ? map_header(shm, fd)
                           : sf_fail_errno(errno, "cannot size a memfd");
    if (status != SF_OK) {
        close(fd);
        return status;
    }
    shm->header->token = sf_random();
    shm->header->memory_every = memory_every;
    shm->header->ledger.counted_until = sf_now_seconds();
    sf_shm_clear_progress(shm);
    shm->header->starts = 0;
    char text[64];
    snprintf(text, sizeof text, "%d:%d:%" PRIu64, getpid(), fd, shm->header->token);
    return setenv(SF_SHM_VARIABLE, text, 1) == 0 ? SF_OK : sf_fail_memory();
}

void sf_shm_clear_progress(struct sf_shm *shm)
{
    shm->header->starts++;
    shm->header->bookkeeper = 0;
    shm->header->meeting.answered = shm->header->meeting.asked;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        struct sf_rank_entry *entry = &shm->header->entries[i];
        entry->pid = entry->failed_pid = entry->stopped_by = entry->waiting = 0;
        entry->beats = 0;
        entry->step = entry->resumed_step = -1;
        entry->resumed_from = SF_FROM_STORE;
        entry->protection.milestone = 0;
        entry->protection.role = SF_NO_RING;
        entry->superseded = entry->writing = entry->stop_failed = false;
    }
}

bool sf_shm_ask_for_less_memory(struct sf_shm *shm)
{
    struct sf_shm_header *header = shm->header;
    if (header->oom_kills >= SF_OOM_KILLS_TO_STARVE)
        return false;
    header->oom_kills = header->memory_every == 0 ? SF_OOM_KILLS_TO_STARVE : 1;
    header->memory_every = 0;
    return true;
}

static struct flock lock_of(size_t entry, short type)
{
    return (struct flock){.l_type = type, .l_start = (off_t)entry, .l_len = 1};
}

bool sf_shm_is_held(const struct sf_shm *shm, size_t entry)
{
    struct flock lock = lock_of(entry, F_WRLCK);
    return fcntl(shm->file.fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

bool sf_shm_pins(const struct sf_shm *shm, uint64_t serial)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        if (sf_is_pinned(&shm->header->entries[i].protection, serial))
            return true;
    return false;
}

static bool set_lock(const struct sf_shm *shm, size_t entry, short type)
{
    struct flock lock = lock_of(entry, type);
    return fcntl(shm->file.fd, F_OFD_SETLK, &lock) == 0;
}

sf_status sf_shm_open(struct sf_shm *shm)
{
    *shm = (struct sf_shm){0};
    const char *text = getenv(SF_SHM_VARIABLE);
    if (!text || !*text)
        return SF_OK;
    SF_TRY(check_file_size_limit());
    char *at, path[64];
    unsigned long pid = strtoul(text, &at, 10);
    unsigned long number = strtoul(at + (*at == ':'), &at, 10);
    uint64_t token = strtoull(at + (*at == ':'), &at, 10), found = 0;
    snprintf(path, sizeof path, "/proc/%lu/fd/%lu", pid, number);

    /* On another host, or in another container, that path may be any file or device. */
    struct stat facts;
    bool alike =
        stat(path, &facts) == 0 && S_ISREG(facts.st_mode) && (uint64_t)facts.st_size == SHM_BYTES;
    int fd = alike ? open(path, O_RDWR | O_CLOEXEC) : -1;
    sf_status status =
        fd >= 0 && pread(fd, &found, sizeof found, 0) == sizeof found && found == token
            ? map_header(shm, fd)
            : sf_fail(SF_NOT_FOUND,
                      "cannot reach `stillframe run` at %s. Run the same version of it, in the "
                      "job's container and as the job's user",
                      path);
    if (status != SF_OK && fd >= 0)
        close(fd);
    shm->supervisor = (pid_t)pid;
    return status;
}

bool sf_entries_share_run(const struct sf_rank_entry *a, const struct sf_rank_entry *b)
{
    return a->used && b->used && strncmp(a->location, b->location, sizeof a->location) == 0 &&
           strncmp(a->directory, b->directory, sizeof a->directory) == 0;
}

enum preference { OWN, NEW, EMPTY, PREFERENCES };

static bool suits(const struct sf_rank_entry *entry, const struct sf_rank_entry *wanted,
                  enum preference how)
{
    return how == OWN   ? sf_entries_share_run(entry, wanted) && entry->rank == wanted->rank
           : how == NEW ? !entry->used
                        : entry->slot_bytes == 0;
}

static bool take(struct sf_shm *shm, size_t number, const struct sf_rank_entry *wanted,
                 enum preference how)
{
    struct sf_rank_entry *entry = &shm->header->entries[number];
    if (!suits(entry, wanted, how) || !set_lock(shm, number, F_WRLCK))
        return false;
    if (!suits(entry, wanted, how)) {
        set_lock(shm, number, F_UNLCK);
        return false;
    }
    if (how != OWN) {
        entry->rank = wanted->rank;
        entry->attempt = entry->claimed = entry->fresh_attempt = 0;
        entry->best_step = 0;
        sf_unpin(&entry->protection);
        entry->started_at = sf_now_seconds();
        entry->taken_at_start = shm->header->starts;
        memcpy(entry->location, wanted->location, sizeof entry->location);
        memcpy(entry->directory, wanted->directory, sizeof entry->directory);
        entry->used = true;
    }
    return true;
}

static sf_status name_run(struct sf_rank_entry *entry, const char *location)
{
    if (snprintf(entry->location, sizeof entry->location, "%s", location) >= PATH_MAX)
        return sf_fail(SF_INVALID, "the location is over %d bytes long. Shorten it", PATH_MAX);
    if (*location != '/' && !getcwd(entry->directory, sizeof entry->directory))
        return sf_fail_errno(errno, "cannot find the working directory");
    return SF_OK;
}

void sf_shm_note_single_save(const char *location, uint32_t attempt)
{
    struct sf_shm shm;
    struct sf_rank_entry wanted = {.used = true};
    if (name_run(&wanted, location) != SF_OK || sf_shm_open(&shm) != SF_OK || !shm.header)
        return;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        if (sf_entries_share_run(&shm.header->entries[i], &wanted))
            shm.header->entries[i].claimed = attempt;
    sf_shm_close(&shm);
}

/*
 * A launcher may renumber the ranks at each start, so all of a run's entries share one past.
 * Returns whether an earlier start of the job left any of them.
 */
static bool inherit_attempts(const struct sf_shm *shm, struct sf_rank_entry *own)
{
    bool earlier = false;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        const struct sf_rank_entry *other = &shm->header->entries[i];
        if (other == own || !sf_entries_share_run(other, own))
            continue;
        own->claimed = (uint32_t)sf_max(own->claimed, other->claimed);
        own->fresh_attempt = (uint32_t)sf_max(own->fresh_attempt, other->fresh_attempt);
        earlier |= other->taken_at_start != shm->header->starts ||
                   (other->pid != 0 && !sf_shm_is_held(shm, i));
    }
    return earlier;
}

sf_status sf_shm_take_entry(struct sf_shm *shm, const char *location, uint32_t rank, size_t *number,
                            bool *restarted)
{
    struct sf_rank_entry wanted = {.used = true, .rank = rank};
    SF_TRY(name_run(&wanted, location));
    SF_TRY(sf_store_variables_pack(wanted.variables));
    for (size_t i = 0; i < (size_t)PREFERENCES * SF_RANK_ENTRIES; i++) {
        *number = i % SF_RANK_ENTRIES;
        enum preference how = (enum preference)(i / SF_RANK_ENTRIES);
        if (!take(shm, *number, &wanted, how))
            continue;
        struct sf_rank_entry *entry = &shm->header->entries[*number];
        bool renumbered = inherit_attempts(shm, entry) && how != OWN;
        /* A launcher that restarts its ranks by itself leaves an entry that was never closed. */
        *restarted = renumbered || entry->taken_at_start != shm->header->starts || entry->pid != 0;
        entry->taken_at_start = shm->header->starts;
        memcpy(entry->variables, wanted.variables, sizeof entry->variables);
        entry->step = -1;
        entry->failed_pid = 0;
        entry->protection.nonce = entry->protection.role = 0;
        entry->protection.origin = entry->protection.lacking_bytes = 0;
        entry->pid = getpid();
        return SF_OK;
    }
    return sf_fail(SF_NO_MEMORY,
                   "`stillframe run` serves at most %d checkpointers at once. Close some",
                   SF_RANK_ENTRIES);
}

void sf_shm_free_range(const struct sf_shm *shm, uint64_t offset, uint64_t size)
{
    (void)fallocate(shm->file.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
                    (off_t)size);
}

void sf_shm_free_arena(const struct sf_shm *shm, size_t number)
{
    struct sf_rank_entry *entry = &shm->header->entries[number];
    for (size_t i = 0; i < SF_IMAGES; i++)
        entry->protection.offered[i] = 0;
    sf_unpin(&entry->protection);
    if (entry->slot_bytes > 0)
        sf_shm_free_range(shm, sf_arena_offset(number), SF_ARENA_BYTES);
    entry->slot_bytes = 0;
    entry->arena_bytes = 0;
}

void sf_shm_free_if_absent(const struct sf_shm *shm, size_t number)
{
    if (!set_lock(shm, number, F_WRLCK))
        return;
    sf_shm_free_arena(shm, number);
    set_lock(shm, number, F_UNLCK);
}

void sf_shm_clear_absent(struct sf_shm *shm, size_t own)
{
    struct sf_rank_entry *entries = shm->header->entries;
    uint64_t needed =
        entries[own].resumed_from == SF_FROM_PEER ? entries[own].protection.origin : 0;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        if (i == own || !entries[i].used || !set_lock(shm, i, F_WRLCK))
            continue;
        if (sf_entries_share_run(&entries[i], &entries[own]))
            sf_arena_trim(shm, i, needed);
        else if (entries[i].pid == 0 && entries[i].taken_at_start == shm->header->starts)
            sf_shm_free_arena(shm, i);
        set_lock(shm, i, F_UNLCK);
    }
}

uint64_t sf_shm_inherited_bytes(const struct sf_shm *shm, size_t own)
{
    const struct sf_rank_entry *entries = shm->header->entries;
    uint64_t bytes = shm->header->copy_bytes;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        if (i != own && sf_entries_share_run(&entries[i], &entries[own]) && !sf_shm_is_held(shm, i))
            bytes += entries[i].arena_bytes;
    return bytes;
}

void sf_shm_close(struct sf_shm *shm)
{
    if (!shm->header)
        return;
    munmap(shm->header, sizeof *shm->header);
    sf_descriptor_close(&shm->file);
    shm->header = NULL;
}
