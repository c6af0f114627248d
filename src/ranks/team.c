/* Rounds, votes and broadcasts, all built on the team's one collective. */
#include "ranks/team.h"

#include "base/util.h"

enum { MESSAGE_WORDS = 256 };

/*
 * The call and the step are sent plain and inverted, so that the maximum gives their minimum too.
 */
enum { CALL = SF_ROUND_VALUES, LEAST_CALL, STEP, LEAST_STEP, ROUND_WORDS };

sf_status sf_ranks_init(struct sf_ranks *ranks, const struct sf_team *team)
{
    *ranks = (struct sf_ranks){.team = {.ranks = 1, .node_ranks = 1}};
    if (!team)
        return SF_OK;
    if (team->rank >= team->ranks || team->ranks > SF_MAX_RANKS || team->node_ranks == 0 ||
        team->ranks % team->node_ranks != 0 || !team->start_max || !team->finish_max)
        return sf_fail(SF_INVALID,
                       "the team is not valid. Give both functions, a rank below ranks, at most %d "
                       "ranks, and a node_ranks that divides them",
                       SF_MAX_RANKS);
    ranks->team = *team;
    return SF_OK;
}

/* The team's numbers are signed, as those of every collective library are. */
static int64_t *flip_signs(uint64_t *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        values[i] ^= (uint64_t)1 << 63;
    return (int64_t *)values;
}

static sf_status break_up(struct sf_ranks *ranks, sf_status status)
{
    sf_error_keep(&ranks->broken, status);
    return status;
}

static sf_status send_words(struct sf_ranks *ranks, uint64_t *words, size_t count)
{
    SF_TRY(sf_error_raise(&ranks->broken));
    char problem[SF_MESSAGE_BYTES] = "";
    return ranks->team.start_max(ranks->team.context, flip_signs(words, count), count, problem,
                                 sizeof problem - 1)
               ? SF_OK
               : break_up(ranks, sf_fail(SF_RANKS, "%s", problem));
}

static sf_status receive_words(struct sf_ranks *ranks, uint64_t *words, size_t count)
{
    char problem[SF_MESSAGE_BYTES] = "";
    if (!ranks->team.finish_max(ranks->team.context, (int64_t *)words, count, problem,
                                sizeof problem - 1))
        return break_up(ranks, sf_fail(SF_RANKS, "%s", problem));
    flip_signs(words, count);
    return SF_OK;
}

static sf_status send_round(struct sf_ranks *ranks, struct sf_round round, const uint64_t *values)
{
    uint64_t words[ROUND_WORDS] = {[CALL] = round.call,
                                   [LEAST_CALL] = ~(uint64_t)round.call,
                                   [STEP] = (uint64_t)round.step,
                                   [LEAST_STEP] = ~(uint64_t)round.step};
    memcpy(words, values, SF_ROUND_VALUES * sizeof *values);
    return send_words(ranks, words, ROUND_WORDS);
}

static struct sf_short_text describe(uint64_t call, uint64_t step)
{
    static const char *const names[] = {"Checkpointer", "restore", "step", "save"};
    struct sf_short_text out;
    const char *name = names[sf_min(call, SF_CALL_SAVE)];
    if (call < SF_CALL_STEP)
        snprintf(out.text, sizeof out.text, "%s()", name);
    else
        snprintf(out.text, sizeof out.text, "%s(%" PRIu64 ")", name, step);
    return out;
}

static uint64_t another(uint64_t ours, uint64_t most, uint64_t least)
{
    return most != ours ? most : least;
}

static sf_status receive_round(struct sf_ranks *ranks, struct sf_round round, uint64_t *values)
{
    uint64_t words[ROUND_WORDS];
    SF_TRY(receive_words(ranks, words, ROUND_WORDS));
    memcpy(values, words, SF_ROUND_VALUES * sizeof *values);
    if (words[CALL] == ~words[LEAST_CALL] && words[STEP] == ~words[LEAST_STEP])
        return SF_OK;
    return break_up(ranks,
                    sf_fail(SF_RANKS,
                            "rank %" PRIu32 " called %s where another called %s. Make the same "
                            "Checkpointer calls on every rank",
                            ranks->team.rank, describe(round.call, (uint64_t)round.step).text,
                            describe(another(round.call, words[CALL], ~words[LEAST_CALL]),
                                     another((uint64_t)round.step, words[STEP], ~words[LEAST_STEP]))
                                .text));
}

static sf_status settle(struct sf_ranks *ranks)
{
    if (!ranks->under_way)
        return SF_OK;
    ranks->under_way = false;
    SF_TRY(receive_round(ranks, ranks->started, ranks->answer));
    ranks->answered = true;
    return SF_OK;
}

sf_status sf_ranks_max(struct sf_ranks *ranks, struct sf_round round,
                       uint64_t values[SF_ROUND_VALUES])
{
    if (!sf_ranks_are_several(ranks))
        return SF_OK;
    SF_TRY(settle(ranks));
    SF_TRY(send_round(ranks, round, values));
    return receive_round(ranks, round, values);
}

sf_status sf_ranks_max_many(struct sf_ranks *ranks, uint64_t *values, size_t count)
{
    if (!sf_ranks_are_several(ranks))
        return SF_OK;
    SF_TRY(send_words(ranks, values, count));
    return receive_words(ranks, values, count);
}

sf_status sf_ranks_start(struct sf_ranks *ranks, struct sf_round round,
                         const uint64_t values[SF_ROUND_VALUES])
{
    SF_TRY(settle(ranks));
    SF_TRY(send_round(ranks, round, values));
    ranks->started = round;
    ranks->under_way = true;
    return SF_OK;
}

sf_status sf_ranks_collect(struct sf_ranks *ranks, uint64_t values[SF_ROUND_VALUES], bool *found)
{
    SF_TRY(settle(ranks));
    *found = ranks->answered;
    ranks->answered = false;
    memcpy(values, ranks->answer, sizeof ranks->answer);
    return SF_OK;
}

static uint64_t severity(sf_status status)
{
    return status == SF_OK ? 0 : status == SF_EMPTY ? 1 : status == SF_DAMAGED ? 2 : 3;
}

sf_status sf_ranks_vote(struct sf_ranks *ranks, struct sf_round round, sf_status status)
{
    if (!sf_ranks_are_several(ranks))
        return status;
    struct sf_error own = {0};
    sf_error_keep(&own, status);
    /* Of the ranks with the worst outcome, the lowest gives its message. */
    uint64_t ballot[SF_ROUND_VALUES] = {severity(status) << 48 |
                                        (uint64_t)(SF_MAX_RANKS - ranks->team.rank) << 16 | status};
    SF_TRY(sf_ranks_max(ranks, round, ballot));
    sf_status worst = (sf_status)(ballot[0] & UINT16_MAX);
    uint32_t speaker = SF_MAX_RANKS - (uint32_t)(ballot[0] >> 16);
    if (worst == SF_OK)
        return SF_OK;

    uint64_t message[MESSAGE_WORDS + 1] = {0};
    if (speaker == ranks->team.rank)
        memcpy(message, own.message, strnlen(own.message, MESSAGE_WORDS * sizeof *message));
    SF_TRY(sf_ranks_max_many(ranks, message, MESSAGE_WORDS));
    if (severity(status) == severity(worst))
        return sf_error_raise(&own);
    return sf_fail(worst, "on rank %" PRIu32 ", %s", speaker, (const char *)message);
}

sf_status sf_ranks_broadcast(struct sf_ranks *ranks, struct sf_round round,
                             struct sf_encoder *bytes)
{
    uint64_t size[SF_ROUND_VALUES] = {bytes->size};
    SF_TRY(sf_ranks_max(ranks, round, size));
    if (size[0] == 0)
        return SF_OK;
    size_t count = sf_divide_up(size[0], sizeof(uint64_t));
    uint64_t *words = sf_allocate(count, sizeof *words);
    if (words && bytes->size > 0)
        memcpy(words, bytes->data, bytes->size);
    free(bytes->data);
    *bytes = (struct sf_encoder){.data = (uint8_t *)words, .size = size[0], .capacity = size[0]};
    SF_TRY(sf_ranks_vote(ranks, round, words ? SF_OK : sf_fail_memory()));
    return sf_ranks_max_many(ranks, words, count);
}

/* Each rank fills its own place and leaves the others zero, so the maximum gathers them. */
sf_status sf_ranks_gather(struct sf_ranks *ranks, struct sf_round round, const void *own,
                          size_t size, void **all)
{
    size_t count = sf_divide_up(ranks->team.ranks * size, sizeof(uint64_t));
    uint8_t *bytes = *all = sf_allocate(count, sizeof(uint64_t));
    SF_TRY(sf_ranks_vote(ranks, round, bytes ? SF_OK : sf_fail_memory()));
    SF_CHECK_MEMORY(bytes);
    memcpy(bytes + ranks->team.rank * size, own, size);
    return sf_ranks_max_many(ranks, *all, count);
}

sf_status sf_ranks_gather_rows(struct sf_ranks *ranks, struct sf_round round, sf_status status,
                               const uint64_t *own, size_t width, struct sf_rows *rows)
{
    uint64_t most[SF_ROUND_VALUES] = {width, status != SF_OK};
    *rows = (struct sf_rows){.count = ranks->team.ranks};
    SF_TRY(sf_ranks_max(ranks, round, most));
    if (most[1])
        return sf_ranks_vote(ranks, round, status);
    if (most[0] == 0)
        return SF_OK;
    rows->width = most[0];
    rows->words = sf_allocate(rows->count * rows->width, sizeof *rows->words);
    SF_TRY(sf_ranks_vote(ranks, round, rows->words ? SF_OK : sf_fail_memory()));
    SF_CHECK_MEMORY(rows->words);
    memcpy(rows->words + ranks->team.rank * rows->width, own, width * sizeof *own);
    return sf_ranks_max_many(ranks, rows->words, rows->count * rows->width);
}
