/* A bdev on the first namespace of a controller that is bound to vfio-pci. */
#include "block/spdk/backend.h"
#include "block/spdk/complaints.h"
#include "block/spdk/environment.h"

#include <spdk/env.h>
#include <spdk/module/bdev/nvme.h>
#include <spdk/nvme.h>

#define DEVICES "/sys/bus/pci/devices/"
#define NVME_CLASS "0x010802"

/* From module/bdev/nvme/bdev_nvme.h, which SPDK does not install. Zeroed, it matches any path. */
struct spdk_nvme_path_id {
    struct spdk_nvme_transport_id trid;
    struct spdk_nvme_host_id hostid;
    TAILQ_ENTRY(spdk_nvme_path_id) link;
    uint64_t last_failed_tsc;
};

enum { MAX_NAMESPACES = 1024 };

/* The last part of where one of the device's links in sysfs leads, or "". */
static const char *follow(const char *address, const char *link, char target[PATH_MAX])
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, DEVICES "%s/%s", address, link);
    return realpath(path, target) ? strrchr(target, '/') + 1 : "";
}

static sf_status check_class(const char *address)
{
    char path[PATH_MAX], class[sizeof NVME_CLASS];
    snprintf(path, sizeof path, DEVICES "%s/class", address);
    FILE *file = fopen(path, "re");
    if (!file)
        return sf_fail(SF_NOT_FOUND, "there is no such PCI device. `lspci -D` lists them");
    bool is_nvme = fgets(class, sizeof class, file) && strcmp(class, NVME_CLASS) == 0;
    fclose(file);
    return is_nvme ? SF_OK
                   : sf_fail(SF_INVALID,
                             "it is not an NVMe controller. `lspci -Dd ::0108` lists those");
}

static sf_status check_binding(const char *address)
{
    char target[PATH_MAX];
    if (!*follow(address, "iommu_group", target))
        return sf_fail(SF_UNSUPPORTED, "it is not behind an IOMMU. Turn that on in the firmware, "
                                       "and on Intel boot with intel_iommu=on");
    const char *driver = follow(address, "driver", target);
    if (strcmp(driver, "vfio-pci") != 0)
        return sf_fail(*driver ? SF_EXISTS : SF_UNSUPPORTED,
                       "it is bound to %s, not to vfio-pci. If nothing uses it, run `driverctl "
                       "set-override %s vfio-pci`",
                       *driver ? driver : "no driver", address);
    if (!spdk_iommu_is_enabled())
        return sf_fail(SF_UNSUPPORTED,
                       "vfio had no IOMMU to offer when this process first used SPDK. Load "
                       "vfio-pci, without its no-IOMMU mode, and start the process again");
    return SF_OK;
}

static sf_status fail_in_use(void)
{
    return sf_fail(SF_EXISTS, "it is in use. A raw drive serves one process, so share it through "
                              "`stillframe serve`");
}

/* SPDK gives one error for every cause. vfio lets one process have a group, and says so. */
static sf_status explain_refusal(const char *address, int result)
{
    char target[PATH_MAX], group[PATH_MAX];
    snprintf(group, sizeof group, "/dev/vfio/%s", follow(address, "iommu_group", target));
    int fd = open(group, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return errno == EBUSY ? fail_in_use() : sf_fail_errno(errno, "cannot open %s", group);
    close(fd);
    sf_status status = sf_spdk_fail(result, "SPDK cannot attach it");
    sf_error_append(". It needs %d MiB under `ulimit -l`, a /var/tmp that can be written, and "
                    "every device of its IOMMU group bound to vfio-pci",
                    SF_SPDK_HEAP_MIB);
    return status;
}

static void detach(const char *label)
{
    struct sf_outcome outcome = {0};
    if (spdk_bdev_nvme_delete(label, &(struct spdk_nvme_path_id){0}, sf_outcome_set, &outcome) == 0)
        sf_outcome_await(&outcome);
}

static void attached(void *outcome, size_t namespaces, int result)
{
    sf_outcome_set(outcome, result < 0 ? result : (int)namespaces);
}

static sf_status attach(const char *address, const char *label, char bdev[SF_BDEV_NAME_BYTES])
{
    SF_TRY(check_class(address));
    SF_TRY(check_binding(address));
    struct spdk_nvme_transport_id transport = {0};
    spdk_nvme_trid_populate_transport(&transport, SPDK_NVME_TRANSPORT_PCIE);
    snprintf(transport.traddr, sizeof transport.traddr, "%s", address);
    struct spdk_nvme_ctrlr_opts options;
    spdk_nvme_ctrlr_get_default_ctrlr_opts(&options, sizeof options);
    /* Each entry takes a page of the heap. What does not fit waits in SPDK. */
    options.io_queue_size = 2 * SF_SPDK_MAX_REQUESTS;
    const char *namespaces[MAX_NAMESPACES];
    struct sf_outcome outcome = {0};
    int result = spdk_bdev_nvme_create(&transport, label, namespaces, MAX_NAMESPACES, attached,
                                       &outcome, &options, NULL);
    if (result != 0)
        return explain_refusal(address, result);
    result = sf_outcome_await(&outcome);
    if (result > 0) {
        snprintf(bdev, SF_BDEV_NAME_BYTES, "%s", namespaces[0]);
        return SF_OK;
    }
    sf_status status =
        result < 0 ? sf_spdk_fail(result, "the controller does not start")
                   : sf_fail(SF_NOT_FOUND, "it has no namespace. Make one with `nvme create-ns`");
    detach(label);
    return status;
}

const struct sf_backend sf_nvme_backend = {attach, detach};
