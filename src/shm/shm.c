#include "shm/shm.h"

#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* A library of another layout refuses the board, since its size differs. */
enum { LAYOUT = 2 };
#define BOARD_BYTES (sf_room_offset(SF_SEATS) + LAYOUT)

static sf_status map_header(struct sf_board *board, int fd)
{
    void *header = mmap(NULL, sizeof *board->header, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (header == MAP_FAILED)
        return sf_fail_errno(errno, "cannot map the memory of `stillframe run`");
    /* A mapping in a forked worker would keep this process's seat held. */
    madvise(header, sizeof *board->header, MADV_DONTFORK);
    board->header = header;
    sf_descriptor_adopt(&board->file, fd);
    return SF_OK;
}

static sf_status check_file_size_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < BOARD_BYTES)
        return sf_fail(SF_UNSUPPORTED, "`ulimit -f` is too low for the memory of `stillframe run`. "
                                       "Set it to unlimited");
    return SF_OK;
}

sf_status sf_board_create(struct sf_board *board, uint64_t memory_every)
{
    *board = (struct sf_board){0};
    SF_TRY(check_file_size_limit());
    int fd = memfd_create("stillframe-run", MFD_CLOEXEC);
    if (fd < 0)
        return sf_fail_errno(errno, "cannot make a memfd");
    sf_status status = ftruncate(fd, (off_t)BOARD_BYTES) == 0
                           ? map_header(board, fd)
                           : sf_fail_errno(errno, "cannot size a memfd");
    if (status != SF_OK) {
        close(fd);
        return status;
    }
    board->header->token = sf_random();
    board->header->memory_every = memory_every;
    sf_board_clear_progress(board);
    char text[64];
    snprintf(text, sizeof text, "%d:%d:%" PRIu64, getpid(), fd, board->header->token);
    return setenv(SF_BOARD_VARIABLE, text, 1) == 0 ? SF_OK : sf_fail_memory();
}

void sf_board_clear_progress(struct sf_board *board)
{
    board->header->starts++;
    for (size_t i = 0; i < SF_SEATS; i++) {
        struct sf_seat *seat = &board->header->seats[i];
        seat->pid = seat->stopped_by = seat->waiting = 0;
        seat->beats = 0;
        seat->step = seat->resumed_step = -1;
        seat->from_memory = seat->superseded = seat->writing = false;
    }
}

static struct flock lock_of(size_t seat, short type)
{
    return (struct flock){.l_type = type, .l_start = (off_t)seat, .l_len = 1};
}

bool sf_board_is_held(const struct sf_board *board, size_t seat)
{
    struct flock lock = lock_of(seat, F_WRLCK);
    return fcntl(board->file.fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

static bool set_lock(const struct sf_board *board, size_t seat, short type)
{
    struct flock lock = lock_of(seat, type);
    return fcntl(board->file.fd, F_OFD_SETLK, &lock) == 0;
}

sf_status sf_board_open(struct sf_board *board)
{
    *board = (struct sf_board){0};
    const char *text = getenv(SF_BOARD_VARIABLE);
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
        stat(path, &facts) == 0 && S_ISREG(facts.st_mode) && (uint64_t)facts.st_size == BOARD_BYTES;
    int fd = alike ? open(path, O_RDWR | O_CLOEXEC) : -1;
    sf_status status =
        fd >= 0 && pread(fd, &found, sizeof found, 0) == sizeof found && found == token
            ? map_header(board, fd)
            : sf_fail(SF_NOT_FOUND,
                      "cannot reach `stillframe run` at %s. Run the same version of it, in the "
                      "job's container and as the job's user",
                      path);
    if (status != SF_OK && fd >= 0)
        close(fd);
    return status;
}

bool sf_seats_share_run(const struct sf_seat *a, const struct sf_seat *b)
{
    return a->used && b->used && strncmp(a->location, b->location, sizeof a->location) == 0 &&
           strncmp(a->directory, b->directory, sizeof a->directory) == 0;
}

enum preference { OWN, NEW, EMPTY, PREFERENCES };

static bool suits(const struct sf_seat *seat, const struct sf_seat *wanted, enum preference how)
{
    return how == OWN   ? sf_seats_share_run(seat, wanted) && seat->rank == wanted->rank
           : how == NEW ? !seat->used
                        : seat->slot_bytes == 0;
}

static bool take(struct sf_board *board, size_t number, const struct sf_seat *wanted,
                 enum preference how)
{
    struct sf_seat *seat = &board->header->seats[number];
    if (!suits(seat, wanted, how) || !set_lock(board, number, F_WRLCK))
        return false;
    if (!suits(seat, wanted, how)) {
        set_lock(board, number, F_UNLCK);
        return false;
    }
    if (how != OWN) {
        seat->rank = wanted->rank;
        seat->attempt = seat->claimed = seat->fresh_attempt = 0;
        seat->started_at = sf_now_seconds();
        seat->taken_at_start = board->header->starts;
        memcpy(seat->location, wanted->location, sizeof seat->location);
        memcpy(seat->directory, wanted->directory, sizeof seat->directory);
        seat->used = true;
    }
    return true;
}

static sf_status name_run(struct sf_seat *seat, const char *location)
{
    if (snprintf(seat->location, sizeof seat->location, "%s", location) >= PATH_MAX)
        return sf_fail(SF_INVALID, "the location is over %d bytes long. Shorten it", PATH_MAX);
    if (*location != '/' && !getcwd(seat->directory, sizeof seat->directory))
        return sf_fail_errno(errno, "cannot find the working directory");
    return SF_OK;
}

void sf_board_note_claim(const char *location, uint32_t attempt)
{
    struct sf_board board;
    struct sf_seat wanted = {.used = true};
    if (name_run(&wanted, location) != SF_OK || sf_board_open(&board) != SF_OK || !board.header)
        return;
    for (size_t i = 0; i < SF_SEATS; i++)
        if (sf_seats_share_run(&board.header->seats[i], &wanted))
            board.header->seats[i].claimed = attempt;
    sf_board_close(&board);
}

sf_status sf_board_sit(struct sf_board *board, const char *location, uint32_t rank, size_t *number,
                       bool *restarted)
{
    struct sf_seat wanted = {.used = true, .rank = rank};
    SF_TRY(name_run(&wanted, location));
    for (size_t i = 0; i < (size_t)PREFERENCES * SF_SEATS; i++) {
        *number = i % SF_SEATS;
        if (!take(board, *number, &wanted, (enum preference)(i / SF_SEATS)))
            continue;
        struct sf_seat *seat = &board->header->seats[*number];
        /* A launcher that restarts its ranks by itself leaves a seat that was never closed. */
        *restarted = seat->taken_at_start != board->header->starts || seat->pid != 0;
        seat->taken_at_start = board->header->starts;
        seat->step = -1;
        seat->pid = getpid();
        return SF_OK;
    }
    return sf_fail(SF_NO_MEMORY,
                   "`stillframe run` serves at most %d checkpointers at once. Close some",
                   SF_SEATS);
}

void sf_board_free_room(const struct sf_board *board, size_t number)
{
    struct sf_seat *seat = &board->header->seats[number];
    if (seat->slot_bytes > 0)
        (void)fallocate(board->file.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                        (off_t)sf_room_offset(number), (off_t)SF_ROOM_BYTES);
    seat->slot_bytes = 0;
    seat->room_bytes = 0;
}

void sf_board_clear_absent(struct sf_board *board, size_t own)
{
    struct sf_seat *seats = board->header->seats;
    for (size_t i = 0; i < SF_SEATS; i++) {
        if (i == own || !seats[i].used || !set_lock(board, i, F_WRLCK))
            continue;
        if (sf_seats_share_run(&seats[i], &seats[own]) ||
            (seats[i].pid == 0 && seats[i].taken_at_start == board->header->starts))
            sf_board_free_room(board, i);
        set_lock(board, i, F_UNLCK);
    }
}

void sf_board_close(struct sf_board *board)
{
    if (!board->header)
        return;
    munmap(board->header, sizeof *board->header);
    sf_descriptor_close(&board->file);
    board->header = NULL;
}
