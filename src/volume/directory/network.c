/* Recognises a network file system, and gets past its client's cache. */
#include "volume/directory/network.h"

#include <sys/stat.h>
#include <sys/vfs.h>

bool sf_is_on_network(int fd)
{
    static const uint32_t kinds[] = {
        0x6969,     /* NFS */
        0x0bd00bd0, /* Lustre */
        0x47504653, /* GPFS */
        0x19830326, /* BeeGFS */
        0x18031977, /* WEKA */
        0xaad7aaea, /* PanFS */
        0x00c36400, /* CephFS */
        0xff534d42, /* CIFS */
        0xfe534d42, /* SMB2 */
        0x01021997, /* 9P */
        0x65735546, /* FUSE, with virtiofs */
    };
    struct statfs about;
    if (fstatfs(fd, &about) != 0)
        return false;
    for (size_t i = 0; i < SF_COUNT(kinds); i++)
        if ((uint32_t)about.f_type == kinds[i])
            return true;
    return false;
}

void sf_revalidate(int directory)
{
    struct statx unused;
    (void)statx(directory, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_MTIME, &unused);
}
