/*
 * Both ends of a loopback connection are sockets of this kernel, which knows who made each. One
 * that its process has closed lingers with no inode and may show user 0, so it proves nothing.
 */
#include "net/owner.h"

#include "base/log.h"
#include "net/sysfs.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#define REMEDY                                                                                     \
    "Run both as one user on one machine, or make a key with `stillframe keygen TENANT` and give " \
    "the server --keys FILE"
#define HANG_UP_SECONDS 0.1
enum { USUAL_OVERFLOW_UID = 65534 };

static void put_host(const union sf_address *address, uint32_t words[4])
{
    if (address->any.sa_family == AF_INET)
        words[0] = address->v4.sin_addr.s_addr;
    else
        memcpy(words, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
}

static bool ask_sock_diag(const union sf_address *from, const union sf_address *to, uid_t *uid)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {{.nlmsg_len = sizeof request,
                  .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                  .nlmsg_flags = NLM_F_REQUEST},
                 {.sdiag_family = (uint8_t)from->any.sa_family,
                  .sdiag_protocol = IPPROTO_TCP,
                  .id = {.idiag_sport = htons(sf_address_port(from)),
                         .idiag_dport = htons(sf_address_port(to)),
                         .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
    put_host(from, request.body.id.idiag_src);
    put_host(to, request.body.id.idiag_dst);
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } reply;
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0)
        return false;
    /* The kernel has answered by the time that send() returns. */
    bool answered = send(fd, &request, sizeof request, 0) == sizeof request &&
                    recv(fd, &reply, sizeof reply, MSG_DONTWAIT) == sizeof reply &&
                    reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
    close(fd);
    /* Without such a connection, the kernel answers with the port's listener, which has no peer. */
    if (!answered || reply.body.id.idiag_dport != request.body.id.idiag_dport ||
        reply.body.idiag_inode == 0)
        return false;
    *uid = reply.body.idiag_uid;
    return true;
}

/* Formats an address as the tables in /proc do. */
static struct sf_short_text table_text(const union sf_address *address)
{
    uint32_t words[4] = {0};
    struct sf_short_text out;
    put_host(address, words);
    if (address->any.sa_family == AF_INET)
        snprintf(out.text, sizeof out.text, "%08X:%04X", words[0], sf_address_port(address));
    else
        snprintf(out.text, sizeof out.text, "%08X%08X%08X%08X:%04X", words[0], words[1], words[2],
                 words[3], sf_address_port(address));
    return out;
}

static bool search_table(const union sf_address *from, const union sf_address *to, uid_t *uid)
{
    FILE *table = fopen(from->any.sa_family == AF_INET ? "/proc/net/tcp" : "/proc/net/tcp6", "re");
    if (!table)
        return false;
    struct sf_short_text wanted_from = table_text(from), wanted_to = table_text(to);
    char line[256], local[40], remote[40], user[12], inode[24];
    uint64_t number = 0;
    bool found = false;
    while (!found && fgets(line, sizeof line, table))
        found = sscanf(line, "%*s %39s %39s %*s %*s %*s %*s %11s %*s %23s", local, remote, user,
                       inode) == 4 &&
                strcmp(local, wanted_from.text) == 0 && strcmp(remote, wanted_to.text) == 0 &&
                strcmp(inode, "0") != 0 && sf_parse_number(user, 0, UINT32_MAX, &number);
    fclose(table);
    *uid = (uid_t)number;
    return found;
}

static bool find_owner(int fd, uid_t *uid)
{
    union sf_address own = {0}, peer = {0};
    if (getsockname(fd, &own.any, &(socklen_t){sizeof own}) != 0 ||
        getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) != 0)
        return false;
    if (ask_sock_diag(&peer, &own, uid))
        return true;
    if (!search_table(&peer, &own, uid))
        return false;
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&said))
        sf_note("the kernel offers no sock_diag, so the user of each connection with no key is "
                "looked up in /proc/net, which is slower");
    return true;
}

/* A user namespace shows all the users that it does not map as one. */
static bool may_be_anyone(uid_t uid)
{
    uint64_t overflow = USUAL_OVERFLOW_UID;
    sf_parse_number(sf_sysfs_read("/proc/sys/kernel/overflowuid").text, 0, UINT32_MAX, &overflow);
    return uid == overflow && !strstr(sf_sysfs_read("/proc/self/uid_map").text, " 4294967295");
}

sf_status sf_check_same_user(struct sf_channel *channel, const char *peer_name)
{
    uid_t uid;
    bool found = find_owner(channel->socket.fd, &uid);
    /* A server that has just been killed is an outage, and no refusal. */
    if (!found && sf_channel_stirs(channel, HANG_UP_SECONDS))
        return sf_fail(SF_UNREACHABLE, "the connection was closed");
    if (!found || may_be_anyone(uid))
        return sf_fail(SF_DENIED,
                       "a server with no keys serves only its own user, and the kernel does not "
                       "show whose the %s is. " REMEDY,
                       peer_name);
    if (uid != geteuid())
        return sf_fail(SF_DENIED,
                       "a server with no keys serves only its own user, and the %s is user %u's, "
                       "not user %u's. " REMEDY,
                       peer_name, uid, geteuid());
    return SF_OK;
}
