#include "net/channel.h"
#include "support/fixture.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CANNOT_RUN = 77 };

static int connected;

/* What the kernel does by chance when nobody listens on a port of the range that it picks from. */
int connect(int fd, __CONST_SOCKADDR_ARG wanted, socklen_t size)
{
    union sf_address own;
    memcpy(&own, wanted.__sockaddr__, size);
    REQUIRE(bind(fd, &own.any, size) == 0 && getsockname(fd, &own.any, &size) == 0);
    connected = dup(fd);
    return (int)syscall(SYS_connect, fd, &own, size);
}

TEST(a_connection_to_itself_counts_as_refused_and_does_not_keep_the_port)
{
    union sf_address address;
    struct sf_channel channel;
    struct linger linger;
    REQUIRE(sf_address_parse("127.0.0.1", 0, &address));
    FAILS(sf_channel_connect(&channel, &address, 30), SF_UNREACHABLE, "Connection refused");
    REQUIRE(getsockopt(connected, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof linger}) ==
            0);
    REQUIRE(linger.l_onoff && linger.l_linger == 0 && close(connected) == 0);
}

TEST(a_listener_that_gets_no_socket_says_why)
{
    union sf_address address;
    struct rlimit usual;
    int fd;
    REQUIRE(sf_address_parse("127.0.0.1", 0, &address) && getrlimit(RLIMIT_NOFILE, &usual) == 0);
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, usual.rlim_max}) == 0);
    sf_status status = sf_listen(&address, &fd);
    REQUIRE(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    FAILS(status, SF_IO, "Too many open files");
}

/* In a network of its own, where the sysctl can be set. */
static int listens_for_both_families(void)
{
    union sf_address address;
    int fd, only = 1;
    int setting = unshare(CLONE_NEWNET) == 0 ? open("/proc/sys/net/ipv6/bindv6only", O_WRONLY) : -1;
    if (write(setting, "1", 1) != 1)
        return CANNOT_RUN;
    if (sf_address_parse("::", 0, &address) && sf_listen(&address, &fd) == SF_OK)
        getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only, &(socklen_t){sizeof only});
    return only;
}

TEST(the_ipv6_wildcard_takes_ipv4_clients_whatever_the_systems_default)
{
    if (fork() == 0)
        _exit(listens_for_both_families());
    int status;
    REQUIRE(wait(&status) > 0 && WIFEXITED(status));
    if (WEXITSTATUS(status) == CANNOT_RUN) {
        print_message("a network namespace with IPv6 needs root\n");
        skip();
    }
    assert_int_equal(WEXITSTATUS(status), 0);
}

MAIN(ENTRY(a_connection_to_itself_counts_as_refused_and_does_not_keep_the_port),
     ENTRY(a_listener_that_gets_no_socket_says_why),
     ENTRY(the_ipv6_wildcard_takes_ipv4_clients_whatever_the_systems_default))
