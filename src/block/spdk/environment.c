/* Starts SPDK inside another program's process. */
#include "block/spdk/environment.h"

#include "base/util.h"
#include "block/spdk/complaints.h"

#include <rte_eal.h>
#include <spdk/accel.h>
#include <spdk/bdev.h>
#include <spdk/env.h>
#include <spdk/module/bdev/nvme.h>
#include <spdk/thread.h>

enum { COMMAND_TIMEOUT_US = 30 * 1000 * 1000, THREADS = SF_SPDK_MAX_DRIVES + 1 };
enum { FEWEST_SMALL_BUFFERS = 64, FEWEST_LARGE_BUFFERS = 8 };

static struct sf_loop main_loop;
static struct sf_error start_error;

/* NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage): the linker's names */
int __wrap_sigaction(int number, const struct sigaction *action, struct sigaction *before);
int __wrap_rte_eal_cleanup(void);

/* SPDK would take SIGBUS as soon as it is loaded, and swallow those that are not its own. */
int __wrap_sigaction(int number, const struct sigaction *action, struct sigaction *before)
{
    (void)number, (void)action, (void)before;
    errno = EPERM;
    return -1;
}

/* At exit SPDK would unmap its heap under running threads, or stop a parent's drives. */
int __wrap_rte_eal_cleanup(void)
{
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage) */

/* DPDK pins its threads to the CPUs of its one "core", so that is given all that are allowed. */
static sf_status map_all_cpus(char *map, size_t size)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return sf_fail_errno(errno, "cannot list the CPUs");
    size_t length = (size_t)snprintf(map, size, "0@(");
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            length += (size_t)snprintf(map + length, size - length, "%zu,", cpu);
    map[length - 1] = ')';
    return SF_OK;
}

static sf_status start_dpdk(void)
{
    char cpus[CPU_SETSIZE * sizeof "1023,"];
    SF_TRY(map_all_cpus(cpus, sizeof cpus));
    struct spdk_env_opts options = {.opts_size = sizeof options};
    spdk_env_opts_init(&options);
    options.name = "stillframe";
    options.core_mask = NULL;
    options.lcore_map = cpus;
    /* Behind an IOMMU a controller uses virtual addresses, so plain pages serve as well. */
    options.no_huge = true;
    options.mem_size = SF_SPDK_HEAP_MIB;
    /* Low enough for an IOMMU with only 39 address bits. */
    options.base_virtaddr = 4 * SF_GIB;
    int result = spdk_env_init(&options);
    /* DPDK makes a directory for each process, and leaves it empty. */
    rmdir(rte_eal_get_runtime_dir());
    return result == 0 ? SF_OK : sf_spdk_fail(result, "DPDK does not start");
}

/* The defaults take hundreds of MiB, mostly for buffers that requests here never borrow. */
static int shrink_pools(void)
{
    struct spdk_iobuf_opts buffers;
    spdk_iobuf_get_opts(&buffers, sizeof buffers);
    buffers.small_pool_count = FEWEST_SMALL_BUFFERS;
    buffers.large_pool_count = FEWEST_LARGE_BUFFERS;
    /* The bdev layer still cuts every request to fit one, with room to align it. */
    buffers.large_bufsize = SF_SPDK_MAX_TRANSFER_BYTES + buffers.small_bufsize;

    struct spdk_accel_opts accel;
    spdk_accel_get_opts(&accel, sizeof accel);
    accel.small_cache_size = accel.large_cache_size = 0;
    accel.task_count = accel.sequence_count = accel.buf_count = SF_SPDK_MAX_REQUESTS;

    /* Each thread keeps enough for a full queue, and DPDK holds back more for the main one. */
    struct spdk_bdev_opts bdev;
    spdk_bdev_get_opts(&bdev, sizeof bdev);
    bdev.bdev_io_cache_size = SF_SPDK_MAX_REQUESTS;
    bdev.bdev_io_pool_size = THREADS * SF_SPDK_MAX_REQUESTS + 2 * RTE_MEMPOOL_CACHE_MAX_SIZE;
    bdev.iobuf_small_cache_size = bdev.iobuf_large_cache_size = 0;
    bdev.bdev_auto_examine = false;

    int result = spdk_iobuf_set_opts(&buffers);
    result = result ? result : spdk_accel_set_opts(&accel);
    return result ? result : spdk_bdev_set_opts(&bdev);
}

static int configure_nvme(void)
{
    struct spdk_bdev_nvme_opts options;
    spdk_bdev_nvme_get_opts(&options, sizeof options);
    /* Without this a flush succeeds at once, and the controller never hears of it. */
    options.enable_flush = true;
    /* As the kernel does. Without this a lost command is awaited for ever. */
    options.timeout_us = options.timeout_admin_us = COMMAND_TIMEOUT_US;
    options.action_on_timeout = SPDK_BDEV_NVME_TIMEOUT_ACTION_RESET;
    return spdk_bdev_nvme_set_opts(&options);
}

static int start_bdev_layer(void)
{
    int result = shrink_pools();
    result = result ? result : configure_nvme();
    result = result ? result : spdk_iobuf_initialize();
    result = result ? result : spdk_accel_initialize();
    if (result != 0)
        return result;
    struct sf_outcome outcome = {0};
    spdk_bdev_initialize(sf_outcome_set, &outcome);
    return sf_outcome_await(&outcome);
}

static sf_status start_spdk(void *unused)
{
    (void)unused;
    sf_spdk_collect_complaints(true);
    SF_TRY(start_dpdk());
    size_t messages = (size_t)(THREADS + 4) * SPDK_MSG_MEMPOOL_CACHE_SIZE;
    int result = spdk_thread_lib_init_ext(NULL, NULL, 0, messages);
    if (result != 0)
        return sf_spdk_fail(result, "SPDK's threads do not start");
    SF_TRY(sf_loop_enter_spdk("main"));
    result = start_bdev_layer();
    return result == 0 ? SF_OK : sf_spdk_fail(result, "SPDK's bdev layer does not start");
}

/* DPDK allows no second try, so a failure is kept. */
static void start(void)
{
    sf_status status = sf_loop_start(&main_loop, "sf-spdk");
    sf_error_keep(&start_error,
                  status == SF_OK ? sf_loop_call(&main_loop, start_spdk, NULL) : status);
}

struct managed_call {
    sf_status (*function)(void *context);
    void *context;
};

static sf_status run_managed_call(void *context)
{
    const struct managed_call *managed_call = context;
    sf_spdk_collect_complaints(true);
    sf_status status = managed_call->function(managed_call->context);
    sf_spdk_collect_complaints(false);
    return status;
}

sf_status sf_spdk_manage(sf_status (*function)(void *context), void *context)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    SF_TRY(sf_error_raise(&start_error));
    return sf_loop_call(&main_loop, run_managed_call, &(struct managed_call){function, context});
}
