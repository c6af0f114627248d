/*
 * The RDMA module, on rdma_cm and libibverbs. Only the client posts work, one request at a time.
 *
 *   client                                        server
 *   resolve the address and route, connect(token) --> next_request(), accept()
 *   RDMA WRITE or READ, one SGE                   --> a slot, in the owner's protection domain
 */
#include "net/nic_module.h"

#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <time.h>

/* Soft-RoCE takes a count of 7 to mean for ever. An ACK timeout of N is 4.096 us times 2^N. */
enum { RETRIES = 6, LEAST_ACK_TIMEOUT = 14, MOST_ACK_TIMEOUT = 17, BACKLOG = 1024 };

struct domain {
    struct sf_nic_domain base;
    struct ibv_pd *pd;
    struct rdma_cm_id *anchor; /* keeps rdma_cm from closing the device under `pd` */
    struct domain *next;
};

struct pair {
    struct sf_queue_pair base;
    struct rdma_event_channel *events; /* NULL on a server, whose listener has them */
    struct rdma_cm_id *id;
    struct ibv_comp_channel *wakeups;
    struct ibv_cq *completions;
    double silence_seconds;
    bool unanswered;
};

static sf_nic_explainer explain;

/*
 * When a listener reads the event that a client has backed out, rdma_cm changes that client's queue
 * pair, with no lock. Just then the connection's own thread is apt to be destroying it.
 */
static pthread_mutex_t served_pairs = PTHREAD_MUTEX_INITIALIZER;

static sf_status fail(const char *what, int number)
{
    char buffer[128];
    explain("%s: %s", what, strerror_r(number, buffer, sizeof buffer));
    return SF_UNSUPPORTED;
}

#define REQUIRE(what, condition)                                                                   \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return fail(what, errno);                                                              \
    } while (0)

static double now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static bool readable_by(int fd, double deadline)
{
    for (double left; (left = deadline - now_seconds()) > 0;)
        if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)(left * 1000) + 1) > 0)
            return true;
    errno = ETIMEDOUT;
    return false;
}

static bool never_block(int fd)
{
    return fcntl(fd, F_SETFL, O_NONBLOCK) == 0;
}

static sf_status bind_id(struct rdma_event_channel *events, union sf_address address,
                         struct rdma_cm_id **id)
{
    address.v4.sin_port = 0;
    REQUIRE("rdma_create_id", rdma_create_id(events, id, NULL, RDMA_PS_TCP) == 0);
    int cause = rdma_bind_addr(*id, &address.any) != 0 ? errno : (*id)->verbs ? 0 : ENODEV;
    /* iWARP needs the memory that a READ lands in to be open to the other side. */
    if (cause == 0 && (*id)->verbs->device->transport_type != IBV_TRANSPORT_IB)
        cause = EPROTONOSUPPORT;
    if (cause == 0)
        return SF_OK;
    rdma_destroy_id(*id);
    return fail("rdma_bind_addr", cause);
}

static sf_status identify(const union sf_address *address, char nic[SF_NIC_NAME_BYTES])
{
    struct rdma_cm_id *id;
    SF_TRY(bind_id(NULL, *address, &id));
    snprintf(nic, SF_NIC_NAME_BYTES, "%s", ibv_get_device_name(id->verbs->device));
    rdma_destroy_id(id);
    return SF_OK;
}

/* ---- Protection domains and memory ---- */

static sf_status open_domain(struct domain *domain, struct rdma_cm_id *id)
{
    struct ibv_device_attr limits;
    union sf_address local;
    memcpy(&local, rdma_get_local_addr(id), sizeof local);
    REQUIRE("ibv_query_device", (errno = ibv_query_device(id->verbs, &limits)) == 0);
    REQUIRE("ibv_alloc_pd", domain->pd = ibv_alloc_pd(id->verbs));
    domain->base.max_registration_bytes = limits.max_mr_size;
    snprintf(domain->base.nic, sizeof domain->base.nic, "%s",
             ibv_get_device_name(id->verbs->device));
    sf_status status = bind_id(NULL, local, &domain->anchor);
    if (status != SF_OK)
        ibv_dealloc_pd(domain->pd);
    return status;
}

static struct domain *domain_for(struct rdma_cm_id *id, const void *owner)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct domain *domains;
    pthread_mutex_lock(&lock);
    struct domain *domain = domains;
    while (domain && (domain->pd->context != id->verbs || domain->base.owner != owner))
        domain = domain->next;
    if (!domain) {
        struct domain fresh = {.base.owner = owner, .next = domains};
        domain = malloc(sizeof *domain);
        if ((domain ? open_domain(&fresh, id) : fail("malloc", ENOMEM)) == SF_OK) {
            *domain = fresh;
            domains = domain;
        } else {
            free(domain);
            domain = NULL;
        }
    }
    pthread_mutex_unlock(&lock);
    return domain;
}

static sf_status register_memory(const struct sf_nic_domain *base, uint8_t *data, size_t size,
                                 int dma_buf, struct sf_nic_memory *memory)
{
    struct ibv_pd *pd = ((const struct domain *)base)->pd;
    /*
     * Relaxed ordering lets PCIe reorder the NIC's writes, which some hosts need for their full
     * rate. A NIC or kernel without it ignores the flag. Nobody polls this memory, and every
     * transfer is checked by its digests.
     */
    unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING |
                      (base->owner ? IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ : 0U);
    struct ibv_mr *registered =
        dma_buf < 0 ? ibv_reg_mr_iova2(pd, data, size, (uintptr_t)data, access)
                    : ibv_reg_dmabuf_mr(pd, 0, size, (uintptr_t)data, dma_buf, (int)access);
    if (!registered) {
        char buffer[128];
        explain("%s refuses to register %zu KiB (%s)", base->nic, size >> 10,
                strerror_r(errno, buffer, sizeof buffer));
        return SF_UNSUPPORTED;
    }
    *memory = (struct sf_nic_memory){registered, registered->lkey, registered->rkey};
    return SF_OK;
}

static void withdraw(void *handle)
{
    ibv_dereg_mr(handle);
}

/* ---- Queue pairs ---- */

static sf_status create_queue_pair(struct pair *pair, const void *owner)
{
    struct domain *domain = domain_for(pair->id, owner);
    if (!domain)
        return SF_UNSUPPORTED;
    pair->base.domain = &domain->base;
    if (!owner)
        REQUIRE("ibv_create_comp_channel",
                (pair->wakeups = ibv_create_comp_channel(pair->id->verbs)) &&
                    never_block(pair->wakeups->fd));
    REQUIRE("ibv_create_cq",
            pair->completions = ibv_create_cq(pair->id->verbs, 4, NULL, pair->wakeups, 0));
    struct ibv_qp_init_attr wanted = {
        .send_cq = pair->completions,
        .recv_cq = pair->completions,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    REQUIRE("rdma_create_qp", rdma_create_qp(pair->id, domain->pd, &wanted) == 0);
    return SF_OK;
}

static void close_pair(struct sf_queue_pair *base)
{
    struct pair *pair = (struct pair *)base;
    if (pair->unanswered)
        rdma_reject(pair->id, NULL, 0);
    if (pair->id && pair->id->qp) {
        rdma_disconnect(pair->id);
        if (!pair->events)
            pthread_mutex_lock(&served_pairs);
        rdma_destroy_qp(pair->id);
        if (!pair->events)
            pthread_mutex_unlock(&served_pairs);
    }
    if (pair->completions)
        ibv_destroy_cq(pair->completions);
    if (pair->wakeups)
        ibv_destroy_comp_channel(pair->wakeups);
    if (pair->id)
        rdma_destroy_id(pair->id);
    if (pair->events)
        rdma_destroy_event_channel(pair->events);
    free(pair);
}

static sf_status open_events(struct rdma_event_channel **events)
{
    REQUIRE("rdma_create_event_channel",
            (*events = rdma_create_event_channel()) && never_block((*events)->fd));
    return SF_OK;
}

/* ---- The server's side ---- */

static void stop_listening(void *listener)
{
    struct rdma_cm_id *id = listener;
    struct rdma_event_channel *events = id->channel;
    rdma_destroy_id(id);
    rdma_destroy_event_channel(events);
}

static sf_status listen_on(union sf_address *address, void **listener)
{
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
    SF_TRY(open_events(&events));
    if (bind_id(events, *address, &id) != SF_OK) {
        rdma_destroy_event_channel(events);
        return SF_UNSUPPORTED;
    }
    if (rdma_listen(id, BACKLOG) != 0) {
        sf_status status = fail("rdma_listen", errno);
        stop_listening(id);
        return status;
    }
    /* The port lies at the same place in both families. */
    address->v4.sin_port = rdma_get_src_port(id);
    *listener = id;
    return SF_OK;
}

/* Other events need no action: a queue pair lives and dies with its stream's TCP connection. */
static sf_status next_request(void *listener, double seconds, struct sf_token *token,
                              struct sf_queue_pair **requested)
{
    struct rdma_event_channel *events = ((struct rdma_cm_id *)listener)->channel;
    struct rdma_cm_event *event;
    if (!readable_by(events->fd, now_seconds() + seconds))
        return SF_PENDING;
    pthread_mutex_lock(&served_pairs);
    int result = rdma_get_cm_event(events, &event);
    pthread_mutex_unlock(&served_pairs);
    if (result != 0)
        return SF_PENDING;
    struct rdma_cm_id *id = event->event == RDMA_CM_EVENT_CONNECT_REQUEST ? event->id : NULL;
    *token = (struct sf_token){{0}};
    if (id && event->param.conn.private_data_len >= sizeof *token)
        memcpy(token, event->param.conn.private_data, sizeof *token);
    rdma_ack_cm_event(event);
    struct pair *pair = id ? malloc(sizeof *pair) : NULL;
    if (!pair) {
        if (id)
            rdma_destroy_id(id);
        return SF_PENDING;
    }
    *pair = (struct pair){.id = id, .unanswered = true};
    *requested = &pair->base;
    return SF_OK;
}

static sf_status accept_pair(struct sf_queue_pair *base, const void *owner)
{
    struct pair *pair = (struct pair *)base;
    SF_TRY(create_queue_pair(pair, owner));
    REQUIRE("rdma_accept",
            rdma_accept(pair->id, &(struct rdma_conn_param){.responder_resources = 1}) == 0);
    pair->unanswered = false;
    return SF_OK;
}

/* ---- The client's side ---- */

static sf_status expect(struct pair *pair, enum rdma_cm_event_type wanted, double deadline)
{
    struct rdma_cm_event *event;
    while (rdma_get_cm_event(pair->events, &event) != 0)
        REQUIRE("connecting",
                (errno == EAGAIN || errno == EINTR) && readable_by(pair->events->fd, deadline));
    bool as_wanted = event->event == wanted;
    if (!as_wanted)
        explain("connecting: %s (status %d)", rdma_event_str(event->event), event->status);
    rdma_ack_cm_event(event);
    return as_wanted ? SF_OK : SF_UNSUPPORTED;
}

static int set_option(struct pair *pair, int name, uint8_t value)
{
    return rdma_set_option(pair->id, RDMA_OPTION_ID, name, &value, sizeof value);
}

static sf_status establish(struct pair *pair, struct sf_nic_path path, struct sf_token token)
{
    double deadline = now_seconds() + path.connect_seconds;
    int wait_ms = (int)(path.connect_seconds * 1000);
    SF_TRY(open_events(&pair->events));
    REQUIRE("rdma_create_id", rdma_create_id(pair->events, &pair->id, NULL, RDMA_PS_TCP) == 0);
    /* The class is set before the route is resolved, since resolving picks the priority. */
    if (path.traffic_class != SF_NO_TRAFFIC_CLASS)
        REQUIRE("setting the traffic class",
                set_option(pair, RDMA_OPTION_ID_TOS, (uint8_t)path.traffic_class) == 0);
    /* The NIC should give up before we do. A kernel that lacks the option keeps its default. */
    uint8_t timeout = MOST_ACK_TIMEOUT;
    while (timeout > LEAST_ACK_TIMEOUT &&
           (RETRIES + 1) * 4.096e-6 * (1 << timeout) > path.silence_seconds)
        timeout--;
    set_option(pair, RDMA_OPTION_ID_ACK_TIMEOUT, timeout);

    REQUIRE("rdma_resolve_addr",
            rdma_resolve_addr(pair->id, &path.from.any, &path.to.any, wait_ms) == 0);
    SF_TRY(expect(pair, RDMA_CM_EVENT_ADDR_RESOLVED, deadline));
    REQUIRE("rdma_resolve_route", rdma_resolve_route(pair->id, wait_ms) == 0);
    SF_TRY(expect(pair, RDMA_CM_EVENT_ROUTE_RESOLVED, deadline));
    SF_TRY(create_queue_pair(pair, NULL));
    struct rdma_conn_param wanted = {.private_data = &token,
                                     .private_data_len = sizeof token,
                                     .initiator_depth = 1,
                                     .retry_count = RETRIES};
    REQUIRE("rdma_connect", rdma_connect(pair->id, &wanted) == 0);
    return expect(pair, RDMA_CM_EVENT_ESTABLISHED, deadline);
}

static sf_status connect_pair(const struct sf_nic_path *path, struct sf_token token,
                              struct sf_queue_pair **connected)
{
    struct pair *pair = calloc(1, sizeof *pair);
    REQUIRE("calloc", pair);
    pair->silence_seconds = path->silence_seconds;
    sf_status status = establish(pair, *path, token);
    if (status == SF_OK)
        *connected = &pair->base;
    else
        close_pair(&pair->base);
    return status;
}

static sf_status await_completion(struct pair *pair, struct ibv_wc *completion)
{
    double deadline = now_seconds() + pair->silence_seconds;
    for (;;) {
        /* The queue is armed before the poll, or a completion between the two would wake nobody. */
        REQUIRE("ibv_req_notify_cq", (errno = ibv_req_notify_cq(pair->completions, 0)) == 0);
        int count = ibv_poll_cq(pair->completions, 1, completion);
        if (count != 0)
            return count > 0 ? SF_OK : fail("ibv_poll_cq", EIO);
        REQUIRE("a transfer", readable_by(pair->wakeups->fd, deadline));
        struct ibv_cq *queue;
        void *context;
        if (ibv_get_cq_event(pair->wakeups, &queue, &context) == 0)
            ibv_ack_cq_events(queue, 1);
    }
}

static sf_status move(struct sf_queue_pair *base, const struct sf_nic_request *request)
{
    struct pair *pair = (struct pair *)base;
    struct ibv_send_wr *refused;
    struct ibv_send_wr work = {
        .sg_list = &(struct ibv_sge){(uintptr_t)request->data, request->size, request->local_key},
        .num_sge = 1,
        .opcode = request->write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
        .wr.rdma = {request->remote_address, request->remote_key},
    };
    REQUIRE("ibv_post_send", (errno = ibv_post_send(pair->id->qp, &work, &refused)) == 0);
    struct ibv_wc completion;
    SF_TRY(await_completion(pair, &completion));
    if (completion.status == IBV_WC_SUCCESS)
        return SF_OK;
    explain("RDMA %s: %s", request->write ? "WRITE" : "READ", ibv_wc_status_str(completion.status));
    return SF_UNSUPPORTED;
}

const struct sf_nic_ops *sf_nic_module(int version, sf_nic_explainer explainer)
{
    static const struct sf_nic_ops ops = {
        .identify = identify,
        .listen = listen_on,
        .next_request = next_request,
        .accept = accept_pair,
        .stop_listening = stop_listening,
        .connect = connect_pair,
        .move = move,
        .close = close_pair,
        .register_memory = register_memory,
        .withdraw = withdraw,
    };
    explain = explainer;
    if (version != SF_NIC_MODULE_VERSION) {
        explain("the RDMA module is of another stillframe version");
        return NULL;
    }
    /* Before Linux 5.12, a fork could take pages from under the NIC. */
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
        ibv_fork_init();
    int count = 0;
    struct ibv_device **devices = ibv_get_device_list(&count);
    if (devices)
        ibv_free_device_list(devices);
    if (count > 0)
        return &ops;
    explain("there is no RDMA device");
    return NULL;
}
