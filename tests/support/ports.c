#include "support/ports.h"

#include "net/address.h"
#include "support/fixture.h"

#include <unistd.h>

static int holders[64];
static size_t holder_count;

struct sf_short_text hold_port(const char *host_and_zero)
{
    struct sf_host host;
    union sf_address address;
    OK(sf_host_parse(host_and_zero, strlen(host_and_zero), &host));
    REQUIRE(holder_count < SF_COUNT(holders) && sf_address_parse(host.name, 0, &address));
    socklen_t size = sf_address_size(&address);
    int fd = holders[holder_count++] = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
            bind(fd, &address.any, size) == 0 && getsockname(fd, &address.any, &size) == 0);
    return sf_address_text(&address);
}

void release_ports(void)
{
    while (holder_count > 0)
        close(holders[--holder_count]);
}
