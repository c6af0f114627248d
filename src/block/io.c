/* Waits for, groups and splits I/O. */
#include "block/io.h"

#include "base/util.h"

uint8_t *sf_allocate_for_io(size_t size)
{
    size = sf_align_up(sf_max(size, 1), SF_IO_ALIGN);
    uint8_t *memory = aligned_alloc(SF_IO_ALIGN, size);
    return memory ? memset(memory, 0, size) : NULL;
}

void sf_io_group_open(struct sf_io_group *group)
{
    group->pending = 0;
    group->error.status = SF_OK;
    sf_monitor_init(&group->monitor);
}

bool sf_io_group_admit(struct sf_io_group *group)
{
    sf_lock(&group->monitor);
    bool admitted = group->error.status == SF_OK;
    group->pending += admitted;
    sf_unlock(&group->monitor);
    return admitted;
}

void sf_io_group_done(struct sf_io *io, sf_status status)
{
    struct sf_io_group *group = io->owner;
    sf_lock(&group->monitor);
    sf_error_keep(&group->error, status);
    group->pending--;
    sf_notify_and_unlock(&group->monitor);
}

sf_status sf_io_group_close(struct sf_io_group *group)
{
    sf_lock(&group->monitor);
    while (group->pending > 0)
        sf_await(&group->monitor);
    sf_unlock(&group->monitor);
    sf_monitor_destroy(&group->monitor);
    return sf_error_raise(&group->error);
}

sf_status sf_io_run(void (*submit)(void *target, struct sf_io *io), void *target, struct sf_io io)
{
    struct sf_io_group group;
    sf_io_group_open(&group);
    io.done = sf_io_group_done;
    io.owner = &group;
    if (io.size > 0 && sf_io_group_admit(&group))
        submit(target, &io);
    return sf_io_group_close(&group);
}

struct sf_io_parts *sf_io_split(struct sf_io *whole, size_t most)
{
    struct sf_io_parts *parts = sf_allocate(1, sizeof *parts + most * sizeof *parts->all);
    if (!parts) {
        whole->done(whole, sf_fail_memory());
        return NULL;
    }
    parts->whole = whole;
    parts->pending = 1;
    pthread_mutex_init(&parts->lock, NULL);
    return parts;
}

static void count_off(struct sf_io_parts *parts, sf_status status)
{
    pthread_mutex_lock(&parts->lock);
    sf_error_keep(&parts->error, status);
    bool last = --parts->pending == 0;
    pthread_mutex_unlock(&parts->lock);
    if (!last)
        return;
    struct sf_io *whole = parts->whole;
    status = sf_error_raise(&parts->error);
    if (parts->conclude)
        status = parts->conclude(parts, status);
    pthread_mutex_destroy(&parts->lock);
    free(parts);
    whole->done(whole, status);
}

static void part_done(struct sf_io *part, sf_status status)
{
    count_off(part->owner, status);
}

struct sf_io *sf_io_next_part(struct sf_io_parts *parts, size_t skip, size_t size, uint64_t offset)
{
    const struct sf_io *whole = parts->whole;
    pthread_mutex_lock(&parts->lock);
    parts->pending++;
    pthread_mutex_unlock(&parts->lock);
    struct sf_io *part = &parts->all[parts->count++];
    *part = (struct sf_io){.data = whole->data + skip,
                           .offset = offset,
                           .size = size,
                           .done = part_done,
                           .owner = parts,
                           .region = whole->region,
                           .write = whole->write,
                           .verified = whole->verified};
    return part;
}

void sf_io_join(struct sf_io_parts *parts)
{
    count_off(parts, SF_OK);
}
