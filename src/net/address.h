/* Internet addresses, as people write them and as sockets take them. */
#pragma once

#include "base/util.h"

#include <netinet/in.h>

enum { SF_DEFAULT_PORT = 7411, SF_HOST_BYTES = 256, SF_MAX_RESOLVED = 8 };

union sf_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct sf_host {
    char name[SF_HOST_BYTES];
    uint16_t port;
};

/* HOST, HOST:PORT or [IPV6]:PORT, in the first `length` bytes. */
sf_status sf_host_parse(const char *text, size_t length, struct sf_host *host);

/* Fills 1 to SF_MAX_RESOLVED addresses. */
sf_status sf_host_resolve(const struct sf_host *host, union sf_address *addresses, size_t *count);

/* Digits only: no name is looked up. */
bool sf_address_parse(const char *text, uint16_t port, union sf_address *address);

struct sf_short_text sf_address_host(const union sf_address *address);
struct sf_short_text sf_address_text(const union sf_address *address);
uint16_t sf_address_port(const union sf_address *address);
void sf_address_set_port(union sf_address *address, uint16_t port);
socklen_t sf_address_size(const union sf_address *address);

/* Compares the bits that `mask` sets, or all of the host's for NULL. */
bool sf_address_matches(const union sf_address *a, const union sf_address *b,
                        const union sf_address *mask);
bool sf_address_is_loopback(const union sf_address *address);
bool sf_address_is_wildcard(const union sf_address *address);
