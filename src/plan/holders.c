/*
 * A word for each tensor of each rank would be too much to gather. So a rank sorts its buffers into
 * families that are spread over the ranks in the same way, and gives one word for each family.
 */
#include "plan/holders.h"

struct family {
    uint64_t signature; /* the sum of its buffers' identities */
    uint64_t holders;
    uint32_t holder_count;
    const struct member *first, *end;
};

struct member {
    uint64_t kin;
    size_t buffer;
};

/*
 * Shards belong together if they are the same box of the same shape. Whole tensors do if they are
 * in the same entry of the state, since all ranks may hold a model while they share its optimizer.
 */
static uint64_t kin_of(const struct sf_tensor *tensor)
{
    const char *slash = strchr(tensor->name, '/');
    uint64_t box = sf_hash_box(tensor);
    return box ? box : sf_digest_of(tensor->name, slash ? (size_t)(slash - tensor->name) : 0).low;
}

/* Both structs begin with the word that they are sorted by. */
static int word_order(const void *a, const void *b)
{
    return SF_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

static size_t form_families(const struct sf_plan *plan, struct member *members,
                            struct family *families)
{
    size_t member_count = 0, count = 0;
    for (size_t i = 0; i < plan->manifest.buffer_count; i++)
        if (plan->buffers[i].replicable)
            members[member_count++] = (struct member){
                kin_of(&plan->manifest.tensors[plan->buffers[i].first_tensor].tensor), i};
    sf_sort(members, member_count, sizeof *members, word_order);
    for (const struct member *at = members; at < members + member_count; at++) {
        if (at == members || at->kin != at[-1].kin)
            families[count++].first = at;
        families[count - 1].signature += plan->buffers[at->buffer].identity;
        families[count - 1].end = at + 1;
    }
    sf_sort(families, count, sizeof *families, word_order);
    return count;
}

static void note_holders(const struct sf_rows *signatures, struct family *families, size_t count,
                         uint64_t *holders)
{
    for (size_t i = 0; i < signatures->count * signatures->width; i++) {
        struct family *family =
            sf_find(&signatures->words[i], families, count, sizeof *families, word_order);
        if (family) {
            family->holders = sf_mix(family->holders, i / signatures->width, 0);
            family->holder_count++;
        }
    }
    for (const struct family *family = families; family < families + count; family++)
        for (const struct member *at = family->first; at < family->end; at++)
            holders[at->buffer] = family->holder_count > 1 ? family->holders | 1 : 0;
}

sf_status sf_find_holders(struct sf_ranks *ranks, struct sf_round round, sf_status status,
                          const struct sf_plan *plan, uint64_t *holders)
{
    size_t most = status == SF_OK ? plan->manifest.buffer_count : 0, count = 0;
    struct member *members = sf_allocate(most, sizeof *members);
    struct family *families = sf_allocate(most, sizeof *families);
    uint64_t *own = sf_allocate(most, sizeof *own);
    if (status == SF_OK && members && families && own)
        count = form_families(plan, members, families);
    else if (status == SF_OK)
        status = sf_fail_memory();
    for (size_t i = 0; i < count; i++)
        own[i] = families[i].signature;
    struct sf_rows signatures;
    status = sf_ranks_gather_rows(ranks, round, status, own, count, &signatures);
    if (status == SF_OK && count > 0)
        note_holders(&signatures, families, count, holders);
    free(signatures.words);
    free(own);
    free(families);
    free(members);
    return status;
}
