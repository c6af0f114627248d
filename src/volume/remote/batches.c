/* Requests that name many segments each. */
#include "base/log.h"
#include "volume/batch.h"
#include "volume/remote/client.h"

/* A request's other fields take less than a name. */
static bool has_room(size_t bytes_of_names)
{
    return bytes_of_names + (size_t)2 * SF_SEGMENT_NAME_BYTES <= SF_MAX_BODY_BYTES;
}

/* It frees `names`. */
static sf_status send_names(struct sf_remote *remote, enum sf_frame_type type, bool flag,
                            size_t count, struct sf_encoder *names)
{
    struct sf_encoder out = sf_frame_begin(type);
    sf_put_u32(&out, flag);
    sf_put_u64(&out, count);
    sf_put_bytes(&out, names->data, names->size);
    out.failed |= names->failed;
    free(names->data);
    return sf_frame_send(&remote->control, &out);
}

static void note_lack_of_batches(struct sf_remote *remote)
{
    if (!atomic_exchange(&remote->lacks_batches, true))
        sf_note("%s takes one request for each file: %s", remote->base.location,
                sf_error_message());
}

/* ---- Removing ---- */

struct removal {
    const struct sf_name_text *names;
    size_t count;
};

/* A server forgets what it has put off when the session ends, so each try sends all the names. */
static sf_status request_removal(struct sf_remote *remote, void *context)
{
    const struct removal *removal = context;
    for (size_t first = 0, end = 0; first < removal->count; first = end) {
        struct sf_encoder names = {0};
        struct sf_frame reply;
        while (end < removal->count && end - first < SF_MAX_BATCH_NAMES && has_room(names.size))
            sf_put_text(&names, removal->names[end++].text);
        SF_TRY(send_names(remote, SF_FRAME_REMOVE_MANY, end < removal->count, end - first, &names));
        SF_TRY(sf_frame_await(&remote->control, &reply));
    }
    return SF_OK;
}

sf_status sf_batches_remove(struct sf_volume *volume, const struct sf_name_text *names,
                            size_t count)
{
    struct sf_remote *remote = (struct sf_remote *)volume;
    if (!remote->lacks_batches) {
        sf_status status =
            sf_session_call(remote, request_removal, &(struct removal){names, count});
        if (status != SF_UNSUPPORTED)
            return status;
        note_lack_of_batches(remote);
    }
    for (size_t i = 0; i < count; i++)
        SF_TRY(volume->ops->remove(volume, names[i].text, true));
    return SF_OK;
}

/* ---- Looking up ---- */

struct question {
    struct sf_lookup *lookups[SF_MAX_BATCH_NAMES];
    size_t count;
    bool read;
    struct sf_encoder answers;
};

static sf_status request_lookups(struct sf_remote *remote, void *context)
{
    struct question *question = context;
    struct sf_encoder names = {0};
    for (size_t i = 0; i < question->count; i++)
        sf_put_text(&names, question->lookups[i]->name.text);
    SF_TRY(send_names(remote, SF_FRAME_LOOK_UP, question->read, question->count, &names));
    return sf_session_collect(remote, &question->answers);
}

static sf_status take_answers(const struct question *question)
{
    struct sf_decoder in = {.at = question->answers.data, .left = question->answers.size};
    for (size_t i = 0; i < question->count; i++) {
        struct sf_lookup *lookup = question->lookups[i];
        bool found = sf_get_u32(&in);
        size_t size = sf_get_count(&in, 1, found && question->read ? SF_MAX_LOOKUP_BYTES : 0);
        if (in.failed)
            return sf_fail(SF_IO, "the server's answer about %s is malformed. Check its version",
                           lookup->name.text);
        if (found && question->read) {
            SF_CHECK_MEMORY(lookup->data = sf_allocate(size, 1));
            sf_get_bytes(&in, lookup->data, lookup->size = size);
        }
        lookup->status = found ? SF_OK : SF_NOT_FOUND;
    }
    return SF_OK;
}

sf_status sf_batches_look_up(struct sf_volume *volume, struct sf_lookup *lookups, size_t count,
                             bool read)
{
    struct sf_remote *remote = (struct sf_remote *)volume;
    for (size_t at = 0; at < count && !remote->lacks_batches;) {
        struct question question = {.read = read};
        for (size_t bytes = 0; at < count && question.count < SF_MAX_BATCH_NAMES && has_room(bytes);
             at++) {
            if (lookups[at].status != SF_PENDING)
                continue;
            question.lookups[question.count++] = &lookups[at];
            bytes += strlen(lookups[at].name.text) + 1;
        }
        sf_status status =
            question.count > 0 ? sf_session_call(remote, request_lookups, &question) : SF_OK;
        if (status == SF_OK)
            status = take_answers(&question);
        free(question.answers.data);
        if (status != SF_UNSUPPORTED)
            SF_TRY(status);
        else
            note_lack_of_batches(remote);
    }
    return SF_OK;
}
