/* Connects, listens, sends and receives, each within a deadline. */
#include "net/channel.h"

#include "base/system.h"
#include "net/tls.h"

#include <netinet/tcp.h>
#include <poll.h>

enum { PROGRESS_BYTES = 256 << 10, UNSENT_BYTES = 1 << 20, KEEPALIVE_PROBES = 4 };

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

static int new_socket(const union sf_address *address)
{
    return socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

sf_status sf_listen(union sf_address *address, int *fd)
{
    socklen_t size = sf_address_size(address);
    *fd = new_socket(address);
    if (*fd >= 0) {
        set_option(*fd, SOL_SOCKET, SO_REUSEADDR, 1);
        /* Without this option, a sysctl decides whether [::] takes IPv4 clients too. */
        if (address->any.sa_family == AF_INET6)
            set_option(*fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    }
    if (*fd >= 0 && bind(*fd, &address->any, size) == 0 && listen(*fd, SOMAXCONN) == 0 &&
        getsockname(*fd, &address->any, &size) == 0)
        return SF_OK;
    char buffer[128];
    const char *cause = strerror_r(errno, buffer, sizeof buffer);
    sf_error_set("cannot listen on %s: %s. Name a free port, on an address of this machine",
                 sf_address_text(address).text, cause);
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    return SF_IO;
}

void sf_channel_adopt(struct sf_channel *channel, int fd, double silence_seconds)
{
    *channel = (struct sf_channel){.open = true, .silence_seconds = silence_seconds};
    sf_descriptor_adopt(&channel->socket, fd);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    /*
     * With little unsent, the wait for an answer does not include a long backlog of our own bytes.
     */
    set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES);
    /* These find a dead peer, and keep a firewall's memory fresh, while the channel is idle. */
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, (int)silence_seconds + 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, (int)silence_seconds / KEEPALIVE_PROBES + 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
    /* No probes go out while bytes await their ACK, which Linux would resend for 15 minutes. */
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)(2 * silence_seconds * 1000));
}

/* The option of the other IP version fails, or does nothing. */
void sf_channel_set_traffic_class(struct sf_channel *channel, uint8_t traffic_class)
{
    set_option(channel->socket.fd, IPPROTO_IP, IP_TOS, traffic_class);
    set_option(channel->socket.fd, IPPROTO_IPV6, IPV6_TCLASS, traffic_class);
}

static bool await(struct sf_channel *channel, short events, double deadline)
{
    for (;;) {
        double left = deadline - sf_now_seconds();
        struct pollfd wanted = {.fd = channel->socket.fd, .events = events};
        int ready = poll(&wanted, 1, left > 0 ? (int)(sf_earlier(left, 3600) * 1000) + 1 : 0);
        if (ready > 0)
            return true;
        if (left <= 0) {
            channel->cause = ETIMEDOUT;
            return false;
        }
    }
}

sf_status sf_channel_failure(const struct sf_channel *channel)
{
    char buffer[128];
    if (channel->cause == ETIMEDOUT)
        return sf_fail(SF_UNREACHABLE, "no answer for %.3g s", channel->silence_seconds);
    return sf_fail(SF_UNREACHABLE, "%s",
                   channel->cause == 0 ? "the connection was closed"
                                       : strerror_r(channel->cause, buffer, sizeof buffer));
}

/* With no server on a port of this machine, the kernel may pick that port to connect from. */
static bool is_its_own_peer(int fd)
{
    union sf_address own = {0}, peer = {0};
    return getsockname(fd, &own.any, &(socklen_t){sizeof own}) == 0 &&
           getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) == 0 &&
           sf_address_port(&own) == sf_address_port(&peer) && sf_address_matches(&own, &peer, NULL);
}

sf_status sf_channel_connect(struct sf_channel *channel, const union sf_address *address,
                             double silence_seconds)
{
    int fd = new_socket(address);
    if (fd < 0) {
        (void)sf_fail_errno(errno, "cannot make a socket");
        return SF_UNREACHABLE;
    }
    sf_channel_adopt(channel, fd, silence_seconds);
    socklen_t size = sizeof channel->cause;
    if (connect(fd, &address->any, sf_address_size(address)) != 0 && errno != EINPROGRESS)
        channel->cause = errno;
    else if (await(channel, POLLOUT, sf_now_seconds() + silence_seconds))
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &channel->cause, &size);
    if (channel->cause == 0 && is_its_own_peer(fd)) {
        /*
         * It closes with a reset, since TIME_WAIT would keep the server off its port for a minute.
         */
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
        channel->cause = ECONNREFUSED;
    }
    if (channel->cause == 0)
        return SF_OK;
    sf_channel_close(channel);
    return sf_channel_failure(channel);
}

static void announce_wait(struct sf_channel *channel, bool waiting)
{
    if (!channel->on_wait)
        return;
    double started_at = sf_now_seconds();
    channel->on_wait(channel->waiter, waiting);
    channel->deadline += sf_now_seconds() - started_at;
}

static bool worth_another_try(struct sf_channel *channel, ssize_t result, short events)
{
    channel->cause = result == 0 ? 0 : errno;
    if (channel->cause != EAGAIN)
        return channel->cause == EINTR;
    announce_wait(channel, true);
    bool ready = await(channel, events, channel->deadline);
    announce_wait(channel, false);
    return ready;
}

size_t sf_channel_send_raw(struct sf_channel *channel, const void *data, size_t size)
{
    ssize_t result;
    while ((result = send(channel->socket.fd, data, size, MSG_NOSIGNAL)) <= 0)
        if (!worth_another_try(channel, result, POLLOUT))
            return 0;
    return (size_t)result;
}

size_t sf_channel_receive_raw(struct sf_channel *channel, void *data, size_t size, int flags)
{
    ssize_t result;
    while ((result = recv(channel->socket.fd, data, size, flags)) <= 0)
        if (!worth_another_try(channel, result, POLLIN))
            return 0;
    return (size_t)result;
}

static sf_status move(struct sf_channel *channel, bool sending, uint8_t *data, size_t size)
{
    for (size_t done = 0, renew_at = 0; done < size;) {
        if (done >= renew_at) {
            channel->deadline = sf_now_seconds() + channel->silence_seconds;
            renew_at = done + PROGRESS_BYTES;
        }
        size_t left = size - done;
        size_t moved =
            channel->tls ? sf_tls_move(channel, sending, data + done, sf_min(left, PROGRESS_BYTES))
            : sending    ? sf_channel_send_raw(channel, data + done, left)
                         : sf_channel_receive_raw(channel, data + done, left, 0);
        if (moved == 0)
            return sf_channel_failure(channel);
        done += moved;
    }
    return SF_OK;
}

sf_status sf_channel_send(struct sf_channel *channel, const void *data, size_t size)
{
    return move(channel, true, (uint8_t *)data, size);
}

sf_status sf_channel_receive(struct sf_channel *channel, void *data, size_t size)
{
    return move(channel, false, data, size);
}

bool sf_channel_stirs(struct sf_channel *channel, double seconds)
{
    return (channel->tls && sf_tls_has_pending(channel)) ||
           await(channel, POLLIN, sf_now_seconds() + seconds);
}

void sf_channel_break(struct sf_channel *channel)
{
    shutdown(channel->socket.fd, SHUT_RDWR);
}

void sf_channel_close(struct sf_channel *channel)
{
    if (!channel->open)
        return;
    sf_tls_end(channel);
    sf_descriptor_close(&channel->socket);
    channel->open = false;
}
