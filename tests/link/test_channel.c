#include "link/channel.h"
#include "support/fixture.h"

#include <sys/syscall.h>
#include <unistd.h>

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

MAIN(ENTRY(a_connection_to_itself_counts_as_refused_and_does_not_keep_the_port))
