/* Hands out pages, counts their users, and reads and writes them. */
#include "volume/memory/pages.h"

#include "base/descriptor.h"

#include <sys/mman.h>

sf_status sf_pages_open(struct sf_pages *self, uint64_t limit_bytes)
{
    *self = (struct sf_pages){.limit_bytes = limit_bytes};
    memset(self->files, -1, sizeof self->files);
    for (size_t i = 0; i < SF_PAGE_FILES; i++)
        if ((self->files[i] = memfd_create("stillframe-copies", MFD_CLOEXEC)) < 0)
            return sf_fail_errno(errno, "cannot make a memfd");
    return SF_OK;
}

void sf_pages_close(struct sf_pages *self)
{
    for (size_t i = 0; i < SF_PAGE_FILES && self->files[i] >= 0; i++)
        close(self->files[i]);
    free(self->all);
}

static int file_of(const struct sf_pages *self, uint32_t page)
{
    return self->files[(page - 1) % SF_PAGE_FILES];
}

static uint64_t place_of(uint32_t page)
{
    return (page - 1) / SF_PAGE_FILES * SF_PAGE_BYTES;
}

static sf_status add_page(struct sf_pages *self)
{
    SF_TRY(sf_grow(&self->all, self->count, &self->capacity, sizeof *self->all));
    self->all[self->count++] = (struct sf_page_use){0};
    self->first_free = (uint32_t)self->count;
    return SF_OK;
}

sf_status sf_page_take(struct sf_pages *self, bool zeroed, uint32_t *page)
{
    static uint8_t zeros[SF_PAGE_BYTES];
    if (self->taken >= sf_min(self->limit_bytes / SF_PAGE_BYTES, UINT32_MAX))
        return sf_fail(SF_NO_SPACE, "the %s of memory that it may use is full",
                       sf_format_bytes(self->limit_bytes).text);
    if (!self->first_free)
        SF_TRY(add_page(self));
    if (zeroed)
        SF_TRY(sf_page_move(self, self->first_free, 0, true, zeros, sizeof zeros));
    *page = self->first_free;
    self->first_free = self->all[*page - 1].next_free;
    self->all[*page - 1].users = 1;
    self->taken++;
    return SF_OK;
}

void sf_page_give(struct sf_pages *self, uint32_t page)
{
    if (!page || --self->all[page - 1].users > 0)
        return;
    self->all[page - 1].next_free = self->first_free;
    self->first_free = page;
    if (--self->taken > 0)
        return;
    for (size_t i = 0; i < SF_PAGE_FILES; i++)
        if (ftruncate(self->files[i], 0) != 0)
            return;
    self->count = self->first_free = 0;
}

sf_status sf_page_move(const struct sf_pages *self, uint32_t page, size_t skip, bool write,
                       uint8_t *data, size_t size)
{
    int failure = sf_move_at(file_of(self, page), write, data, size, place_of(page) + skip);
    return failure ? sf_fail_errno(failure, "cannot %s a memfd", write ? "write to" : "read")
                   : SF_OK;
}
