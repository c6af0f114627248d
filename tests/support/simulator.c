#include "support/simulator.h"

#include "base/bytes.h"
#include "base/system.h"
#include "block/engine.h"
#include "support/fixture.h"
#include "support/wrap.h"
#include "volume/watchdog/watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SECTOR = 512, NAME_BYTES = 160 };

struct entry {
    char name[NAME_BYTES];
    struct node *node;
};

/* To a file: bytes, or a size. To a directory: `from` goes, and `to` comes. */
struct change {
    enum flush needs;
    uint8_t *data;
    size_t offset, size;
    bool cuts; /* the file ends at `offset` */
    struct entry from, to;
};

struct node {
    ino_t inode; /* or 0, once that is another's */
    bool is_directory, is_image;
    char drive;
    /* What is durable. */
    uint8_t *bytes;
    size_t size;
    struct entry *entries;
    size_t entry_count, entry_capacity;
    /* What is not. */
    struct change *changes;
    size_t change_count, change_capacity;
    struct node *next;
};

struct simulator simulator;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char root_path[PATH_MAX];
static struct node *nodes, *root;
static dev_t device;
static uint64_t seed;

uint64_t simulator_random(uint64_t below)
{
    return next_random(&seed) % below;
}

static struct node *node_at(int directory, const char *path)
{
    struct stat about;
    if (fstatat(directory, path ? path : "", &about, AT_EMPTY_PATH) != 0 || about.st_dev != device)
        return NULL;
    struct node *node = nodes;
    while (node && node->inode != about.st_ino)
        node = node->next;
    return node;
}

static void bind(struct node *node, int directory, const char *path)
{
    struct stat about;
    REQUIRE(fstatat(directory, path, &about, 0) == 0);
    device = about.st_dev;
    struct node *earlier = node_at(directory, path);
    if (earlier)
        earlier->inode = 0;
    node->inode = about.st_ino;
    node->is_directory = S_ISDIR(about.st_mode);
}

static struct node *new_node(int directory, const char *path)
{
    struct node *node = sf_allocate(1, sizeof *node);
    REQUIRE(node);
    bind(node, directory, path);
    node->next = nodes;
    return nodes = node;
}

static struct entry entry_of(const char *name, struct node *node)
{
    struct entry entry = {.node = node};
    snprintf(entry.name, sizeof entry.name, "%s", name);
    return entry;
}

static void record(struct node *node, struct change change)
{
    OK(sf_grow(&node->changes, node->change_count, &node->change_capacity, sizeof change));
    node->changes[node->change_count++] = change;
    simulator.trace = simulator.trace * 31 + change.offset + change.size +
                      sf_digest_of(change.to.name, NAME_BYTES).low;
}

/* ---- Making changes durable ---- */

static void unlink_entry(struct node *directory, const char *name)
{
    for (size_t i = 0; i < directory->entry_count; i++)
        if (strcmp(directory->entries[i].name, name) == 0)
            directory->entries[i] = directory->entries[--directory->entry_count];
}

static void grow(struct node *file, size_t size)
{
    if (size <= file->size)
        return;
    REQUIRE(file->bytes = realloc(file->bytes, size));
    memset(file->bytes + file->size, 0, size - file->size);
    file->size = size;
}

static void apply(struct node *node, const struct change *change, bool torn)
{
    if (node->is_directory) {
        unlink_entry(node, change->from.name);
        unlink_entry(node, change->to.name);
        OK(sf_grow(&node->entries, node->entry_count, &node->entry_capacity, sizeof change->to));
        if (change->to.node)
            node->entries[node->entry_count++] = change->to;
        return;
    }
    grow(node, change->offset + change->size);
    if (change->cuts)
        node->size = change->offset;
    for (size_t at = 0; at < change->size; at += SECTOR) {
        uint64_t fate = torn ? simulator_random(8) : 0;
        if (fate < 4)
            memcpy(node->bytes + change->offset + at, change->data + at,
                   sf_min(SECTOR, change->size - at));
        else if (fate == 4)
            fill_random(node->bytes + change->offset + at, sf_min(SECTOR, change->size - at), seed);
    }
}

static void forget_changes(struct node *node)
{
    while (node->change_count > 0)
        free(node->changes[--node->change_count].data);
}

static void settle(struct node *node)
{
    for (size_t i = 0; i < node->change_count; i++)
        apply(node, &node->changes[i], false);
    forget_changes(node);
}

/* A directory's changes keep their order among those that last; a file's need not. */
static void gamble(struct node *node)
{
    uint64_t luck = simulator_random(4);
    for (size_t i = 0; luck > 0 && i < node->change_count; i++) {
        size_t other = node->is_directory ? i : i + simulator_random(node->change_count - i);
        struct change change = node->changes[other];
        node->changes[other] = node->changes[i];
        node->changes[i] = change;
        if (luck == 3 || simulator_random(2))
            apply(node, &change, luck == 1 && simulator_random(2));
    }
    forget_changes(node);
}

static void rebuild(struct node *node, const char *path)
{
    if (node->is_directory) {
        REQUIRE(mkdirat(AT_FDCWD, path, 0777) == 0);
    } else {
        int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        REQUIRE(fd >= 0 && ftruncate(fd, (off_t)node->size) == 0);
        for (size_t at = 0, size; at < node->size; at += size) {
            size = sf_min(SF_IO_ALIGN, node->size - at);
            REQUIRE(sf_all_zero(node->bytes + at, size) ||
                    (lseek(fd, (off_t)at, SEEK_SET) >= 0 &&
                     write(fd, node->bytes + at, size) == (ssize_t)size));
        }
        close(fd);
    }
    bind(node, AT_FDCWD, path);
}

/* NOLINTNEXTLINE(misc-no-recursion): the tree is a few levels deep */
static void walk(struct node *node, const char *path, void (*visit)(struct node *, const char *))
{
    visit(node, path);
    for (size_t i = 0; i < node->entry_count; i++) {
        char below[PATH_MAX];
        snprintf(below, sizeof below, "%.3000s/%s", path, node->entries[i].name);
        walk(node->entries[i].node, below, visit);
    }
}

void simulator_cut_power(void)
{
    for (struct node *node = nodes; node; node = node->next) {
        gamble(node);
        node->inode = 0;
    }
    remove_tree(root_path);
    walk(root, root_path, rebuild);
}

/* ---- The system calls ---- */

static char drive_of(int fd, const char *path)
{
    if (path && fd == AT_FDCWD) {
        size_t length = strlen(root_path);
        const char *name =
            strncmp(path, root_path, length) == 0 && path[length] ? path + length + 1 : "";
        return (char)(*name ? name[strcspn(name, "/") - 1] : '\0');
    }
    const struct node *node = node_at(fd, NULL);
    return (char)(node ? node->drive : '\0');
}

bool simulator_strikes(int fd, const char *path, bool flush)
{
    if (!simulator.on)
        return false;
    /* The page cache stands in for the drive's. */
    if (!path)
        fcntl(fd, F_SETFL, 0);
    pthread_mutex_lock(&lock);
    bool now = simulator.mishap != NO_MISHAP && !simulator.struck &&
               (flush || !simulator.only_flushes_count) && --simulator.countdown == 0;
    simulator.struck |= now;
    bool fails =
        simulator.mishap == ONE_CALL_FAILS
            ? now
            : simulator.mishap != NO_MISHAP && simulator.struck &&
                  (simulator.mishap == ALL_CALLS_FAIL || drive_of(fd, path) == simulator.drive);
    simulator.trace = simulator.trace * 31 + fails;
    pthread_mutex_unlock(&lock);
    errno = fails ? simulator.error_number : errno;
    return fails;
}

static void note(int fd, const char *path, struct change change)
{
    pthread_mutex_lock(&lock);
    struct node *node = node_at(fd, path);
    if (node)
        record(node, change);
    else
        free(change.data);
    pthread_mutex_unlock(&lock);
}

void simulator_created(int directory, const char *name)
{
    if (!simulator.on)
        return;
    char parent[PATH_MAX];
    const char *slash = strrchr(name, '/');
    snprintf(parent, sizeof parent, "%.*s", slash ? (int)(slash - name) : 0, name);
    struct node *node = new_node(directory, name);
    node->drive = drive_of(directory, name);
    note(directory, parent,
         (struct change){.needs = node->is_directory ? FLUSH_NEW_DIRECTORY : FLUSH_NONE,
                         .to = entry_of(slash ? slash + 1 : name, node)});
}

void simulator_wrote(int fd, const void *data, size_t size, off_t offset)
{
    const struct node *node = simulator.on ? node_at(fd, NULL) : NULL;
    if (!node)
        return;
    struct change change = {.data = sf_allocate(size, 1), .offset = (size_t)offset, .size = size};
    if (data)
        memcpy(change.data, data, size);
    change.needs = !node->is_image                              ? FLUSH_FILE
                   : !data                                      ? FLUSH_NONE
                   : offset == 0                                ? FLUSH_RAW_HEADER
                   : change.offset >= simulator.raw_data_offset ? FLUSH_RAW_DATA
                   : sf_all_zero(data, size)                    ? FLUSH_RAW_ERASURE
                                                                : FLUSH_RAW_RECORD;
    note(fd, NULL, change);
}

void simulator_resized(int fd, off_t size)
{
    if (simulator.on)
        note(fd, NULL, (struct change){.offset = (size_t)size});
}

void simulator_cut(int fd, off_t size)
{
    if (simulator.on)
        note(fd, NULL, (struct change){.needs = FLUSH_FILE, .offset = (size_t)size, .cuts = true});
}

void simulator_renamed(int directory, const char *from, const char *to)
{
    if (simulator.on)
        note(directory, NULL,
             (struct change){.needs = FLUSH_SEALED_NAME,
                             .from = entry_of(from, NULL),
                             .to = entry_of(to, node_at(directory, to))});
}

void simulator_unlinked(int directory, const char *name)
{
    if (simulator.on)
        note(directory, NULL,
             (struct change){.needs = FLUSH_REMOVED_NAME, .from = entry_of(name, NULL)});
}

void simulator_flushed(int fd)
{
    pthread_mutex_lock(&lock);
    struct node *node = node_at(fd, NULL);
    if (node && node->change_count > 0 &&
        (!simulator.ignored || node->changes[node->change_count - 1].needs != simulator.ignored))
        settle(node);
    pthread_mutex_unlock(&lock);
}

/* ---- The rest of the library's world: no threads that race, no waiting and no chance ---- */

static void transfer_at_once(struct sf_engine *engine, struct sf_io *io)
{
    (void)engine;
    sf_file_transfer(io);
}

static void keep_engine(struct sf_engine *engine)
{
    (void)engine;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
WRAP(sf_status, sf_engine_open, struct sf_engine **engine)
{
    static struct sf_engine direct = {transfer_at_once, keep_engine, false};
    if (simulator.on)
        *engine = &direct;
    return simulator.on ? SF_OK : __real_sf_engine_open(engine);
}

WRAP(sf_status, sf_thread_start, pthread_t *thread, const char *name, void *(*run)(void *),
     void *context)
{
    if (simulator.on && (strcmp(name, "sf-mirror") == 0 || strcmp(name, "sf-probe") == 0 ||
                         strcmp(name, "sf-overlap") == 0))
        return sf_fail(SF_NO_MEMORY, "the simulator starts no such thread");
    return __real_sf_thread_start(thread, name, run, context);
}

WRAP(sf_status, sf_watchdog_open, const char *path, enum sf_volume_mode mode, sf_volume_opener open,
     struct sf_volume **volume)
{
    return simulator.on ? open(path, mode, volume)
                        : __real_sf_watchdog_open(path, mode, open, volume);
}

/* Real staging memory is filled in up front, which would take most of the time. */
WRAP(sf_status, sf_memory_map, size_t size, uint8_t **memory)
{
    if (!simulator.on)
        return __real_sf_memory_map(size, memory);
    *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *memory == MAP_FAILED ? SF_NO_MEMORY : SF_OK;
}

WRAP(void, sf_sleep, double seconds)
{
    if (!simulator.on)
        __real_sf_sleep(seconds);
}

WRAP(uint64_t, sf_random, void)
{
    return simulator.on ? simulator_random(UINT64_MAX) : __real_sf_random();
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* ---- Drives ---- */

static const char *path_of(const char *name)
{
    static char paths[2][PATH_MAX];
    static size_t turn;
    snprintf(paths[++turn % 2], PATH_MAX, "%.3000s/%s", root_path, name);
    return paths[turn % 2];
}

static void change_root(const char *from, const char *to, struct node *node)
{
    settle(root);
    apply(root, &(struct change){.from = entry_of(from, NULL), .to = entry_of(to, node)}, false);
}

static struct node *add_drive(const char *name)
{
    struct node *node = new_node(AT_FDCWD, path_of(name));
    node->drive = name[strlen(name) - 1];
    change_root("", name, node);
    return node;
}

void simulator_add_image(const char *name, uint64_t bytes)
{
    make_blank_file(path_of(name), bytes);
    struct node *node = add_drive(name);
    node->is_image = true;
    grow(node, bytes);
}

void simulator_add_directory(const char *name)
{
    REQUIRE(mkdirat(AT_FDCWD, path_of(name), 0777) == 0);
    add_drive(name);
}

void simulator_rename(const char *from, const char *to)
{
    REQUIRE(rename(path_of(from), path_of(to)) == 0);
    change_root(from, to, node_at(AT_FDCWD, path_of(to)));
}

void simulator_destroy(const char *name)
{
    remove_tree(path_of(name));
    change_root(name, "", NULL);
}

static struct {
    struct node *file;
    char path[PATH_MAX];
    size_t sector, seen;
} victim;

/* Each sector that holds something, and is flushed, is as likely as any other. */
static void consider(struct node *node, const char *path)
{
    size_t first = node->is_image ? 2 * SF_IO_ALIGN : 0;
    if (node_at(AT_FDCWD, path) != node)
        return;
    for (size_t at = first; node->change_count == 0 && at + SECTOR <= node->size; at += SECTOR) {
        if (sf_all_zero(node->bytes + at, SECTOR) || simulator_random(++victim.seen) != 0)
            continue;
        victim.file = node;
        victim.sector = at;
        snprintf(victim.path, sizeof victim.path, "%s", path);
    }
}

void simulator_rot(const char *name)
{
    victim.seen = 0;
    struct node *drive = node_at(AT_FDCWD, path_of(name));
    if (drive)
        walk(drive, path_of(name), consider);
    if (victim.seen == 0)
        return;
    uint64_t bit = 8 * victim.sector + simulator_random((uint64_t)8 * SECTOR);
    victim.file->bytes[bit / 8] ^= (uint8_t)(1 << bit % 8);
    flip_bit(victim.path, bit);
}

void simulator_start(const char *path, uint64_t first_seed)
{
    REQUIRE(mkdirat(AT_FDCWD, path, 0777) == 0 && realpath(path, root_path));
    /* Or most of the time goes into faulting in the same few buffers. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    seed = first_seed;
    root = new_node(AT_FDCWD, root_path);
    simulator = (struct simulator){.on = true};
}

void simulator_stop(void)
{
    simulator.on = false;
    remove_tree(root_path);
    while (nodes) {
        struct node *node = nodes;
        nodes = node->next;
        forget_changes(node);
        free(node->changes);
        free(node->entries);
        free(node->bytes);
        free(node);
    }
}
