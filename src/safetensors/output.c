/* Writes a draft file, and renames it once it is durable. */
#include "safetensors/output.h"

#include "base/descriptor.h"
#include "base/system.h"
#include "base/util.h"
#include "volume/directory/path.h"
#include "volume/directory/refusal.h"
#include "volume/directory/typed.h"

#include <libgen.h>
#include <sys/stat.h>

/* Reading a gap and writing it back is cheaper than another call, up to about a page. */
enum { PATCH_BYTES = 256 << 10, MAX_GAP_BYTES = 4096 };

static sf_status fail_to_write(const struct sf_output *output, int number)
{
    char folder[PATH_MAX];
    sf_status status =
        sf_explain_refusal(dirname(memcpy(folder, output->path, sizeof folder)), number,
                           "resize and rename files, and write out of order");
    sf_error_prefix("cannot write %s", output->path);
    if (status == SF_NO_SPACE)
        sf_error_append(". It needs %s: free some space, or name another drive",
                        sf_format_bytes(output->size).text);
    return sf_never_ok(status);
}

static const char *last_part(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static struct sf_short_text link_to(int fd)
{
    struct sf_short_text link;
    snprintf(link.text, sizeof link.text, "/proc/self/fd/%d", fd);
    return link;
}

static void name_draft(struct sf_output *output)
{
    snprintf(output->draft, sizeof output->draft, "stillframe-%016" PRIx64 ".part", sf_random());
}

/* A file with no name leaves nothing behind after kill -9, but NFS has none. */
static sf_status create_draft(struct sf_output *output)
{
    if (access(link_to(output->folder).text, F_OK) == 0)
        output->fd = openat(output->folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
    if (output->fd >= 0)
        return SF_OK;
    name_draft(output);
    output->fd = openat(output->folder, output->draft, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    return output->fd >= 0 ? SF_OK : fail_to_write(output, errno);
}

sf_status sf_output_open(struct sf_output *output, const char *typed, uint64_t size)
{
    *output = (struct sf_output){.size = size, .folder = -1, .fd = -1};
    SF_TRY(sf_check_typed_file(typed));
    SF_TRY(sf_path_expand(typed, output->path));
    const char *path = output->path;
    struct stat facts;
    bool exists = lstat(path, &facts) == 0;
    if (!exists && errno != ENOENT)
        return fail_to_write(output, errno);
    if (!*last_part(path) || (exists && !S_ISREG(facts.st_mode)))
        return sf_fail(SF_INVALID,
                       "\"%s\" is a folder, a link or a device. Move it away, or export "
                       "elsewhere",
                       path);
    size_t length = (size_t)(last_part(path) - path);
    char *folder = length > 0 ? strndup(path, length) : strdup(".");
    SF_CHECK_MEMORY(folder);
    output->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int number = errno;
    free(folder);
    if (output->folder < 0)
        return fail_to_write(output, number);
    SF_TRY(create_draft(output));
    if (exists && fchmod(output->fd, facts.st_mode & ACCESSPERMS) != 0 && errno != EPERM)
        return fail_to_write(output, errno);
    if (size > 0 && fallocate(output->fd, 0, 0, (off_t)size) != 0 &&
        (!sf_means_lacking(errno) || ftruncate(output->fd, (off_t)size) != 0))
        return fail_to_write(output, errno);
    output->patch = malloc(PATCH_BYTES);
    return output->patch ? SF_OK : sf_fail_memory();
}

static sf_status transfer(const struct sf_output *output, bool write, uint64_t offset,
                          uint8_t *data, size_t size)
{
    int failure = sf_move_at(output->fd, write, data, size, offset);
    return failure ? fail_to_write(output, failure) : SF_OK;
}

static sf_status flush(struct sf_output *output)
{
    size_t size = output->changed_bytes;
    output->known_bytes = output->changed_bytes = 0;
    return transfer(output, true, output->patch_offset, output->patch, size);
}

sf_status sf_output_write(struct sf_output *output, uint64_t offset, const void *data, size_t size)
{
    if (offset < output->patch_offset ||
        offset - output->patch_offset > output->changed_bytes + MAX_GAP_BYTES ||
        offset - output->patch_offset + size > PATCH_BYTES) {
        SF_TRY(flush(output));
        output->patch_offset = offset;
        if (size > PATCH_BYTES)
            return transfer(output, true, offset, (uint8_t *)data, size);
    }
    size_t at = offset - output->patch_offset, known = output->known_bytes;
    if (at > known) {
        output->known_bytes = sf_min(PATCH_BYTES, output->size - output->patch_offset);
        SF_TRY(transfer(output, false, output->patch_offset + known, output->patch + known,
                        output->known_bytes - known));
    }
    memcpy(output->patch + at, data, size);
    output->changed_bytes = sf_max(output->changed_bytes, at + size);
    output->known_bytes = sf_max(output->known_bytes, at + size);
    return SF_OK;
}

sf_status sf_output_finish(struct sf_output *output)
{
    SF_TRY(flush(output));
    free(output->patch);
    output->patch = NULL;
    return fsync(output->fd) == 0 ? SF_OK : fail_to_write(output, errno);
}

sf_status sf_output_publish(struct sf_output *output)
{
    if (!*output->draft) {
        name_draft(output);
        if (linkat(AT_FDCWD, link_to(output->fd).text, output->folder, output->draft,
                   AT_SYMLINK_FOLLOW) != 0)
            return fail_to_write(output, errno);
    }
    if (renameat2(output->folder, output->draft, output->folder, last_part(output->path), 0) != 0)
        return fail_to_write(output, errno);
    *output->draft = '\0';
    return sf_path_sync(output->folder, output->path);
}

void sf_output_close(struct sf_output *output)
{
    if (output->fd >= 0) {
        close(output->fd);
        if (*output->draft)
            unlinkat(output->folder, output->draft, 0);
    }
    if (output->folder >= 0)
        close(output->folder);
    free(output->patch);
}
