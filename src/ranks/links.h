/*
 * A rank's connections in the tree: one to its parent, and one to each of its children. Rank r has
 * the children 4r + 1 to 4r + 4. One thread uses them, and others may only wake or stop it.
 *
 * Nothing here has a time limit that matters, since a round may start long before the slowest rank
 * comes. Whoever waits for a round limits that wait.
 */
#pragma once

#include "base/system.h"
#include "ranks/messages.h"

#include <poll.h>

enum {
    SF_MAX_CHILDREN = 4,
    SF_MAX_CALLERS = 32, /* connections that have yet to show whose they are */
};

struct sf_link {
    struct sf_channel channel;
    uint32_t rank;
    struct sf_digest greeting; /* of which `heard_bytes` have come */
    size_t heard_bytes;
};

struct sf_links {
    uint32_t rank, ranks;
    uint32_t lost;             /* whom the neighbours are told of; at first, this rank */
    struct sf_descriptor bell; /* an eventfd */
    struct sf_monitor monitor; /* guards what follows, which the links' thread may read without */
    union {
        struct sf_link *all[1 + SF_MAX_CHILDREN]; /* NULL where there is none, or none yet */
        struct {
            struct sf_link *parent, *children[SF_MAX_CHILDREN];
        };
    };
    _Atomic bool stopped;
};

static inline uint32_t sf_parent_of(uint32_t rank)
{
    return rank > 0 ? (rank - 1) / SF_MAX_CHILDREN : 0;
}

static inline uint32_t sf_first_child(const struct sf_links *links)
{
    return links->rank * SF_MAX_CHILDREN + 1;
}

static inline uint32_t sf_child_count(const struct sf_links *links)
{
    uint32_t first = sf_first_child(links);
    return first < links->ranks ? (uint32_t)sf_min(links->ranks - first, SF_MAX_CHILDREN) : 0;
}

sf_status sf_links_init(struct sf_links *links, uint32_t rank, uint32_t ranks);
void sf_links_destroy(struct sf_links *links);

/* Takes over `fd`, which must not block, also if it fails. */
sf_status sf_link_adopt(int fd, struct sf_link **link);

/* Sets it to NULL, which it may be already. */
void sf_link_free(struct sf_link **link);

/* Moves a link that has been greeted to its place, as that rank's. */
void sf_links_add(struct sf_links *links, uint32_t rank, struct sf_link **link);

/*
 * Waits for one of at most 1 + SF_MAX_CALLERS events, or for sf_links_wake(). It fails if a
 * neighbour hangs up meanwhile, or the links are stopped.
 */
sf_status sf_links_await(struct sf_links *links, struct pollfd *wanted, size_t count);

sf_status sf_links_send(struct sf_links *links, struct sf_link *to,
                        const struct sf_fragment *fragment);
sf_status sf_links_merge(struct sf_links *links, struct sf_link *from,
                         const struct sf_fragment *fragment);

/* Tells the neighbours who is lost, and closes the links. They then do the same. */
void sf_links_hang_up(struct sf_links *links);

/* From any thread. Stopping makes every wait fail, now and later. */
void sf_links_wake(struct sf_links *links);
void sf_links_stop(struct sf_links *links);
