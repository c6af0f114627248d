/* Parses, resolves and formats addresses. */
#include "net/address.h"

#include <arpa/inet.h>
#include <netdb.h>

sf_status sf_host_parse(const char *text, size_t length, struct sf_host *host)
{
    char copy[SF_HOST_BYTES] = {0};
    memcpy(copy, text, sf_min(length, sizeof copy - 1));
    bool bracketed = copy[0] == '[';
    const char *name = copy + bracketed;
    size_t name_length = strspn(name, bracketed ? SF_PLAIN_LETTERS ":%" : SF_PLAIN_LETTERS);
    const char *rest = name + name_length;
    uint64_t port = SF_DEFAULT_PORT;
    if (length >= sizeof copy || name_length == 0 || (bracketed && *rest++ != ']') ||
        (*rest && !(*rest == ':' && sf_parse_number(rest + 1, 0, UINT16_MAX, &port))))
        return sf_fail(SF_INVALID, "\"%s\" is no address. Give HOST, HOST:PORT or [IPV6]:PORT",
                       copy);
    *host = (struct sf_host){.port = (uint16_t)port};
    memcpy(host->name, name, name_length);
    return SF_OK;
}

void sf_address_set_port(union sf_address *address, uint16_t port)
{
    *(address->any.sa_family == AF_INET ? &address->v4.sin_port : &address->v6.sin6_port) =
        htons(port);
}

sf_status sf_host_resolve(const struct sf_host *host, union sf_address *addresses, size_t *count)
{
    struct addrinfo *found;
    int result =
        getaddrinfo(host->name, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (result != 0)
        return sf_fail(SF_UNREACHABLE, "cannot look up %s (%s)", host->name, gai_strerror(result));
    *count = 0;
    for (struct addrinfo *at = found; at && *count < SF_MAX_RESOLVED; at = at->ai_next) {
        memcpy(&addresses[*count], at->ai_addr, sf_min(at->ai_addrlen, sizeof *addresses));
        sf_address_set_port(&addresses[(*count)++], host->port);
    }
    freeaddrinfo(found);
    return SF_OK;
}

bool sf_address_parse(const char *text, uint16_t port, union sf_address *address)
{
    memset(address, 0, sizeof *address);
    bool v6 = strchr(text, ':');
    address->any.sa_family = v6 ? AF_INET6 : AF_INET;
    sf_address_set_port(address, port);
    void *host = v6 ? (void *)&address->v6.sin6_addr : &address->v4.sin_addr;
    return inet_pton(address->any.sa_family, text, host) == 1;
}

static const uint8_t *host_bytes(const union sf_address *address, size_t *size)
{
    bool v4 = address->any.sa_family == AF_INET;
    *size = v4 ? sizeof address->v4.sin_addr : sizeof address->v6.sin6_addr;
    return v4 ? (const uint8_t *)&address->v4.sin_addr : address->v6.sin6_addr.s6_addr;
}

struct sf_short_text sf_address_host(const union sf_address *address)
{
    struct sf_short_text out = {"?"};
    size_t size;
    inet_ntop(address->any.sa_family, host_bytes(address, &size), out.text, sizeof out.text);
    return out;
}

struct sf_short_text sf_address_text(const union sf_address *address)
{
    struct sf_short_text out;
    snprintf(out.text, sizeof out.text,
             address->any.sa_family == AF_INET ? "%.46s:%u" : "[%.46s]:%u",
             sf_address_host(address).text, sf_address_port(address));
    return out;
}

uint16_t sf_address_port(const union sf_address *address)
{
    return ntohs(address->any.sa_family == AF_INET ? address->v4.sin_port : address->v6.sin6_port);
}

socklen_t sf_address_size(const union sf_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

bool sf_address_matches(const union sf_address *a, const union sf_address *b,
                        const union sf_address *mask)
{
    size_t size;
    const uint8_t *bits = mask ? host_bytes(mask, &size) : NULL;
    const uint8_t *ours = host_bytes(a, &size);
    const uint8_t *theirs = host_bytes(b, &size);
    bool same = a->any.sa_family == b->any.sa_family;
    for (size_t i = 0; same && i < size; i++)
        same = ((ours[i] ^ theirs[i]) & (bits ? bits[i] : UINT8_MAX)) == 0;
    return same;
}

bool sf_address_is_loopback(const union sf_address *address)
{
    return address->any.sa_family == AF_INET
               ? ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool sf_address_is_wildcard(const union sf_address *address)
{
    return address->any.sa_family == AF_INET ? address->v4.sin_addr.s_addr == INADDR_ANY
                                             : IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}
