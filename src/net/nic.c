/* Loads the RDMA module, lists its addresses, and registers memory with it. */
#include "net/nic.h"

#include "base/environment.h"
#include "base/module.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/resource.h>

/* ---- The module ---- */

static const struct sf_nic_ops *module;

static const void *start_module(sf_module_entry entry)
{
    return module = ((__typeof__(sf_nic_module) *)entry)(SF_NIC_MODULE_VERSION, sf_error_set);
}

sf_status sf_nic_load(const struct sf_nic_ops **ops)
{
    static struct sf_module rdma = {.title = "RDMA",
                                    .variable = "STILLFRAME_RDMA_MODULE",
                                    .file = "libstillframe-rdma.so",
                                    .symbol = "sf_nic_module",
                                    .start = start_module};
    sf_status status = sf_module_load(&rdma);
    *ops = status == SF_OK ? module : NULL;
    return status;
}

/* ---- Addresses ---- */

static bool is_chosen(const char *nic)
{
    struct sf_value list = sf_variable("STILLFRAME_RDMA_DEVICES");
    for (const char *at = list.text; *at; at += strspn(at, ", ")) {
        size_t length = strcspn(at, ", ");
        if (length == strlen(nic) && strncmp(at, nic, length) == 0)
            return true;
        at += length;
    }
    return !*list.text;
}

/* A link-local address, the first that RoCE lists, means nothing on another machine. */
static bool read_interface(const struct ifaddrs *interface, struct sf_nic_address *found)
{
    int family =
        interface->ifa_addr && interface->ifa_netmask ? interface->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || !(interface->ifa_flags & IFF_UP))
        return false;
    *found = (struct sf_nic_address){.address.any.sa_family = (sa_family_t)family};
    memcpy(&found->mask, interface->ifa_netmask, sf_address_size(&found->address));
    memcpy(&found->address, interface->ifa_addr, sf_address_size(&found->address));
    return family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&found->address.v6.sin6_addr);
}

sf_status sf_nic_addresses(struct sf_nic_address *addresses, size_t *count)
{
    const struct sf_nic_ops *ops;
    struct ifaddrs *interfaces;
    *count = 0;
    SF_TRY(sf_nic_load(&ops));
    if (getifaddrs(&interfaces) != 0)
        return sf_fail_errno(errno, "cannot list the network interfaces");
    for (const struct ifaddrs *at = interfaces; at && *count < SF_MAX_NICS; at = at->ifa_next) {
        struct sf_nic_address *found = &addresses[*count];
        *count += read_interface(at, found) &&
                  ops->identify(&found->address, found->nic) == SF_OK && is_chosen(found->nic);
    }
    freeifaddrs(interfaces);
    return *count > 0 ? SF_OK
                      : sf_fail(SF_UNSUPPORTED, "no RoCE or InfiniBand port%s has an IP address",
                                is_chosen("") ? "" : " in STILLFRAME_RDMA_DEVICES");
}

/* ---- Registered memory ---- */

struct registration {
    struct sf_attachment base; /* whose owner is the domain */
    struct sf_nic_window window;
    char *refusal; /* or NULL */
};

static void release(struct sf_attachment *attachment)
{
    struct registration *registration = (struct registration *)attachment;
    if (!registration->refusal)
        module->withdraw(registration->window.memory.handle);
    free(registration->refusal);
    free(registration);
}

static sf_status register_host(struct registration *self)
{
    self->window.way = "host memory";
    if (module->register_memory(self->base.owner, self->base.data, self->window.size, -1,
                                &self->window.memory) == SF_OK)
        return SF_OK;
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        sf_error_append(". `ulimit -l` is %lu KiB; set it to unlimited",
                        (unsigned long)(limit.rlim_cur / SF_KIB));
    return SF_UNSUPPORTED;
}

static sf_status register_device(struct registration *self, struct sf_device *device)
{
    int fd;
    self->window.way = "dma-buf";
    sf_status status = device->ops->export_memory(device, self->base.data, self->window.size, &fd);
    if (status == SF_OK) {
        status = module->register_memory(self->base.owner, self->base.data, self->window.size, fd,
                                         &self->window.memory);
        close(fd);
    }
    if (status == SF_OK)
        return SF_OK;
    struct sf_error first = {0};
    sf_error_keep(&first, status);
    /* With nvidia-peermem loaded, the NIC takes a GPU address as it would any other. */
    self->window.way = "nvidia-peermem";
    if (module->register_memory(self->base.owner, self->base.data, self->window.size, -1,
                                &self->window.memory) == SF_OK)
        return SF_OK;
    return sf_fail(SF_UNSUPPORTED, "dma-buf: %s; nvidia-peermem: %s", first.message,
                   sf_error_message());
}

static size_t piece_bytes(const struct sf_nic_domain *domain)
{
    size_t page = (size_t)getpagesize();
    return sf_max(sf_min(domain->max_registration_bytes, SF_GIB) / page, 1) * page;
}

static sf_status make_registration(const struct sf_region *region, struct sf_attachment wanted,
                                   struct sf_attachment **made)
{
    const struct sf_nic_domain *domain = wanted.owner;
    size_t left = region->size - (size_t)(wanted.data - region->data);
    struct registration *self = malloc(sizeof *self);
    SF_CHECK_MEMORY(self);
    *self = (struct registration){.base = wanted, .window.size = sf_min(piece_bytes(domain), left)};
    sf_status status =
        region->on_device ? register_device(self, region->device) : register_host(self);
    /*
     * A client can go round a refusal, so it remembers it and does not ask twice. A server cannot.
     */
    if (status != SF_OK && (domain->owner || !(self->refusal = strdup(sf_error_message())))) {
        free(self);
        return status;
    }
    *made = &self->base;
    return SF_OK;
}

sf_status sf_nic_window(const struct sf_nic_domain *domain, struct sf_region *region,
                        const uint8_t *at, struct sf_nic_window *window)
{
    size_t piece = piece_bytes(domain);
    size_t start = (size_t)(at - region->data) / piece * piece;
    struct sf_attachment wanted = {
        .owner = domain, .data = region->data + start, .release = release};
    struct sf_attachment *attachment;
    SF_TRY(sf_region_attach(region, wanted, make_registration, &attachment));
    const struct registration *found = (struct registration *)attachment;
    if (found->refusal)
        return sf_fail(SF_UNSUPPORTED, "%s", found->refusal);
    *window = found->window;
    window->size -= (size_t)(at - wanted.data);
    return SF_OK;
}
