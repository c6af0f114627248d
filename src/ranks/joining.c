/* Chooses a rank's address, calls its parent, and admits its children. */
#include "ranks/joining.h"

#include <endian.h>
#include <ifaddrs.h>

#define REDIAL_SECONDS 0.05

static bool is_link_local(const union sf_address *address)
{
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

/* From the best: IPv4, IPv6, and IPv6 that holds on one link only. 0 is for no IP address. */
static int merit(const union sf_address *address)
{
    int family = address->any.sa_family;
    return family == AF_INET ? 3 : family == AF_INET6 ? 2 - is_link_local(address) : 0;
}

static union sf_address best_address(const struct ifaddrs *all, const char *name, size_t length)
{
    union sf_address best = {0};
    for (const struct ifaddrs *at = all; at; at = at->ifa_next) {
        int family = at->ifa_addr ? at->ifa_addr->sa_family : AF_UNSPEC;
        if ((family != AF_INET && family != AF_INET6) || strlen(at->ifa_name) != length ||
            memcmp(at->ifa_name, name, length) != 0)
            continue;
        union sf_address found = {0};
        memcpy(&found, at->ifa_addr, family == AF_INET ? sizeof found.v4 : sizeof found.v6);
        if (merit(&found) > merit(&best))
            best = found;
    }
    return best;
}

static sf_status find_address(const char *where, union sf_address *address)
{
    if (sf_address_parse(where, 0, address))
        return SF_OK;
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return sf_fail_errno(errno, "cannot list the network interfaces");
    *address = (union sf_address){0};
    for (const char *name = where; *name && !merit(address); name += strspn(name, ",")) {
        size_t length = strcspn(name, ",");
        *address = best_address(all, name, length);
        name += length;
    }
    freeifaddrs(all);
    return merit(address) ? SF_OK : sf_fail(SF_RANKS, "no such interface has an IP address");
}

sf_status sf_joining_open(struct sf_joining *joining, const struct sf_links *links,
                          const char *where)
{
    *joining = (struct sf_joining){0};
    SF_TRY(find_address(where, &joining->own));
    if (sf_child_count(links) == 0)
        return SF_OK;
    int fd;
    SF_TRY(sf_listen(&joining->own, &fd));
    sf_descriptor_adopt(&joining->listener, fd);
    joining->listens = true;
    return SF_OK;
}

sf_status sf_joining_aim(struct sf_joining *joining, const struct sf_links *links,
                         const char *parent_address, const char *secret)
{
    joining->secret = sf_digest_of(secret, strlen(secret));
    if (links->rank == 0)
        return SF_OK;
    struct sf_host host;
    SF_TRY(sf_host_parse(parent_address, strlen(parent_address), &host));
    if (!sf_address_parse(host.name, host.port, &joining->parent))
        return sf_fail(SF_INVALID, "\"%s\" is no IP address. Give what sf_tree_open() gave there",
                       parent_address);
    if (is_link_local(&joining->parent) && is_link_local(&joining->own))
        joining->parent.v6.sin6_scope_id = joining->own.v6.sin6_scope_id;
    return SF_OK;
}

void sf_joining_close(struct sf_joining *joining)
{
    if (joining->listens)
        sf_descriptor_close(&joining->listener);
    joining->listens = false;
}

static struct sf_digest greeting(const struct sf_joining *joining, uint32_t from, uint32_t to)
{
    struct {
        struct sf_digest secret;
        uint32_t from, to;
    } words = {joining->secret, htole32(from), htole32(to)};
    return sf_digest_of(&words, sizeof words);
}

static bool greet(const struct sf_joining *joining, struct sf_link *link, uint32_t from,
                  uint32_t to)
{
    struct sf_digest words = greeting(joining, from, to);
    return sf_channel_send(&link->channel, &words, sizeof words) == SF_OK;
}

static bool has_spoken(const struct sf_link *link)
{
    return link->heard_bytes == sizeof link->greeting;
}

static bool has_greeted(const struct sf_joining *joining, const struct sf_link *link, uint32_t from,
                        uint32_t to)
{
    return has_spoken(link) && sf_digest_equal(link->greeting, greeting(joining, from, to));
}

/* Takes what has come of the greeting, without waiting. False if the other side has hung up. */
static bool hear(struct sf_link *link)
{
    ssize_t got = recv(link->channel.socket.fd, (uint8_t *)&link->greeting + link->heard_bytes,
                       sizeof link->greeting - link->heard_bytes, 0);
    if (got > 0)
        link->heard_bytes += (size_t)got;
    return got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
}

static sf_status await_link(struct sf_links *links, const struct sf_link *link, short events)
{
    struct pollfd wanted = {.fd = link->channel.socket.fd, .events = events};
    while (!wanted.revents)
        SF_TRY(sf_links_await(links, &wanted, 1));
    return SF_OK;
}

/* Not sf_channel_connect(), whose wait could not be stopped. The caller frees the link. */
static sf_status dial(const struct sf_joining *joining, struct sf_links *links,
                      struct sf_link **link)
{
    const union sf_address *address = &joining->parent;
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return sf_fail_errno(errno, "cannot make a socket");
    SF_TRY(sf_link_adopt(fd, link));
    struct sf_channel *channel = &(*link)->channel;
    if (connect(fd, &address->any, sf_address_size(address)) != 0 && errno != EINPROGRESS) {
        channel->cause = errno;
    } else {
        SF_TRY(await_link(links, *link, POLLOUT));
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &channel->cause, &(socklen_t){sizeof channel->cause});
    }
    char buffer[128];
    return channel->cause == 0
               ? SF_OK
               : sf_fail(SF_RANKS, "%s", strerror_r(channel->cause, buffer, sizeof buffer));
}

/* It succeeds with no link if the parent hangs up, as it does when strangers crowd it. */
static sf_status call_parent(const struct sf_joining *joining, struct sf_links *links,
                             struct sf_link **link)
{
    uint32_t parent = sf_parent_of(links->rank);
    SF_TRY(dial(joining, links, link));
    for (bool open = greet(joining, *link, links->rank, parent); !has_spoken(*link);
         open = hear(*link)) {
        if (!open) {
            sf_sleep(REDIAL_SECONDS);
            return SF_OK;
        }
        SF_TRY(await_link(links, *link, POLLIN));
    }
    if (!has_greeted(joining, *link, parent, links->rank))
        return sf_fail(SF_RANKS, "another program answers there");
    sf_links_add(links, parent, link);
    return SF_OK;
}

/* Returns whether the caller has become a child. One that never will is freed. */
static bool examine(const struct sf_joining *joining, struct sf_links *links,
                    struct sf_link **caller)
{
    if (hear(*caller) && !has_spoken(*caller))
        return false;
    for (uint32_t i = 0; i < sf_child_count(links); i++) {
        uint32_t child = sf_first_child(links) + i;
        if (!links->children[i] && has_greeted(joining, *caller, child, links->rank) &&
            greet(joining, *caller, links->rank, child)) {
            sf_links_add(links, child, caller);
            return true;
        }
    }
    sf_link_free(caller);
    return false;
}

/* The newest caller comes first. If places or descriptors run out, the oldest makes way. */
static sf_status take_call(const struct sf_joining *joining, struct sf_link **callers)
{
    int fd = accept4(joining->listener.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 && errno != EMFILE && errno != ENFILE)
        return SF_OK;
    if (fd < 0) {
        for (size_t i = SF_MAX_CALLERS; i-- > 0;)
            if (callers[i]) {
                sf_link_free(&callers[i]);
                return SF_OK;
            }
        return sf_fail_errno(errno, "cannot accept a connection");
    }
    sf_link_free(&callers[SF_MAX_CALLERS - 1]);
    for (size_t i = SF_MAX_CALLERS - 1; i > 0; i--)
        callers[i] = callers[i - 1];
    return sf_link_adopt(fd, &callers[0]);
}

static sf_status admit_children(const struct sf_joining *joining, struct sf_links *links,
                                struct sf_link **callers)
{
    for (uint32_t admitted = 0; admitted < sf_child_count(links);) {
        struct pollfd wanted[SF_MAX_CALLERS + 1];
        for (size_t i = 0; i < SF_MAX_CALLERS; i++)
            wanted[i] = (struct pollfd){.fd = callers[i] ? callers[i]->channel.socket.fd : -1,
                                        .events = POLLIN};
        wanted[SF_MAX_CALLERS] = (struct pollfd){.fd = joining->listener.fd, .events = POLLIN};
        SF_TRY(sf_links_await(links, wanted, SF_COUNT(wanted)));
        for (size_t i = 0; i < SF_MAX_CALLERS; i++)
            if (callers[i] && wanted[i].revents)
                admitted += examine(joining, links, &callers[i]);
        if (wanted[SF_MAX_CALLERS].revents)
            SF_TRY(take_call(joining, callers));
    }
    return SF_OK;
}

sf_status sf_join_tree(struct sf_joining *joining, struct sf_links *links)
{
    sf_status status = SF_OK;
    while (status == SF_OK && links->rank > 0 && !links->parent) {
        struct sf_link *link = NULL;
        status = call_parent(joining, links, &link);
        sf_link_free(&link);
        if (status != SF_OK)
            sf_error_prefix("rank %" PRIu32 " at %s", sf_parent_of(links->rank),
                            sf_address_text(&joining->parent).text);
    }
    struct sf_link *callers[SF_MAX_CALLERS] = {0};
    if (status == SF_OK)
        status = admit_children(joining, links, callers);
    for (size_t i = 0; i < SF_MAX_CALLERS; i++)
        sf_link_free(&callers[i]);
    sf_joining_close(joining);
    return status;
}
