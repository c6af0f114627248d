/* Each thread's error message. */
#include "base/error.h"

#include <stdarg.h>

static _Thread_local char message[SF_MESSAGE_BYTES];

const char *sf_error_message(void)
{
    return message;
}

const char *sf_version(void)
{
    return SF_VERSION;
}

/* Formats aside first, because an argument may be the message itself. */
static void write_at(size_t position, const char *format, va_list arguments)
{
    char text[SF_MESSAGE_BYTES];
    vsnprintf(text, sizeof text - position, format, arguments);
    memcpy(message + position, text, strlen(text) + 1);
}

void sf_error_set(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_at(0, format, arguments);
    va_end(arguments);
}

void sf_error_append(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_at(strlen(message), format, arguments);
    va_end(arguments);
}

void sf_error_prefix(const char *format, ...)
{
    char cause[SF_MESSAGE_BYTES];
    memcpy(cause, message, sizeof cause);
    va_list arguments;
    va_start(arguments, format);
    write_at(0, format, arguments);
    va_end(arguments);
    sf_error_append(": %s", cause);
}

static const struct meaning {
    int number;
    sf_status status;
    const char *remedy;
} meanings[] = {
    {ENOSPC, SF_NO_SPACE, NULL},
    {EDQUOT, SF_NO_SPACE, NULL},
    {EFBIG, SF_IO, "Raise `ulimit -f`, or use a file system that allows large files"},
    {ENOENT, SF_NOT_FOUND, "Check the path, and that its drive is mounted"},
    {ENOTDIR, SF_INVALID,
     "A location is a directory: name one, or a drive that `stillframe format` has been run on"},
    {ENAMETOOLONG, SF_INVALID, "Use a shorter path"},
    {EEXIST, SF_EXISTS, NULL},
    {EACCES, SF_IO, "Check the owner and the permissions"},
    {EPERM, SF_IO, "Check the owner and the permissions"},
    {EROFS, SF_IO, "Use a location that can be written"},
    {ESTALE, SF_IO, "The file or its mount has gone from the file server. Mount it again"},
    {EMFILE, SF_IO, "Raise `ulimit -n`"},
    {ENOMEM, SF_NO_MEMORY, "Free some memory, or raise the limit"},
    {EAGAIN, SF_NO_MEMORY, "Raise `ulimit -u`, or the container's limit on threads"},
    {0, SF_IO, "Check the drive and the kernel log"},
};

static sf_status append_cause(int number)
{
    const struct meaning *meaning = meanings;
    while (meaning->number != 0 && meaning->number != number)
        meaning++;
    char buffer[128];
    sf_error_append("%s", strerror_r(number, buffer, sizeof buffer));
    if (meaning->remedy)
        sf_error_append(". %s", meaning->remedy);
    return meaning->status;
}

sf_status sf_error_set_cause(int number)
{
    message[0] = '\0';
    return append_cause(number);
}

sf_status sf_error_set_errno(int number, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_at(0, format, arguments);
    va_end(arguments);
    sf_error_append(": ");
    return append_cause(number);
}

void sf_error_keep(struct sf_error *error, sf_status status)
{
    if (status == SF_OK || error->status != SF_OK)
        return;
    error->status = status;
    memcpy(error->message, message, sizeof message);
}

sf_status sf_error_raise(const struct sf_error *error)
{
    if (error->status != SF_OK)
        memcpy(message, error->message, sizeof message);
    return error->status;
}
