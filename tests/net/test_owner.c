/* Real loopback connections, whose far end this process makes as itself or as another user. */
#include "net/owner.h"
#include "support/fixture.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OTHER_USER = 54321, CANNOT_RUN = 77 };

static struct sf_channel near, far;

static bool connect_as(uid_t user, const char *host)
{
    union sf_address address;
    int listener;
    sf_channel_close(&near);
    sf_channel_close(&far);
    REQUIRE(sf_address_parse(host, 0, &address));
    if (sf_listen(&address, &listener) != SF_OK)
        return false;
    setfsuid(user);
    sf_status status = sf_channel_connect(&far, &address, 30);
    setfsuid(geteuid());
    OK(status);
    REQUIRE(sf_channel_stirs(&(struct sf_channel){.socket.fd = listener}, 30));
    sf_channel_adopt(&near, accept4(listener, NULL, NULL, SOCK_NONBLOCK), 30);
    close(listener);
    return true;
}

static bool tells_users_apart(void)
{
    static const char *const hosts[] = {"127.0.0.1", "127.0.0.2", "::1"};
    bool right = true;
    for (size_t i = 0; i < SF_COUNT(hosts) && connect_as(geteuid(), hosts[i]); i++) {
        right &= sf_check_same_user(&near, "client") == SF_OK &&
                 sf_check_same_user(&far, "server") == SF_OK;
        connect_as(OTHER_USER, hosts[i]);
        right &= sf_check_same_user(&near, "client") == SF_DENIED &&
                 strstr(sf_error_message(), "client is user 54321's, not user 0's");
        /* Its requests could still be read, and what lingers of it may show as root's. */
        sf_channel_close(&far);
        right &= sf_check_same_user(&near, "client") == SF_UNREACHABLE;
    }
    sf_channel_close(&near);
    return right;
}

static void require_of_child(int (*body)(void))
{
    if (fork() == 0)
        _exit(body());
    int status;
    REQUIRE(wait(&status) > 0 && WIFEXITED(status));
    if (WEXITSTATUS(status) == CANNOT_RUN)
        skip();
    assert_int_equal(WEXITSTATUS(status), 0);
}

TEST(only_a_connection_that_this_user_still_holds_passes)
{
    if (geteuid() != 0)
        skip();
    REQUIRE(tells_users_apart());
}

static int without_netlink(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_NETLINK, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAFNOSUPPORT),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    if (geteuid() != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){SF_COUNT(steps), steps}))
        return CANNOT_RUN;
    return !tells_users_apart();
}

TEST(a_sandbox_without_netlink_gives_the_same_answers)
{
    require_of_child(without_netlink);
}

static int in_a_namespace_that_maps_nobody(void)
{
    if (geteuid() != 0 || !connect_as(OTHER_USER, "127.0.0.1") || unshare(CLONE_NEWUSER) != 0)
        return CANNOT_RUN;
    return sf_check_same_user(&near, "client") != SF_DENIED ||
           !strstr(sf_error_message(), "does not show whose");
}

TEST(users_whom_a_namespace_shows_as_one_are_not_taken_for_one)
{
    require_of_child(in_a_namespace_that_maps_nobody);
}

TEST(a_peer_that_is_no_tcp_socket_of_this_machine_is_refused)
{
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    sf_channel_adopt(&near, ends[0], 30);
    FAILS(sf_check_same_user(&near, "server"), SF_DENIED, "does not show whose the server is");
    sf_channel_close(&near);
    close(ends[1]);
}

MAIN(ENTRY(only_a_connection_that_this_user_still_holds_passes),
     ENTRY(a_sandbox_without_netlink_gives_the_same_answers),
     ENTRY(users_whom_a_namespace_shows_as_one_are_not_taken_for_one),
     ENTRY(a_peer_that_is_no_tcp_socket_of_this_machine_is_refused))
