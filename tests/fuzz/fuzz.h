/* What each fuzz_*.c defines, and what it may use. Nothing that it reads comes from a disk. */
#pragma once

#include "base/bytes.h"
#include "base/util.h"

#include <stdio.h>
#include <string.h>

/* Gives one input to the parsers, checks what they make of it, and says whether they took it. */
bool fuzz(struct sf_decoder in);

/* Calls add_seed() with the output of the project's encoders. */
void make_seeds(void);

/* Frees it. fuzz() must take it, which shows that the target gets past the digests. */
void add_seed(struct sf_encoder *seed);
/* The same for one that it must refuse. */
void add_bad_seed(struct sf_encoder *seed);
void add_text_seed(const char *text);

_Noreturn void broken(const char *file, int line, const char *claim);
#define REQUIRE(claim) ((claim) ? (void)0 : broken(__FILE__, __LINE__, #claim))
#define OK(call) REQUIRE((call) == SF_OK)

/* An input may be several parts, with a mark between them that survives insertions. */
#define PART_MARK "\xf5PART"
struct sf_decoder next_part(struct sf_decoder *in);
void end_part(struct sf_encoder *out);

uint8_t next_byte(struct sf_decoder *in);

/* Malloc'd, with no byte to spare, so that ASan sees a read past the end. */
uint8_t *copy_of(struct sf_decoder in);
char *text_of(struct sf_decoder in);

bool same_bytes(struct sf_decoder a, struct sf_decoder b);

static inline struct sf_decoder view_of(const struct sf_encoder *out)
{
    return (struct sf_decoder){.at = out->data, .left = out->size};
}

/* Makes a memfd hold just those bytes. Pass -1 for a new one. */
int fill_memfd(int fd, struct sf_decoder in);
