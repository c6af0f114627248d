/* Turns an errno into the cause and the remedy. */
#include "volume/directory/refusal.h"

#include "base/util.h"

#include <pwd.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

bool sf_means_lacking(int number)
{
    return number == EPERM || number == ENOSYS || number == EOPNOTSUPP || number == EINVAL ||
           number == ESPIPE;
}

static struct sf_short_text user_name(uid_t id)
{
    struct sf_short_text name;
    struct passwd entry, *found = NULL;
    char buffer[4096];
    if (getpwuid_r(id, &entry, buffer, sizeof buffer, &found) == 0 && found)
        snprintf(name.text, sizeof name.text, "%s", entry.pw_name);
    else
        snprintf(name.text, sizeof name.text, "user %u", id);
    return name;
}

/* SF_OK if the directory itself lets this user write. */
static sf_status check_access(const char *path)
{
    struct statx about;
    if (statx(AT_FDCWD, path, 0, STATX_UID | STATX_MODE, &about) != 0)
        return errno == EACCES ? sf_fail_errno(errno, "cannot enter %s", path) : SF_OK;
    if (about.stx_attributes & (STATX_ATTR_IMMUTABLE | STATX_ATTR_APPEND))
        return sf_fail(SF_IO, "%s is immutable or append-only. Clear that with `chattr -i -a`",
                       path);
    if (faccessat(AT_FDCWD, path, W_OK | X_OK, AT_EACCESS) == 0 || errno != EACCES)
        return SF_OK;
    return sf_fail(SF_IO,
                   "Permission denied: %s belongs to %s and has mode %03o, and this process runs "
                   "as %s. Change its owner or its permissions, or use another location",
                   path, user_name(about.stx_uid).text, about.stx_mode & ACCESSPERMS,
                   user_name(geteuid()).text);
}

sf_status sf_explain_refusal(const char *path, int number, const char *ability)
{
    char buffer[128];
    const char *words = strerror_r(number, buffer, sizeof buffer);
    struct statvfs space;
    bool known = statvfs(path, &space) == 0;
    if (number == ENOSPC && known && space.f_files > 0 && space.f_favail == 0)
        return sf_fail(SF_NO_SPACE, "%s: the file system of %s has no inodes left (see `df -i`)",
                       words, path);
    if (number != EROFS && number != EACCES && !sf_means_lacking(number))
        return sf_error_set_cause(number);
    if (number == EROFS || (known && space.f_flag & ST_RDONLY))
        return sf_fail(SF_IO,
                       "Read-only file system at %s. Mount it for writing, or use a location that "
                       "can be written",
                       path);
    if (number == EACCES || number == EPERM)
        SF_TRY(check_access(path));
    if (number == EACCES)
        return sf_fail(SF_IO,
                       "%s, though the mode of %s allows it. Check the mount's options and "
                       "credentials, and any SELinux or AppArmor policy",
                       words, path);
    return sf_fail(SF_IO,
                   "the file system of %s does not %s (%s). Use another location; or for a "
                   "bucket, a mount that caches writes",
                   path, ability, words);
}
