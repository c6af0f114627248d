/* Writes and parses the record of a tag that was set or released by hand. */
#include "store/tag_record.h"

#include "base/util.h"
#include "volume/record.h"

enum { MAX_RECORD_BYTES = SF_MAX_COMMIT_BYTES + SF_IO_ALIGN };

uint32_t sf_tag_record_digest(const char *tag)
{
    return (uint32_t)sf_digest_of(tag, strlen(tag)).low;
}

sf_status sf_tag_record_write(struct sf_volume *volume, const struct sf_tag_record *record,
                              const struct sf_commit *commit)
{
    char *copy = commit ? sf_commit_format(commit) : NULL;
    struct sf_encoder out = {.failed = commit && !copy};
    sf_put_u64(&out, record->after);
    sf_put_text(&out, record->tag);
    sf_put_text(&out, copy ? copy : "");
    sf_status status =
        out.failed ? sf_fail_memory()
        : out.size > MAX_RECORD_BYTES
            ? sf_fail(SF_INVALID, "its commit is too large to copy. Tag it with save(tag=)")
            : sf_record_write(volume, sf_name_format(&record->name).text, out.data, out.size);
    free(out.data);
    free(copy);
    return status;
}

static sf_status parse(struct sf_decoder in, struct sf_tag_record *record,
                       struct sf_commit **commit)
{
    const struct sf_name *name = &record->name;
    uint64_t after = sf_get_u64(&in);
    const char *tag = sf_get_text(&in, SF_MAX_TAG_BYTES);
    const char *copy = sf_get_text(&in, MAX_RECORD_BYTES);
    if (in.failed || sf_check_tag(tag) != SF_OK || sf_tag_record_digest(tag) != name->part ||
        after < sf_id_age(name->id) || (*copy != '\0') != (name->kind == SF_KIND_TAG))
        return sf_fail(SF_DAMAGED, "%s is not the record of a tag", sf_name_format(name).text);
    if (commit)
        SF_TRY(sf_commit_parse(copy, name->id, commit));
    record->after = after;
    return sf_copy_text(tag, &record->tag);
}

sf_status sf_tag_record_read(struct sf_volume *volume, struct sf_tag_record *record,
                             struct sf_commit **commit)
{
    uint8_t *data;
    size_t size;
    SF_TRY(
        sf_record_read(volume, sf_name_format(&record->name).text, MAX_RECORD_BYTES, &data, &size));
    sf_status status = parse((struct sf_decoder){.at = data, .left = size}, record, commit);
    free(data);
    return status;
}

void sf_tag_record_clear(struct sf_tag_record *record)
{
    free(record->tag);
    free(record->problem);
    *record = (struct sf_tag_record){.name = record->name};
}
