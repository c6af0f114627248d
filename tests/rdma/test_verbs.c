/* The real module on Soft-RoCE, from rxe0 to rxe1. */
#include "net/sysfs.h"
#include "support/contract.h"
#include "support/fake_gpu.h"
#include "support/served.h"
#include "volume/remote/client.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CLIENT_MAX_MR_BYTES = 3 << 20, PACKET_BYTES = 4096 };

static atomic_ulong largest_client_registration, open_client_registrations, dma_buf_tries;

static void *real(const char *name)
{
    return dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name);
}

static bool is_clients(struct ibv_context *context)
{
    return strcmp(context->device->name, "rxe0") == 0;
}

/* The client's NIC claims a small limit, and what is registered with it is noted. */
SF_API int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    int result = ((__typeof__(ibv_query_device) *)real("ibv_query_device"))(context, device_attr);
    if (is_clients(context))
        device_attr->max_mr_size = CLIENT_MAX_MR_BYTES;
    return result;
}

SF_API struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                       unsigned access)
{
    if (is_clients(pd->context)) {
        largest_client_registration = sf_max(largest_client_registration, length);
        open_client_registrations +=
            access != (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING);
    }
    return ((__typeof__(ibv_reg_mr_iova2) *)real("ibv_reg_mr_iova2"))(pd, addr, length, iova,
                                                                      access);
}

SF_API struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                        uint64_t iova, int fd, int access)
{
    dma_buf_tries++;
    return ((__typeof__(ibv_reg_dmabuf_mr) *)real("ibv_reg_dmabuf_mr"))(pd, offset, length, iova,
                                                                        fd, access);
}

static void start(void)
{
    unsetenv("STILLFRAME_RDMA_DEVICES");
    setenv("STILLFRAME_TRANSPORT", "rdma", 1);
    serving.listen = "192.0.2.2:0";
    start_server();
}

static uint64_t packets_received(const char *name)
{
    return strtoull(
        sf_sysfs_read("/sys/class/infiniband/%s/ports/1/hw_counters/rcvd_pkts", name).text, NULL,
        10);
}

TEST(rdma_keeps_the_contract_from_a_link_local_first_gid_and_in_small_registrations)
{
    REQUIRE(strncmp(sf_sysfs_read("/sys/class/infiniband/rxe0/ports/1/gids/0").text, "fe80", 4) ==
            0);
    uint64_t at_client = packets_received("rxe0"), at_server = packets_received("rxe1");
    serving.plain_data = true;
    start();
    REQUIRE(strstr(check_volume_contract(location).route, "from rxe0 to 192.0.2.2"));
    REQUIRE(packets_received("rxe1") - at_server > CONTRACT_BULK_BYTES / PACKET_BYTES);
    REQUIRE(packets_received("rxe0") - at_client > CONTRACT_BULK_BYTES / PACKET_BYTES);
    assert_int_equal(server->tenants.first->moved_bytes[true][false] +
                         server->tenants.first->moved_bytes[false][false],
                     0);
    assert_int_equal(largest_client_registration, CLIENT_MAX_MR_BYTES);
    assert_int_equal(open_client_registrations, 0);
}

static struct sf_remote *open_as(const char *key)
{
    struct sf_volume *volume;
    setenv("STILLFRAME_KEY", key, 1);
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    return (struct sf_remote *)volume;
}

static sf_status read_slot(struct sf_remote *remote, struct sf_server_slot *slot,
                           uint32_t remote_key)
{
    struct sf_nic_window window;
    struct sf_queue_pair *pair = remote->streams[0].pair;
    OK(sf_nic_window(pair->domain, &remote->bounce, remote->bounce.data, &window));
    return remote->nic->move(
        pair, &(struct sf_nic_request){false, remote->bounce.data, (uintptr_t)slot->region.data,
                                       PACKET_BYTES, window.memory.local_key, remote_key});
}

TEST(the_key_to_one_tenants_slot_is_no_use_to_another)
{
    start();
    struct sf_remote *alice = open_as(ALICE);
    const struct sf_nic_domain *domain = NULL;
    EVENTUALLY(server->connections->pair && (domain = server->connections->pair->domain));
    struct sf_remote *bob = open_as(BOB);
    struct sf_server_slot *slot;
    struct sf_nic_window window;
    OK(sf_slots_take(&server->slots, domain->owner, false, &server->stopping, &slot));
    OK(sf_nic_window(domain, &slot->region, slot->region.data, &window));
    OK(read_slot(alice, slot, window.memory.remote_key));
    FAILS(read_slot(bob, slot, window.memory.remote_key), SF_UNSUPPORTED, "remote access error");
    sf_slots_give(&server->slots, slot);
    sf_volume_close(&alice->base);
    sf_volume_close(&bob->base);
}

TEST(after_a_fork_the_parent_goes_on_by_rdma_and_the_child_by_tcp)
{
    start();
    struct model model;
    model_init(&model, 3 * SF_MIB);
    sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
    OK(save_step(checkpointer, &model, 1, NULL));
    if (fork() == 0) {
        unsetenv("STILLFRAME_TRANSPORT");
        _exit(restored_step(&model) != 1 || take_warnings("forked from one that uses RDMA") != 1);
    }
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    OK(save_step(checkpointer, &model, 2, NULL));
    OK(sf_close(checkpointer));
    assert_int_equal(restored_step(&model), 2);
    model_free(&model);
}

/* Soft-RoCE refuses dma-buf, and takes the simulated GPU's addresses as nvidia-peermem would. */
TEST(the_spare_goes_straight_through_the_verbs)
{
    serving.plain_data = true;
    start();
    fake_gpu_start();
    struct model model;
    model_init(&model, 10 * SF_MIB);
    for (size_t i = 0; i < MODEL_TENSORS; i++)
        model.tensors[i].device = 0;
    sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
    struct sf_stats stats = {.size = sizeof stats};
    int64_t step;
    OK(sf_resume(checkpointer, NULL));
    OK(save_step(checkpointer, &model, 1, NULL));
    model_set(&model, 0);
    OK(sf_restore(checkpointer, &model.state, NULL, &step));
    sf_get_stats(checkpointer, &stats);
    OK(sf_close(checkpointer));
    REQUIRE(model_is(&model, 1) && strstr(stats.route, "GPUDirect by nvidia-peermem"));
    REQUIRE(dma_buf_tries > 0 && fake_gpu.copied_bytes == 0);
    fake_gpu_stop();
    model_free(&model);
}

MAIN(SERVED(rdma_keeps_the_contract_from_a_link_local_first_gid_and_in_small_registrations),
     SERVED(the_key_to_one_tenants_slot_is_no_use_to_another),
     SERVED(after_a_fork_the_parent_goes_on_by_rdma_and_the_child_by_tcp),
     SERVED(the_spare_goes_straight_through_the_verbs))
