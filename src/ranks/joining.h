/*
 * How a rank gets its links. A child greets its parent, and is greeted back. Each greeting is a
 * digest of the tree's secret and both ranks, so nothing from a stranger is parsed.
 */
#pragma once

#include "ranks/links.h"

struct sf_joining {
    union sf_address own, parent;
    struct sf_digest secret;
    bool listens; /* only until the children have come */
    struct sf_descriptor listener;
};

/* Finds the address for `where`, as sf_tree_open() takes it, and listens if there are children. */
sf_status sf_joining_open(struct sf_joining *joining, const struct sf_links *links,
                          const char *where);

/* Takes the arguments of sf_tree_connect(). */
sf_status sf_joining_aim(struct sf_joining *joining, const struct sf_links *links,
                         const char *parent_address, const char *secret);

/* On the links' thread. It returns once the rank has all its links. */
sf_status sf_join_tree(struct sf_joining *joining, struct sf_links *links);

/* It may be called again. */
void sf_joining_close(struct sf_joining *joining);
