/* Splits a location into a disk and a folder. */
#include "volume/directory/path.h"
#include "volume/raw/drive.h"
#include "volume/raw/raw.h"

#include <sys/stat.h>

static bool is_spdk(const char *location)
{
    return strncmp(location, SF_SPDK_SCHEME, strlen(SF_SPDK_SCHEME)) == 0;
}

static bool is_formatted_file(const char *path)
{
    FILE *file = fopen(path, "re");
    bool formatted = false;
    for (long page = 0; file && page < SF_RAW_TWINS; page++) {
        char magic[sizeof SF_RAW_MAGIC - 1];
        formatted |= fseek(file, page * SF_RAW_PAGE, SEEK_SET) == 0 &&
                     fread(magic, sizeof magic, 1, file) == 1 &&
                     memcmp(magic, SF_RAW_MAGIC, sizeof magic) == 0;
    }
    if (file)
        fclose(file);
    return formatted;
}

/* Cuts `path` down to the longest start of it that exists. */
static mode_t cut_to_existing(char *path)
{
    struct stat about;
    while (stat(path, &about) != 0) {
        char *slash = strrchr(path, '/');
        if (!slash || slash == path)
            return S_IFDIR;
        *slash = '\0';
    }
    return about.st_mode;
}

/* As realpath() would have it, so that two spellings are one run. */
static void copy_folder(char *from, char *to)
{
    size_t length = 0;
    *to = '\0';
    for (char *rest, *part = strtok_r(from, "/", &rest); part; part = strtok_r(NULL, "/", &rest)) {
        if (strcmp(part, "..") == 0) {
            const char *slash = strrchr(to, '/');
            to[length = slash ? (size_t)(slash - to) : 0] = '\0';
        } else if (strcmp(part, ".") != 0) {
            length +=
                (size_t)snprintf(to + length, PATH_MAX - length, "%s%s", length ? "/" : "", part);
        }
    }
}

bool sf_raw_locate(const char *location, struct sf_raw_place *place)
{
    bool spdk = is_spdk(location);
    char whole[PATH_MAX], disk[PATH_MAX], resolved[PATH_MAX];
    if (sf_path_expand(location + (spdk ? strlen(SF_SPDK_SCHEME) : 0), whole) != SF_OK)
        return false;
    memcpy(disk, whole, sizeof disk);
    bool by_path = !spdk || disk[0] == '/';
    mode_t kind = by_path ? cut_to_existing(disk) : S_IFBLK;
    if (!spdk && !S_ISBLK(kind) && !(S_ISREG(kind) && is_formatted_file(disk)))
        return false;
    if (!by_path)
        disk[strcspn(disk, "/")] = '\0';
    if (S_ISDIR(kind))
        memcpy(disk, whole, sizeof disk);
    copy_folder(whole + strlen(disk), place->folder);
    snprintf(place->disk, sizeof place->disk, "%s%s", spdk ? SF_SPDK_SCHEME : "",
             by_path && realpath(disk, resolved) ? resolved : disk);
    return true;
}

bool sf_is_raw(const char *location)
{
    struct sf_raw_place place;
    return sf_raw_locate(location, &place);
}

sf_status sf_raw_open_disk(const struct sf_raw_place *place, struct sf_disk **disk)
{
    return is_spdk(place->disk) ? sf_disk_open_spdk(place->disk + strlen(SF_SPDK_SCHEME), disk)
                                : sf_disk_open_kernel(place->disk, disk);
}

static void submit_to(void *target, struct sf_io *io)
{
    struct sf_disk *disk = target;
    disk->ops->submit(disk, io);
}

sf_status sf_raw_transfer(struct sf_disk *disk, struct sf_io io)
{
    return sf_io_run(submit_to, disk, io);
}
