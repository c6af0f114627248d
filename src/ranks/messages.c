/* Encodes and parses the fragments of a round, and the news of a lost rank. */
#include "ranks/messages.h"

static size_t end_of(const struct sf_fragment *fragment)
{
    return sf_min(fragment->count, fragment->first + SF_FRAGMENT_VALUES);
}

struct sf_encoder sf_fragment_encode(const struct sf_fragment *fragment)
{
    struct sf_encoder out = sf_frame_begin(SF_FRAME_FRAGMENT);
    sf_put_u64(&out, fragment->round);
    sf_put_u64(&out, fragment->count);
    sf_put_u64(&out, fragment->first);
    for (size_t i = fragment->first; i < end_of(fragment); i++)
        sf_put_u64(&out, (uint64_t)fragment->values[i]);
    return out;
}

sf_status sf_fragment_merge(const struct sf_fragment *fragment, struct sf_frame *frame)
{
    struct sf_decoder *in = &frame->in;
    uint64_t round = sf_get_u64(in);
    uint64_t count = sf_get_u64(in);
    uint64_t first = sf_get_u64(in);
    if (frame->type != SF_FRAME_FRAGMENT || in->failed || round != fragment->round ||
        count != fragment->count || first != fragment->first ||
        in->left != (end_of(fragment) - first) * sizeof *fragment->values)
        return sf_fail(SF_RANKS, "its message is no part of round %" PRIu64 ", of %zu values",
                       fragment->round, fragment->count);
    for (size_t i = fragment->first; i < end_of(fragment); i++) {
        int64_t value = (int64_t)sf_get_u64(in);
        if (value > fragment->values[i])
            fragment->values[i] = value;
    }
    return SF_OK;
}

struct sf_encoder sf_loss_encode(uint32_t lost)
{
    struct sf_encoder out = sf_frame_begin(SF_FRAME_LOSS);
    sf_put_u32(&out, lost);
    return out;
}

bool sf_loss_decode(const struct sf_frame *frame, uint32_t ranks, uint32_t *lost)
{
    struct sf_decoder in = frame->in;
    uint32_t rank = sf_get_u32(&in);
    if (frame->type != SF_FRAME_LOSS || in.failed || rank >= ranks)
        return false;
    *lost = rank;
    return true;
}
