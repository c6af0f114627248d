/* Asks the file system for its free space, and for the user's quota. */
#include "volume/directory/free_space.h"

#include "base/util.h"

#include <sys/quota.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>

/* Linux 5.14 has it, under one number on every architecture that stillframe runs on. */
#ifndef SYS_quotactl_fd
#define SYS_quotactl_fd 443
#endif

enum { QUOTA_BLOCK_BYTES = 1024 };

/* A soft limit counts too, since it turns hard when its grace ends. */
static uint64_t room_in_quota(int fd, unsigned kind, unsigned id)
{
    struct dqblk quota = {0};
    if (syscall(SYS_quotactl_fd, fd, QCMD((unsigned)Q_GETQUOTA, kind), id, &quota) != 0)
        return UINT64_MAX;
    uint64_t blocks = sf_min(quota.dqb_bhardlimit ? quota.dqb_bhardlimit : UINT64_MAX,
                             quota.dqb_bsoftlimit ? quota.dqb_bsoftlimit : UINT64_MAX);
    if (blocks > UINT64_MAX / QUOTA_BLOCK_BYTES)
        return UINT64_MAX;
    uint64_t bytes = blocks * QUOTA_BLOCK_BYTES;
    return bytes - sf_min(bytes, quota.dqb_curspace);
}

uint64_t sf_room_at(int fd)
{
    struct statvfs space;
    struct stat about;
    if (fstatvfs(fd, &space) != 0 || fstat(fd, &about) != 0)
        return UINT64_MAX;
    if (space.f_flag & ST_RDONLY)
        return 0;
    /* The kernel has taken a project's quota into these figures. Some FUSE mounts give none. */
    uint64_t room = space.f_blocks == 0 ? UINT64_MAX : (uint64_t)space.f_bavail * space.f_frsize;
    gid_t group = about.st_mode & S_ISGID ? about.st_gid : getegid();
    return sf_min(
        room, sf_min(room_in_quota(fd, USRQUOTA, geteuid()), room_in_quota(fd, GRPQUOTA, group)));
}
