/*
 * Host memory in pages that several files may share. The pages lie in memfds that are never mapped,
 * so the OOM killer does not take their holder for the largest process.
 */
#pragma once

#include "base/util.h"

#define SF_PAGE_BYTES (64 * SF_KIB)

/* The kernel lets one thread at a time write to a memfd. */
enum { SF_PAGE_FILES = 8 };

/* Pages count from 1. The caller has one lock for all but sf_page_move(). */
struct sf_pages {
    int files[SF_PAGE_FILES];
    struct sf_page_use {
        uint32_t users, next_free;
    } * all;
    size_t count, capacity, taken;
    uint32_t first_free;
    uint64_t limit_bytes;
};

/* Close them after a failure too. */
sf_status sf_pages_open(struct sf_pages *pages, uint64_t limit_bytes);
void sf_pages_close(struct sf_pages *pages);

/* SF_NO_SPACE at the limit. Unless it is `zeroed`, the page may have an earlier user's bytes. */
sf_status sf_page_take(struct sf_pages *pages, bool zeroed, uint32_t *page);

/* Takes 0 too. Pages are kept for reuse, until the last one is given back. */
void sf_page_give(struct sf_pages *pages, uint32_t page);

sf_status sf_page_move(const struct sf_pages *pages, uint32_t page, size_t skip, bool write,
                       uint8_t *data, size_t size);
