/* A hub and its members in one process, on real TLS connections. */
#include "base/system.h"
#include "supervisor/peers.h"
#include "support/served.h"

enum { MEMBERS = 5 };

static struct sf_invitation invitation;
static struct sf_peers *peers[MEMBERS + 1];

static void meet(void)
{
    invitation = (struct sf_invitation){0};
    OK(sf_random_secret(invitation.secret, sizeof invitation.secret));
    REQUIRE(sf_address_parse("127.0.0.1", 0, &invitation.hub));
    for (uint32_t i = 0; i <= MEMBERS; i++) {
        invitation.rank = 8 * i;
        OK(sf_peers_meet(&invitation, &peers[i]));
    }
}

static void leave(size_t number, bool with_farewell)
{
    sf_peers_leave(peers[number], with_farewell);
    peers[number] = NULL;
}

static void all_leave(void)
{
    for (size_t i = 0; i <= MEMBERS; i++)
        leave(i, true);
}

static uint64_t heard(size_t number, enum sf_fact fact)
{
    return sf_peers_heard(peers[number]).of[fact];
}

TEST(whatever_the_order_of_telling_every_member_comes_to_hear_the_merged_facts)
{
    struct sf_facts own[MEMBERS + 1] = {0};
    uint64_t seed = 1;
    meet();
    for (size_t round = 0; round < rounds(20); round++) {
        for (int told = 0; told < 30; told++) {
            size_t teller = next_random(&seed) % (MEMBERS + 1);
            enum sf_fact fact = (enum sf_fact)(next_random(&seed) % SF_FACTS);
            own[teller].of[fact] += fact == SF_STOP_SIGNAL ? 0 : next_random(&seed) % 5;
            sf_peers_tell(peers[teller], &own[teller]);
        }
        for (enum sf_fact fact = 0; fact < SF_FACTS; fact++) {
            uint64_t expected = own[0].of[fact];
            for (size_t i = 1; i <= MEMBERS; i++)
                expected = (fact < SF_FINISHED ? sf_max : sf_min)(expected, own[i].of[fact]);
            for (size_t i = 1; i <= MEMBERS; i++)
                EVENTUALLY(heard(i, fact) == expected);
        }
    }
    all_leave();
}

TEST(leaving_with_no_farewell_is_a_loss_and_nobody_waits_for_one_that_has_left)
{
    struct sf_facts ended = {{[SF_ENDED] = 1}};
    meet();
    for (size_t i = 0; i < MEMBERS - 1; i++)
        sf_peers_tell(peers[i], &ended);
    leave(MEMBERS, true);
    leave(MEMBERS - 1, false);
    EVENTUALLY(heard(1, SF_ENDED) == 1);
    REQUIRE(heard(1, SF_LOSSES) == sf_fact_pair(1, 8 * (MEMBERS - 1)));
    leave(0, false);
    EVENTUALLY(heard(1, SF_LOSSES) == sf_fact_pair(2, 0));
    REQUIRE(heard(1, SF_ENDED) == UINT64_MAX);
    all_leave();
}

TEST(one_without_the_secret_is_refused_and_changes_nothing)
{
    struct sf_peers *stranger;
    meet();
    invitation.secret[0] ^= 1;
    FAILS(sf_peers_meet(&invitation, &stranger), SF_DENIED, "share no key");
    for (size_t i = 0; i <= MEMBERS; i++)
        sf_peers_tell(peers[i], &(struct sf_facts){{[SF_ENDED] = 1}});
    EVENTUALLY(heard(1, SF_ENDED) == 1);
    REQUIRE(heard(1, SF_LOSSES) == 0);
    all_leave();
}

MAIN(ENTRY(whatever_the_order_of_telling_every_member_comes_to_hear_the_merged_facts),
     ENTRY(leaving_with_no_farewell_is_a_loss_and_nobody_waits_for_one_that_has_left),
     ENTRY(one_without_the_secret_is_refused_and_changes_nothing))
