/* How many reads a fetch has under way. */
#include "store/fetch.h"
#include "support/fixture.h"

enum { EXTENTS = 64 };

/* A drive that reports its reads together, once it has `depth` of them. */
static struct {
    struct sf_monitor monitor;
    size_t depth, submitted, most_queued;
    struct sf_io *queue[EXTENTS];
    size_t queued;
} drive;

static void submit(struct sf_segment *segment, struct sf_io *io)
{
    (void)segment;
    sf_lock(&drive.monitor);
    drive.queue[drive.queued++] = io;
    drive.submitted++;
    sf_notify_and_unlock(&drive.monitor);
}

static void *serve(void *unused)
{
    sf_lock(&drive.monitor);
    for (size_t served = 0; served < EXTENTS;) {
        double deadline = sf_now_seconds() + 10;
        while (drive.queued < drive.depth && drive.submitted < EXTENTS &&
               sf_await_until(&drive.monitor, deadline))
            continue;
        /* Any read too many gets a moment to arrive. */
        sf_await_until(&drive.monitor, sf_now_seconds() + 0.01);
        drive.most_queued = sf_max(drive.most_queued, drive.queued);
        for (; drive.queued > 0; served++) {
            struct sf_io *io = drive.queue[--drive.queued];
            io->done(io, SF_OK);
        }
    }
    sf_unlock(&drive.monitor);
    return unused;
}

/* Nothing is delivered until `context` reads have been submitted. */
static sf_status deliver(void *context, const struct sf_extent *extent)
{
    (void)extent;
    size_t wanted = *(size_t *)context;
    double deadline = sf_now_seconds() + 10;
    sf_lock(&drive.monitor);
    while (drive.submitted < wanted && sf_await_until(&drive.monitor, deadline))
        continue;
    bool enough = drive.submitted >= wanted;
    sf_unlock(&drive.monitor);
    return enough ? SF_OK : sf_fail(SF_IO, "the drive stood idle");
}

static void fetch_from(bool local, size_t depth, size_t reads_before_delivery)
{
    static const struct sf_volume_ops ops = {.submit = submit};
    struct sf_volume volume = {.ops = &ops, .local = local};
    struct sf_segment segment = {.volume = &volume, .size = EXTENTS * SF_MIB};
    struct sf_piece pieces[EXTENTS];
    for (size_t i = 0; i < EXTENTS; i++)
        pieces[i] = (struct sf_piece){.segment = &segment,
                                      .chunk = {.offset = i * SF_MIB, .stored_bytes = 1},
                                      .unchecked = true};
    memset(&drive, 0, sizeof drive);
    drive.depth = depth;
    sf_monitor_init(&drive.monitor);
    pthread_t thread;
    OK(sf_thread_start(&thread, "drive", serve, NULL));
    OK(sf_fetch_run(&(struct sf_fetch){.pieces = pieces,
                                       .piece_count = EXTENTS,
                                       .deliver = deliver,
                                       .context = &reads_before_delivery}));
    pthread_join(thread, NULL);
    sf_monitor_destroy(&drive.monitor);
    assert_int_equal(drive.most_queued, depth);
}

TEST(a_local_drive_gets_its_next_reads_before_the_last_ones_are_delivered)
{
    fetch_from(true, 8, 16);
}

TEST(any_other_store_has_a_read_from_every_thread)
{
    fetch_from(false, 12, 12);
}

MAIN(ENTRY(a_local_drive_gets_its_next_reads_before_the_last_ones_are_delivered),
     ENTRY(any_other_store_has_a_read_from_every_thread))
