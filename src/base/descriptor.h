/*
 * A descriptor that forked children do not keep. A data-loader worker that did would hold a pruned
 * segment's space, or keep a dead job's connection open.
 */
#pragma once

struct sf_descriptor {
    int fd;
    struct sf_descriptor *previous, *next;
};

/* The descriptor must stay where it is until it is closed. */
void sf_descriptor_adopt(struct sf_descriptor *descriptor, int fd);
void sf_descriptor_close(struct sf_descriptor *descriptor);
