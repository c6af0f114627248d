/*
 * Storage that keeps no more promises than POSIX and a drive's cache do. The real files under a
 * root are what a running program sees; beside them this tracks what has been flushed. All of it,
 * and the library's own randomness, follows from the seed.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* What a flush is for, judged by the last thing that it would make durable. */
enum flush {
    FLUSH_NONE,
    FLUSH_FILE,
    FLUSH_SEALED_NAME,
    FLUSH_REMOVED_NAME,
    FLUSH_NEW_DIRECTORY,
    FLUSH_RAW_HEADER,
    FLUSH_RAW_DATA,
    FLUSH_RAW_RECORD,
    FLUSH_RAW_ERASURE,
    FLUSHES
};

enum mishap {
    NO_MISHAP,
    ONE_CALL_FAILS,
    ALL_CALLS_FAIL, /* to the storage, that is the program's death */
    DRIVE_FAILS     /* all calls about `drive` */
};

extern struct simulator {
    bool on;
    enum flush ignored; /* such flushes report success, and do nothing */
    uint64_t raw_data_offset;
    uint64_t trace; /* a digest of all calls so far */

    /* It strikes at the call that takes `countdown` to 0. */
    enum mishap mishap;
    long countdown;
    bool only_flushes_count, struck;
    int error_number;
    char drive; /* the last letter of its name in the root */
} simulator;

/* `root` must not exist. Files in it that are made with simulator_add_image() are raw drives. */
void simulator_start(const char *root, uint64_t seed);
void simulator_stop(void);
uint64_t simulator_random(uint64_t below);

/* Needs all files closed. What was not flushed is kept, dropped, reordered or torn. */
void simulator_cut_power(void);

/* What happens to drives, durably, between programs. The names are in the root. */
void simulator_add_image(const char *name, uint64_t bytes);
void simulator_add_directory(const char *name);
void simulator_rename(const char *from, const char *to);
void simulator_destroy(const char *name);
/* Flips a bit of something stored there, if there is anything. */
void simulator_rot(const char *name);

/* ---- For the wrappers of the system calls ---- */

/* Whether this call fails; then errno is set. `path` is NULL if it is about `fd` itself. */
bool simulator_strikes(int fd, const char *path, bool flush);

/* These are told of calls that succeeded. A write with no data is of zeros. */
void simulator_created(int directory, const char *name);
void simulator_wrote(int fd, const void *data, size_t size, off_t offset);
void simulator_resized(int fd, off_t size);
void simulator_cut(int fd, off_t size);
void simulator_renamed(int directory, const char *from, const char *to);
void simulator_unlinked(int directory, const char *name);
void simulator_flushed(int fd);
