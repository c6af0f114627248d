/* Ports that stay a test's own while its server is down. */
#pragma once

#include "base/util.h"

/*
 * Picks a port for HOST:0. Until it is released, a server may listen on it and connections are
 * otherwise refused, but the kernel gives it to no bind() or connect() that asks for any port.
 */
struct sf_short_text hold_port(const char *host_and_zero);
void release_ports(void);
