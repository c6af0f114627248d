/* Pairs the NICs of two machines, and spreads streams over the pairs. */
#include "net/routes.h"

#include "base/system.h"

#define MAX_PAUSE_SECONDS 600.0
enum { NEAREST_WEIGHT = 4, MAX_DOUBLINGS = 16 };
enum reach { SAME_SUBNET, ROUTED, LOOPED, REACHES };

static bool can_pair(const struct sf_nic_address *from, const union sf_address *to,
                     enum reach reach)
{
    if (sf_address_matches(&from->address, to, NULL))
        return reach == LOOPED;
    return reach == SAME_SUBNET ? sf_address_matches(&from->address, to, &from->mask)
                                : from->address.any.sa_family == to->any.sa_family;
}

/* Counts how many of a route's two ends no other route uses yet. */
static int novelty(const struct sf_routes *routes, const struct sf_nic_address *from,
                   const union sf_address *to)
{
    bool new_from = true, new_to = true;
    for (size_t i = 0; i < routes->count; i++) {
        new_from &= !sf_address_matches(&routes->all[i].from.address, &from->address, NULL);
        new_to &= !sf_address_matches(&routes->all[i].to, to, NULL);
    }
    return new_from + new_to;
}

void sf_routes_pair(struct sf_routes *routes, const struct sf_nic_address *local,
                    size_t local_count, const union sf_address *remote, size_t remote_count)
{
    routes->count = 0;
    for (enum reach reach = SAME_SUBNET; reach < REACHES && routes->count == 0; reach++) {
        for (int wanted = 2; wanted > 0; wanted--) {
            for (size_t i = 0; i < local_count * remote_count && routes->count < SF_MAX_NICS; i++) {
                const struct sf_nic_address *from = &local[i % local_count];
                const union sf_address *to =
                    &remote[(i % local_count + i / local_count) % remote_count];
                if (can_pair(from, to, reach) && novelty(routes, from, to) == wanted)
                    routes->all[routes->count++] = (struct sf_route){.from = *from, .to = *to};
            }
        }
    }
}

void sf_routes_inherit(struct sf_routes *routes, const struct sf_routes *before)
{
    for (struct sf_route *route = routes->all; route < routes->all + routes->count; route++) {
        for (const struct sf_route *old = before->all; old < before->all + before->count; old++) {
            if (!sf_address_matches(&route->from.address, &old->from.address, NULL) ||
                !sf_address_matches(&route->to, &old->to, NULL) ||
                sf_address_port(&route->to) != sf_address_port(&old->to))
                continue;
            route->failures = old->failures;
            route->retry_at = old->retry_at;
        }
    }
}

static void pause_route(const struct sf_routes *routes, struct sf_route *route, double now)
{
    double pause =
        routes->pause_seconds * (double)(1U << sf_min(route->failures - 1, MAX_DOUBLINGS));
    route->retry_at = now + sf_earlier(pause, MAX_PAUSE_SECONDS);
}

void sf_route_failed(const struct sf_routes *routes, struct sf_route *route, double now)
{
    route->failures++;
    pause_route(routes, route, now);
}

static bool is_usable(const struct sf_route *route, double now)
{
    return route->failures == 0 || now >= route->retry_at;
}

static bool is_preferred(const struct sf_route *a, const struct sf_route *b)
{
    return a->failures != b->failures ? a->failures < b->failures : a->closeness > b->closeness;
}

struct sf_route *sf_routes_take(struct sf_routes *routes, double now, bool insist)
{
    unsigned nearest = 0;
    for (size_t i = 0; i < routes->count; i++)
        if (is_usable(&routes->all[i], now) && routes->all[i].closeness > nearest)
            nearest = routes->all[i].closeness;

    struct sf_route *best = NULL, *soonest = NULL;
    unsigned least_load = 0;
    for (struct sf_route *route = routes->all; route < routes->all + routes->count; route++) {
        if (!soonest || route->retry_at < soonest->retry_at)
            soonest = route;
        unsigned load = route->streams * (route->closeness == nearest ? 1 : NEAREST_WEIGHT);
        if (is_usable(route, now) &&
            (!best || load < least_load || (load == least_load && is_preferred(route, best)))) {
            best = route;
            least_load = load;
        }
    }
    if (!best && insist)
        best = soonest;
    if (!best)
        return NULL;
    /* One stream at a time tries a route that has failed, so that the others keep moving. */
    if (best->failures > 0)
        pause_route(routes, best, now);
    best->streams++;
    return best;
}

bool sf_routes_have_better(const struct sf_routes *routes, const struct sf_route *current,
                           double now, bool cautious)
{
    for (const struct sf_route *route = routes->all; route < routes->all + routes->count; route++) {
        bool hopeful = route->failures > 0 || (!current && route->streams == 0);
        if (is_usable(route, now) && !(cautious && hopeful) &&
            (!current || (route->streams == 0 &&
                          (current->streams > 1 || route->closeness > current->closeness))))
            return true;
    }
    return false;
}
