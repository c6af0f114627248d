/* Parks, wakes and dismisses the standby. */
#include "supervisor/standby.h"

#include "base/memory.h"
#include "base/system.h"
#include "supervisor/priority.h"
#include "supervisor/python.h"

#include <sys/mman.h>
#include <sys/stat.h>

#define CHECK_SECONDS 0.25
/* About what an interpreter holds of its own once it has imported PyTorch and transformers. */
#define INTERPRETER_BYTES (512 * SF_MIB)

void sf_standby_open(struct sf_standby *self, char *const *words, const sigset_t *mask, bool wanted)
{
    *self = (struct sf_standby){
        .words = words, .mask = *mask, .records = -1, .notes = {-1, -1}, .wake = -1};
    if (!wanted)
        return;
    if (!sf_is_python(words[0]) || sf_reads_program_from_input(words))
        self->why_cold = "the command is not `python`, `torchrun` or a Python script";
    else if (!sf_find_standby_folder(self->folder))
        self->why_cold = "the folder _standby is not installed with this `stillframe`";
    else if ((self->records = memfd_create("stillframe-imports", MFD_CLOEXEC)) < 0 ||
             pipe2(self->notes, O_CLOEXEC | O_NONBLOCK) != 0)
        self->why_cold = "the system gave no memfd or pipe for a standby";
    if (self->why_cold)
        self->folder[0] = '\0';
}

/* `wake` is the pipe on which a standby waits, or 0 for a cold start. */
static sf_status launch(const struct sf_standby *self, const struct sf_supervised *job, int wake,
                        pid_t *pid, int *refusal)
{
    struct sf_launch launch = {.words = self->words, .mask = self->mask, .inherited = wake};
    if (!*self->folder)
        return sf_supervised_start(job, &launch, pid, refusal);
    /* A scheduler or a terminal signals every process, and the standby must outlive that. */
    static const int held[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGUSR1, SIGUSR2,
                               SIGALRM, SIGTERM, SIGURG,  SIGXCPU};
    unsigned held_bits = 0;
    for (size_t i = 0; wake && i < SF_COUNT(held); i++) {
        held_bits |= sigismember(&self->mask, held[i]) ? 0 : 1U << held[i];
        sigaddset(&launch.mask, held[i]);
    }
    const char *given = getenv("PYTHONPATH");
    char orders[160], ours[PATH_MAX + 16];
    snprintf(orders, sizeof orders, "STILLFRAME_STANDBY=%d %d %d %d %d %u %d -1 -1", getpid(),
             getpid(), self->records, self->notes[1], wake, held_bits, given != NULL);
    snprintf(ours, sizeof ours, "PYTHONPATH=%s", self->folder);
    launch.settings[0] = orders;
    launch.settings[1] = sf_join(ours, given && *given ? ":" : "", given ? given : "");
    SF_CHECK_MEMORY(launch.settings[1]);
    sf_status status = sf_supervised_start(job, &launch, pid, refusal);
    free(launch.settings[1]);
    return status;
}

static void close_wake(struct sf_standby *self)
{
    if (self->wake >= 0)
        close(self->wake);
    self->wake = -1;
}

static void dismiss(struct sf_standby *self, struct sf_supervised *job, const char *why)
{
    struct sf_processes family = {0};
    close_wake(self);
    self->why_cold = why;
    if (!job->standby)
        return;
    if (sf_processes_list_family(&family, job->standby) == SF_OK)
        sf_processes_signal(&family, SIGKILL);
    sf_processes_free(&family);
    kill(job->standby, SIGKILL);
    job->standby = 0;
}

sf_status sf_standby_start_job(struct sf_standby *self, struct sf_supervised *job, int *refusal)
{
    self->parked = false;
    self->note[0] = '\0';
    /* A standby that is woken early has yet to read the records. */
    if (*self->folder && (job->standby || ftruncate(self->records, 0) == 0))
        self->why_cold = "the try before ended too soon for a standby";
    if (job->standby)
        sf_priority_restore(job->standby, self->lowered);
    /* The letter is None, as Python's marshal writes it. */
    if (job->standby && write(self->wake, "N", 1) == 1) {
        job->command = job->standby;
        job->standby = *refusal = 0;
    }
    dismiss(self, job, self->why_cold);
    return job->command ? SF_OK : launch(self, job, 0, &job->command, refusal);
}

/* It never takes more than it leaves, and it gives way well before the images have to. */
static bool leaves_room(const struct sf_shm *shm, bool parked)
{
    uint64_t own_bytes = INTERPRETER_BYTES, image_bytes = shm->header->copy_bytes;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        own_bytes += shm->header->entries[i].pid ? INTERPRETER_BYTES : 0;
        image_bytes += shm->header->entries[i].arena_bytes;
    }
    return shm->header->oom_kills == 0 &&
           sf_memory_available() >= (parked ? 1 : 2) * own_bytes + image_bytes / 4;
}

static bool has_records(const struct sf_standby *self)
{
    struct stat records;
    return fstat(self->records, &records) == 0 && records.st_size > 0;
}

static void park(struct sf_standby *self, struct sf_supervised *job)
{
    int wake[2], refusal;
    self->why_cold = "the standby has ended, or could not be started";
    if (pipe2(wake, O_CLOEXEC) != 0)
        return;
    self->wake = wake[1];
    if (launch(self, job, wake[0], &job->standby, &refusal) == SF_OK)
        self->lowered = sf_priority_lower(job->standby);
    close(wake[0]);
}

void sf_standby_tend(struct sf_standby *self, struct sf_supervised *job, const struct sf_shm *shm,
                     bool all_stepped)
{
    bool due = all_stepped && !self->parked;
    double now = sf_now_seconds();
    if (!*self->folder || !(due || (job->standby && now - self->checked_at > CHECK_SECONDS)))
        return;
    self->checked_at = now;
    self->parked = true;
    if (!leaves_room(shm, !due))
        dismiss(self, job, "the host has too little memory for a standby");
    else if (due && has_records(self))
        park(self, job);
}

const char *sf_standby_why_cold(const struct sf_standby *self, const struct sf_supervised *job,
                                bool stepped)
{
    if (*self->folder && stepped && !has_records(self))
        return "the process that trains is neither the command nor a worker of torchrun, or its "
               "Python ignores PYTHONPATH";
    return job->standby ? NULL : self->why_cold;
}

const char *sf_standby_next_note(struct sf_standby *self)
{
    /* Each is one write of this size, so none is ever read in part. */
    char note[sizeof self->note];
    while (*self->folder && read(self->notes[0], note, sizeof note) == sizeof note) {
        note[sizeof note - 1] = '\0';
        if (strcmp(note, self->note) != 0)
            return memcpy(self->note, note, sizeof note);
    }
    return NULL;
}

void sf_standby_close(struct sf_standby *self, struct sf_supervised *job)
{
    dismiss(self, job, NULL);
    const int descriptors[] = {self->records, self->notes[0], self->notes[1]};
    for (size_t i = 0; i < SF_COUNT(descriptors); i++)
        if (descriptors[i] >= 0)
            close(descriptors[i]);
}
