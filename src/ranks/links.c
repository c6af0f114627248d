/* Sends and receives on a rank's links, and watches all of them for a rank that has ended. */
#include "ranks/links.h"

#include <sys/eventfd.h>

/* About the longest pause between keepalive probes that Linux takes. */
enum { SILENCE_SECONDS = 8 * 3600 };

sf_status sf_links_init(struct sf_links *links, uint32_t rank, uint32_t ranks)
{
    int bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (bell < 0)
        return sf_fail_errno(errno, "cannot make an eventfd");
    *links = (struct sf_links){.rank = rank, .ranks = ranks, .lost = rank};
    sf_descriptor_adopt(&links->bell, bell);
    sf_monitor_init(&links->monitor);
    return SF_OK;
}

void sf_links_destroy(struct sf_links *links)
{
    sf_descriptor_close(&links->bell);
    sf_monitor_destroy(&links->monitor);
}

sf_status sf_link_adopt(int fd, struct sf_link **link)
{
    *link = sf_allocate(1, sizeof **link);
    if (!*link) {
        close(fd);
        return sf_fail_memory();
    }
    sf_channel_adopt(&(*link)->channel, fd, SILENCE_SECONDS);
    return SF_OK;
}

void sf_link_free(struct sf_link **link)
{
    if (*link)
        sf_channel_close(&(*link)->channel);
    free(*link);
    *link = NULL;
}

void sf_links_add(struct sf_links *links, uint32_t rank, struct sf_link **link)
{
    (*link)->rank = rank;
    sf_lock(&links->monitor);
    links->all[rank < links->rank ? 0 : 1 + rank - sf_first_child(links)] = *link;
    sf_unlock(&links->monitor);
    *link = NULL;
}

static sf_status lose_rank(struct sf_links *links, uint32_t lost)
{
    links->lost = lost;
    return sf_fail(SF_RANKS,
                   "rank %" PRIu32 " lost touch with another rank, which has ended or closed its "
                   "Checkpointer. Look at the log of rank %" PRIu32,
                   links->rank, lost);
}

/* The neighbour is the lost one, unless the last that it sent names another. */
static sf_status lose_link(struct sf_links *links, struct sf_link *link)
{
    uint32_t lost = link->rank;
    struct sf_frame frame;
    link->channel.silence_seconds = 0;
    while (sf_frame_receive(&link->channel, &frame) == SF_OK &&
           !sf_loss_decode(&frame, links->ranks, &lost))
        continue;
    return lose_rank(links, lost);
}

sf_status sf_links_await(struct sf_links *links, struct pollfd *wanted, size_t count)
{
    enum { BELL = SF_COUNT(links->all), WANTED };
    struct pollfd all[WANTED + 1 + SF_MAX_CALLERS];
    for (size_t i = 0; i < BELL; i++)
        all[i] = (struct pollfd){.fd = links->all[i] ? links->all[i]->channel.socket.fd : -1,
                                 .events = POLLRDHUP};
    all[BELL] = (struct pollfd){.fd = links->bell.fd, .events = POLLIN};
    for (size_t i = 0; i < count; i++)
        all[WANTED + i] = wanted[i];
    while (poll(all, WANTED + count, links->stopped ? 0 : -1) < 0)
        if (errno != EINTR)
            return sf_fail_errno(errno, "cannot wait for the other ranks");
    if (all[BELL].revents)
        eventfd_read(links->bell.fd, &(eventfd_t){0});
    if (links->stopped)
        return lose_rank(links, links->rank);

    bool ready = false;
    for (size_t i = 0; i < count; i++)
        ready |= (wanted[i].revents = all[WANTED + i].revents) != 0;
    /* What has come goes first: a parent may hang up as soon as it has sent a result. */
    for (size_t i = 0; !ready && i < BELL; i++)
        if (links->all[i] && all[i].revents)
            return lose_link(links, links->all[i]);
    return SF_OK;
}

sf_status sf_links_send(struct sf_links *links, struct sf_link *to,
                        const struct sf_fragment *fragment)
{
    struct sf_encoder out = sf_fragment_encode(fragment);
    if (out.failed) {
        free(out.data);
        return sf_fail_memory();
    }
    return sf_frame_send(&to->channel, &out) == SF_OK ? SF_OK : lose_link(links, to);
}

sf_status sf_links_merge(struct sf_links *links, struct sf_link *from,
                         const struct sf_fragment *fragment)
{
    struct pollfd wanted = {.fd = from->channel.socket.fd, .events = POLLIN};
    while (!wanted.revents)
        SF_TRY(sf_links_await(links, &wanted, 1));
    struct sf_frame frame;
    uint32_t lost = from->rank;
    if (sf_frame_receive(&from->channel, &frame) != SF_OK ||
        sf_loss_decode(&frame, links->ranks, &lost))
        return lose_rank(links, lost);
    if (sf_fragment_merge(fragment, &frame) == SF_OK)
        return SF_OK;
    sf_error_prefix("rank %" PRIu32 " is out of step with rank %" PRIu32, from->rank, links->rank);
    sf_error_append(". Run the same version of stillframe, and make the same Checkpointer calls, "
                    "on every rank");
    return SF_RANKS;
}

void sf_links_hang_up(struct sf_links *links)
{
    sf_lock(&links->monitor);
    for (size_t i = 0; i < SF_COUNT(links->all); i++) {
        if (!links->all[i])
            continue;
        struct sf_encoder out = sf_loss_encode(links->lost);
        links->all[i]->channel.silence_seconds = 0;
        (void)sf_frame_send(&links->all[i]->channel, &out);
        sf_link_free(&links->all[i]);
    }
    sf_unlock(&links->monitor);
}

void sf_links_wake(struct sf_links *links)
{
    eventfd_write(links->bell.fd, 1);
}

void sf_links_stop(struct sf_links *links)
{
    sf_lock(&links->monitor);
    links->stopped = true;
    for (size_t i = 0; i < SF_COUNT(links->all); i++)
        if (links->all[i])
            sf_channel_break(&links->all[i]->channel);
    sf_unlock(&links->monitor);
    sf_links_wake(links);
}
