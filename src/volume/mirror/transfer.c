/*
 * One queue, from which each member's threads take what that member can do. A write is one task for
 * each copy. A read goes to whichever holder is free first, so a slow one gets few.
 *
 * A task is an sf_io: `target` is its segment, and `transferred` the members that may take it.
 */
#include "base/log.h"
#include "volume/mirror/group.h"

#define MEASURE_SECONDS 10.0       /* for which a member's pace is believed */
#define SLOW_SECONDS_PER_MIB 0.002 /* no faster than this is ever called slow */
enum { SLOW_FACTOR = 4, TASKS_PER_MEMBER = 64 };

void sf_copies_drop(struct sf_copies *copies, size_t member, sf_status status)
{
    struct sf_group *group = copies->mirror->group;
    sf_member_blame(&group->members[member], status);
    sf_lock(&group->monitor);
    if (copies->live & sf_just(member) && group->roster.present & sf_just(member))
        sf_warn("gave up the copy of %s on %s: %s", copies->base.name,
                sf_member_name(&group->members[member]), sf_error_message());
    copies->live &= ~sf_just(member);
    /* SF_NOT_FOUND and SF_EXISTS would be taken to be about the snapshot, so they become SF_IO. */
    copies->failure = status == SF_NOT_FOUND || status == SF_EXISTS ? SF_IO : status;
    snprintf(copies->why, sizeof copies->why, "%s", sf_error_message());
    sf_unlock(&group->monitor);
}

/* The callers of these three hold the monitor. */
static double pace_of(const struct sf_member *member)
{
    return sf_now_seconds() - member->measured_at < MEASURE_SECONDS ? member->seconds_per_byte : 0;
}

static sf_members readable(const struct sf_copies *copies, sf_members untried)
{
    const struct sf_group *group = copies->mirror->group;
    sf_members holders = copies->live & untried, quick = 0;
    if (holders & group->roster.present)
        holders &= group->roster.present;
    double best = 1;
    SF_EACH (member, holders)
        if (pace_of(&group->members[member]) > 0)
            best = sf_earlier(best, pace_of(&group->members[member]));
    SF_EACH (member, holders)
        if (pace_of(&group->members[member]) <= SLOW_FACTOR * best + SLOW_SECONDS_PER_MIB / SF_MIB)
            quick |= sf_just(member);
    return quick;
}

/* Until its pace is known, a member gets one read at a time that another could do. */
static struct sf_io *take_task(struct sf_member *member)
{
    struct sf_group *group = member->group;
    sf_members itself = sf_just((size_t)(member - group->members));
    bool wary = member->reading > 0 && pace_of(member) == 0;
    struct sf_io *before = NULL, *task = group->first;
    for (; task && !(task->transferred == itself || (task->transferred & itself && !wary));
         task = task->next)
        before = task;
    if (!task)
        return NULL;
    *(before ? &before->next : &group->first) = task->next;
    if (group->last == task)
        group->last = before;
    if (group->queued-- == TASKS_PER_MEMBER * group->count)
        sf_notify(&group->monitor);
    return task;
}

sf_members sf_copies_readable(struct sf_copies *copies, sf_members untried)
{
    sf_lock(&copies->mirror->group->monitor);
    sf_members members = readable(copies, untried);
    sf_unlock(&copies->mirror->group->monitor);
    return members;
}

sf_status sf_copies_raise_failure(struct sf_copies *copies)
{
    sf_lock(&copies->mirror->group->monitor);
    sf_status status =
        copies->live ? SF_OK : sf_fail(sf_never_ok(copies->failure), "%s", copies->why);
    sf_unlock(&copies->mirror->group->monitor);
    return status;
}

static sf_status write_copy(struct sf_copies *copies, size_t member, const struct sf_io *io)
{
    sf_status status = sf_copies_readable(copies, sf_just(member))
                           ? sf_segment_transfer(copies->on[member], *io)
                           : SF_OK;
    if (status != SF_OK)
        sf_copies_drop(copies, member, status);
    return sf_copies_raise_failure(copies);
}

/* After a failure it goes on to the other copies on this thread. */
static sf_status read_copy(struct sf_copies *copies, size_t member, const struct sf_io *io)
{
    for (sf_members untried = ~(sf_members)0;;) {
        sf_status status = sf_segment_transfer(copies->on[member], *io);
        untried &= ~sf_just(member);
        sf_members others = status == SF_OK ? 0 : sf_copies_readable(copies, untried);
        sf_member_blame(&copies->mirror->group->members[member], status);
        if (!others)
            return status;
        if (status == SF_DAMAGED)
            sf_copies_warn_of_damage(copies, member);
        member = sf_first_of(others);
    }
}

static sf_status carry_out(size_t member, const struct sf_io *task)
{
    return (task->write ? write_copy : read_copy)(task->target, member, task);
}

/*
 * The caller holds the monitor. Reads that share a drive take longer, and a small one is mostly
 * latency.
 */
static void note_pace(struct sf_member *member, double seconds, size_t size, size_t sharing)
{
    double pace = seconds / (double)(sharing * (size + SF_MIB)), before = pace_of(member);
    member->seconds_per_byte = before == 0 ? pace : (3 * before + pace) / 4;
    member->measured_at = sf_now_seconds();
    if (before == 0)
        pthread_cond_broadcast(&member->wanted);
}

static void *work(void *context)
{
    struct sf_member *member = context;
    struct sf_group *group = member->group;
    sf_lock(&group->monitor);
    while (!group->stopping) {
        struct sf_io *task = take_task(member);
        if (!task) {
            pthread_cond_wait(&member->wanted, &group->monitor.mutex);
            continue;
        }
        bool read = !task->write;
        size_t sharing = member->reading += read;
        member->working++;
        sf_unlock(&group->monitor);
        double started_at = sf_now_seconds();
        sf_status status = carry_out((size_t)(member - group->members), task);
        if (read) {
            sf_lock(&group->monitor);
            note_pace(member, sf_now_seconds() - started_at, task->size,
                      sf_max(sharing, member->reading--));
            sf_unlock(&group->monitor);
        }
        task->done(task, status);
        sf_lock(&group->monitor);
        member->working--;
    }
    sf_unlock(&group->monitor);
    return NULL;
}

/* For one more task. They start as they are needed, since a machine may have many ranks. */
static bool has_workers(struct sf_member *member)
{
    if (member->worker_count < sf_min(SF_WORKERS, member->working + member->group->queued + 1) &&
        sf_thread_start(&member->workers[member->worker_count], "sf-mirror", work, member) == SF_OK)
        member->worker_count++;
    if (member->worker_count == 0)
        sf_warn_once("using a mirror's members one at a time, which is slower: %s",
                     sf_error_message());
    return member->worker_count > 0;
}

static void dispatch(struct sf_copies *copies, struct sf_io *task, sf_members takers)
{
    struct sf_group *group = copies->mirror->group;
    task->target = copies;
    task->transferred = 0;
    task->next = NULL;
    sf_lock(&group->monitor);
    SF_EACH (member, takers)
        if (has_workers(&group->members[member]))
            task->transferred |= sf_just(member);
    sf_members staffed = task->transferred;
    if (staffed) {
        while (group->queued >= TASKS_PER_MEMBER * group->count)
            sf_await(&group->monitor);
        *(group->first ? &group->last->next : &group->first) = task;
        group->last = task;
        group->queued++;
    }
    SF_EACH (member, staffed)
        pthread_cond_signal(&group->members[member].wanted);
    sf_unlock(&group->monitor);
    if (!staffed)
        task->done(task, carry_out(sf_first_of(takers), task));
}

void sf_copies_submit(struct sf_segment *segment, struct sf_io *io)
{
    struct sf_copies *copies = (struct sf_copies *)segment;
    sf_lock(&copies->mirror->group->monitor);
    sf_members live = copies->live, takers = readable(copies, live);
    bool unsealed = copies->unsealed;
    sf_unlock(&copies->mirror->group->monitor);
    bool intact;
    struct sf_io_parts *parts;
    sf_status status = live ? sf_segment_check_range(segment, io->write, io->offset, io->size)
                            : sf_copies_raise_failure(copies);
    if (!live || status != SF_OK) {
        io->done(io, status);
    } else if (io->write && !unsealed) {
        io->done(io, sf_fail(SF_INVALID, "cannot write %s: it is sealed", segment->name));
    } else if (!io->write && io->verified && !unsealed && sf_size_of(live) > 1) {
        struct sf_index index = {0};
        status = sf_copies_read_verified(copies, io, &index, &intact);
        free(index.chunks);
        io->done(io, status);
    } else if (!io->write) {
        dispatch(copies, io, takers);
    } else if ((parts = sf_io_split(io, sf_size_of(live)))) {
        SF_EACH (member, live)
            dispatch(copies, sf_io_next_part(parts, 0, io->size, io->offset), sf_just(member));
        sf_io_join(parts);
    }
}

void sf_group_stop_workers(struct sf_group *group)
{
    sf_lock(&group->monitor);
    group->stopping = true;
    for (size_t i = 0; i < group->count; i++)
        pthread_cond_broadcast(&group->members[i].wanted);
    sf_unlock(&group->monitor);
    for (size_t i = 0; i < group->count; i++)
        sf_threads_join(group->members[i].workers, group->members[i].worker_count);
}
