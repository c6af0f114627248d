/*
 * A descriptor that forked children do not keep. A data-loader worker that did would hold a pruned
 * segment's space, or keep a dead job's connection open.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct sf_descriptor {
    int fd;
    struct sf_descriptor *previous, *next;
};

/* The descriptor must stay where it is until it is closed. */
void sf_descriptor_adopt(struct sf_descriptor *descriptor, int fd);
void sf_descriptor_close(struct sf_descriptor *descriptor);

/* Reads or writes all of `size` at an offset. Returns 0, or an errno: EIO at the end of the file.
 */
int sf_move_at(int fd, bool write, void *data, size_t size, uint64_t offset);
