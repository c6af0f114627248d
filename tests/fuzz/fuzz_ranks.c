/* u32 the values of a round, and then the frames that a neighbour in the tree sends for it. */
#include "fuzz/peer.h"
#include "ranks/messages.h"

#include <endian.h>

enum { ROUND = 7, RANKS = 1000, MOST_VALUES = 2 * SF_FRAGMENT_VALUES + 9 };

/* A fragment of round 0 counts as one of the right round. */
static void seal(uint32_t type, uint8_t *body, size_t size)
{
    if (type == SF_FRAME_FRAGMENT && size > 0 && body[0] == 0)
        body[0] = ROUND;
}

/* Some of the sender's values win against these, and some lose. */
static int64_t own_value(size_t index)
{
    return index % 3 == 0 ? INT64_MIN : (int64_t)index - 5;
}

/* A fragment that is taken gives the larger of each pair. One that is refused changes nothing. */
static bool merge(const struct sf_fragment *fragment, struct sf_frame *frame)
{
    struct sf_decoder sent = frame->in;
    bool taken = sf_fragment_merge(fragment, frame) == SF_OK;
    REQUIRE(!taken ||
            (frame->type == SF_FRAME_FRAGMENT && sf_get_u64(&sent) == ROUND &&
             sf_get_u64(&sent) == fragment->count && sf_get_u64(&sent) == fragment->first));
    for (size_t i = fragment->first; i < fragment->count; i++) {
        int64_t theirs = taken && i - fragment->first < SF_FRAGMENT_VALUES
                             ? (int64_t)sf_get_u64(&sent)
                             : INT64_MIN;
        REQUIRE(fragment->values[i] == (theirs > own_value(i) ? theirs : own_value(i)));
    }
    REQUIRE(!taken || (!sent.failed && sent.left == 0));
    return taken;
}

bool fuzz(struct sf_decoder in)
{
    struct sf_fragment fragment = {.round = ROUND, .count = sf_get_u32(&in) % MOST_VALUES};
    REQUIRE((fragment.values = sf_allocate(fragment.count, sizeof *fragment.values)));
    for (size_t i = 0; i < fragment.count; i++)
        fragment.values[i] = own_value(i);
    peer = (struct peer){.in = in, .on_frame = seal};
    struct sf_channel channel = {.open = true};
    struct sf_frame frame;
    uint32_t lost = RANKS;
    while (fragment.first < fragment.count && sf_frame_receive(&channel, &frame) == SF_OK) {
        bool is_loss = sf_loss_decode(&frame, RANKS, &lost);
        REQUIRE(is_loss ? lost < RANKS && frame.type == SF_FRAME_LOSS : lost == RANKS);
        if (is_loss || !merge(&fragment, &frame))
            break;
        fragment.first += SF_FRAGMENT_VALUES;
    }
    free(fragment.values);
    return lost < RANKS || fragment.first >= fragment.count;
}

static void put_frame(struct sf_encoder *seed, struct sf_encoder frame)
{
    uint32_t size = htole32((uint32_t)(frame.size - FRAME_HEADER_BYTES));
    memcpy(frame.data + FRAME_HEADER_BYTES - sizeof size, &size, sizeof size);
    sf_put_bytes(seed, frame.data, frame.size);
    free(frame.data);
}

static struct sf_encoder round_of(uint64_t round, uint32_t count)
{
    static int64_t values[MOST_VALUES] = {3, -9, INT64_MAX};
    struct sf_encoder seed = {0};
    sf_put_u32(&seed, count);
    for (size_t first = 0; first < count; first += SF_FRAGMENT_VALUES)
        put_frame(&seed, sf_fragment_encode(&(struct sf_fragment){round, values, count, first}));
    return seed;
}

static struct sf_encoder loss_of(uint32_t rank)
{
    struct sf_encoder seed = {0};
    sf_put_u32(&seed, 1);
    put_frame(&seed, sf_loss_encode(rank));
    return seed;
}

void make_seeds(void)
{
    struct sf_encoder good[] = {round_of(ROUND, 1), round_of(ROUND, 12),
                                round_of(ROUND, SF_FRAGMENT_VALUES + 2), loss_of(RANKS - 1)};
    struct sf_encoder bad[] = {round_of(ROUND + 1, 12), loss_of(RANKS)};
    for (size_t i = 0; i < SF_COUNT(good); i++)
        add_seed(&good[i]);
    for (size_t i = 0; i < SF_COUNT(bad); i++)
        add_bad_seed(&bad[i]);
}
