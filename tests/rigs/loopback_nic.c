/*
 * For faults and races, and for a GPU with no NIC beside it; tests/rdma has the kernel's RDMA. It
 * moves bytes with process_vm_writev(), and takes those of a real GPU through the CUDA driver.
 */
#include "loopback_nic.h"

#include "net/nic_module.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

enum { MAX_DOMAINS = 64, CUDA_POINTER_CONTEXT = 1, GPU_KEY = 1 };

SF_API struct loopback_nic loopback_nic;
static sf_nic_explainer explain;

struct pair {
    struct sf_queue_pair base;
    int fd, nic;
    pid_t peer;
};

static sf_status refuse(const char *why)
{
    explain("%s", why);
    return SF_UNSUPPORTED;
}

static int nic_of(const union sf_address *address)
{
    return address->any.sa_family == AF_INET6;
}

static sf_status identify(const union sf_address *address, char nic[SF_NIC_NAME_BYTES])
{
    snprintf(nic, SF_NIC_NAME_BYTES, "loop%d", nic_of(address));
    bool ours = nic_of(address) ? IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr)
                                : address->v4.sin_addr.s_addr == htonl(INADDR_LOOPBACK);
    return ours ? SF_OK : refuse("not a loopback address");
}

static const struct sf_nic_domain *domain_for(int nic, const void *owner)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct sf_nic_domain domains[2][MAX_DOMAINS];
    pthread_mutex_lock(&lock);
    struct sf_nic_domain *domain = domains[nic];
    while (domain->nic[0] && domain->owner != owner && domain < &domains[nic][MAX_DOMAINS - 1])
        domain++;
    if (!domain->nic[0])
        *domain = (struct sf_nic_domain){{'l', 'o', 'o', 'p', (char)('0' + nic)}, owner, SF_GIB};
    pthread_mutex_unlock(&lock);
    return domain;
}

static struct sockaddr_un name_of(const union sf_address *address)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "stillframe-nic-%d-%u", nic_of(address),
             address->v4.sin_port);
    return name;
}

static struct pair *new_pair(int fd, int nic)
{
    struct pair *pair = malloc(sizeof *pair);
    *pair = (struct pair){.fd = fd, .nic = nic};
    loopback_nic.live_pairs++;
    return pair;
}

static void close_pair(struct sf_queue_pair *pair)
{
    close(((struct pair *)pair)->fd);
    loopback_nic.live_pairs--;
    free(pair);
}

static sf_status listen_on(union sf_address *address, void **listener)
{
    static atomic_uint listeners;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    struct sockaddr_un name;
    do {
        address->v4.sin_port = (uint16_t)((unsigned)getpid() * 64 + listeners++);
        name = name_of(address);
    } while (bind(fd, (struct sockaddr *)&name, sizeof name) != 0 && errno == EADDRINUSE);
    listen(fd, SOMAXCONN);
    *listener = new_pair(fd, nic_of(address));
    return SF_OK;
}

static void stop_listening(void *listener)
{
    close_pair(listener);
}

static bool readable(int fd, double seconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)(seconds * 1000)) > 0;
}

static sf_status next_request(void *context, double seconds, struct sf_token *token,
                              struct sf_queue_pair **pair)
{
    const struct pair *listener = context;
    if (!readable(listener->fd, seconds))
        return SF_PENDING;
    int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC);
    *token = (struct sf_token){{0}};
    recv(fd, token, sizeof *token, 0);
    *pair = &new_pair(fd, listener->nic)->base;
    return SF_OK;
}

static sf_status accept_pair(struct sf_queue_pair *base, const void *owner)
{
    const struct pair *pair = (struct pair *)base;
    base->domain = domain_for(pair->nic, owner);
    send(pair->fd, &(pid_t){getpid()}, sizeof(pid_t), MSG_NOSIGNAL);
    return SF_OK;
}

static sf_status connect_pair(const struct sf_nic_path *path, struct sf_token token,
                              struct sf_queue_pair **connected)
{
    struct pair *pair =
        new_pair(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), nic_of(&path->to));
    struct sockaddr_un name = name_of(&path->to);
    pair->base.domain = domain_for(pair->nic, NULL);
    if (loopback_nic.dead[pair->nic] ||
        connect(pair->fd, (struct sockaddr *)&name, sizeof name) != 0 ||
        send(pair->fd, &token, sizeof token, MSG_NOSIGNAL) < 0 ||
        !readable(pair->fd, path->connect_seconds) ||
        recv(pair->fd, &pair->peer, sizeof pair->peer, 0) <= 0) {
        close_pair(&pair->base);
        return refuse("connecting: rejected");
    }
    *connected = &pair->base;
    return SF_OK;
}

/* The context that a real GPU's address belongs to, or NULL. */
static void *gpu_context(void **cuda, const uint8_t *data)
{
    void *context = NULL;
    *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    int (*ask)(void *, int, const void *) = *cuda ? dlsym(*cuda, "cuPointerGetAttribute") : NULL;
    /* Pinned host memory has a context too, but the host can read it. */
    uint8_t byte;
    bool on_host = process_vm_readv(getpid(), &(struct iovec){&byte, 1}, 1,
                                    &(struct iovec){(void *)data, 1}, 1, 0) == 1;
    return ask && !on_host && ask(&context, CUDA_POINTER_CONTEXT, data) == 0 ? context : NULL;
}

static bool gpu_copy(void *cuda, void *context, void *to, const void *from, size_t size)
{
    int (*use)(void *) = dlsym(cuda, "cuCtxSetCurrent");
    int (*copy)(void *, const void *, size_t) = dlsym(cuda, "cuMemcpy_ptds");
    int (*finish)(void *) = dlsym(cuda, "cuStreamSynchronize_ptsz");
    return use(context) == 0 && copy(to, from, size) == 0 && finish(NULL) == 0;
}

static sf_status move(struct sf_queue_pair *base, const struct sf_nic_request *request)
{
    const struct pair *pair = (struct pair *)base;
    usleep((useconds_t)loopback_nic.delay_us[pair->nic]);
    long gpu_fails = request->local_key == GPU_KEY ? loopback_nic.gpu_fails : 0;
    if (loopback_nic.dead[pair->nic] || readable(pair->fd, 0) || gpu_fails == 1)
        return refuse("transport retry counter exceeded");
    void *cuda, *context = gpu_context(&cuda, request->data);
    uint8_t *copy = context ? calloc(request->size, 1) : NULL;
    struct iovec here = {copy ? copy : request->data, request->size};
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it is another process's address */
    struct iovec there = {(void *)request->remote_address, request->size};
    bool moved = (!context || !request->write ||
                  gpu_copy(cuda, context, copy, request->data, request->size)) &&
                 (request->write ? process_vm_writev : process_vm_readv)(
                     pair->peer, &here, 1, &there, 1, 0) == request->size;
    if (moved && loopback_nic.tap)
        loopback_nic.tap(request->write, here.iov_base, request->size);
    if (gpu_fails == 2 || (loopback_nic.corrupt_countdown > 0 &&
                           atomic_fetch_sub(&loopback_nic.corrupt_countdown, 1) == 1)) {
        uint8_t wrong = *(uint8_t *)here.iov_base ^ 1;
        process_vm_writev(request->write ? pair->peer : getpid(), &(struct iovec){&wrong, 1}, 1,
                          request->write ? &there : &here, 1, 0);
    }
    moved = moved && (!context || request->write ||
                      gpu_copy(cuda, context, request->data, copy, request->size));
    free(copy);
    loopback_nic.moved_bytes[pair->nic] += request->size;
    return moved ? SF_OK : refuse("remote access error");
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the table sets the types */
static sf_status register_memory(const struct sf_nic_domain *domain, uint8_t *data, size_t size,
                                 int dma_buf, struct sf_nic_memory *memory)
{
    /* The simulated GPU's memory never starts on a page. */
    void *cuda;
    bool on_gpu = (uintptr_t)data % (4 * SF_KIB) != 0 || gpu_context(&cuda, data);
    long limit = domain->owner ? 0 : loopback_nic.refuse_bytes_over;
    if (dma_buf >= 0 ? loopback_nic.refuse_dma_buf || fcntl(dma_buf, F_GETFD) < 0
        : on_gpu     ? loopback_nic.refuse_peermem
                     : limit > 0 && (long)size > limit)
        return refuse("registration is refused");
    loopback_nic.dma_bufs += dma_buf >= 0;
    loopback_nic.registrations += !domain->owner;
    loopback_nic.live_registrations++;
    *memory = (struct sf_nic_memory){.local_key = on_gpu || dma_buf >= 0 ? GPU_KEY : 0};
    return SF_OK;
}

static void withdraw(void *handle)
{
    (void)handle;
    loopback_nic.live_registrations--;
}

const struct sf_nic_ops *sf_nic_module(int version, sf_nic_explainer explainer)
{
    static const struct sf_nic_ops ops = {identify,        listen_on,    next_request, accept_pair,
                                          stop_listening,  connect_pair, move,         close_pair,
                                          register_memory, withdraw};
    explain = explainer;
    return version == SF_NIC_MODULE_VERSION ? &ops : NULL;
}
