/* Encodes and decodes a receipt. */
#include "store/receipt.h"

#include "volume/record.h"

void sf_receipt_fail(struct sf_receipt *receipt, sf_status status)
{
    if (status == SF_OK)
        return;
    receipt->status = status;
    snprintf(receipt->text, sizeof receipt->text, "%.*s", SF_RECEIPT_TEXT_BYTES - 1,
             sf_error_message());
}

void sf_receipt_count(const struct sf_receipt *receipt, struct sf_commit *commit)
{
    commit->tensor_count += receipt->tensor_count;
    commit->bytes += receipt->bytes;
    commit->stored_bytes += receipt->stored_bytes;
    for (size_t i = 0; i < SF_CAUSES; i++)
        commit->bytes_by_cause[i] += receipt->bytes_by_cause[i];
}

struct sf_name sf_receipt_name(struct sf_id id, uint32_t rank)
{
    return (struct sf_name){.kind = SF_KIND_RECEIPT, .rank = rank, .id = id};
}

static sf_status write_named(struct sf_volume *volume, struct sf_name name,
                             const struct sf_receipt *receipt, const char *commit)
{
    struct sf_encoder out = {0};
    sf_put_u32(&out, receipt->status);
    sf_put_text(&out, receipt->text);
    sf_put_digest(&out, receipt->manifest);
    sf_put_digest(&out, receipt->replicated);
    sf_put_u64(&out, receipt->tensor_count);
    sf_put_u64(&out, receipt->bytes);
    sf_put_u64(&out, receipt->stored_bytes);
    for (size_t i = 0; i < SF_CAUSES; i++)
        sf_put_u64(&out, receipt->bytes_by_cause[i]);
    sf_put_text(&out, sf_name_of(SF_KIND_COMMIT, receipt->base).text);
    sf_put_u64(&out, receipt->segment_count);
    for (size_t i = 0; i < receipt->segment_count; i++)
        sf_put_text(&out, sf_name_format(&receipt->segments[i]).text);
    if (commit)
        sf_put_text(&out, commit);
    sf_status status =
        out.failed ? sf_fail_memory()
                   : sf_record_write(volume, sf_name_format(&name).text, out.data, out.size);
    free(out.data);
    return status;
}

sf_status sf_receipt_write(struct sf_volume *volume, struct sf_id id, uint32_t rank,
                           const struct sf_receipt *receipt)
{
    return write_named(volume, sf_receipt_name(id, rank), receipt, NULL);
}

sf_status sf_draft_write(struct sf_volume *volume, const struct sf_commit *commit,
                         const struct sf_receipt *receipt)
{
    char *text = sf_commit_format(commit);
    SF_CHECK_MEMORY(text);
    sf_status status = write_named(volume, sf_draft_name(commit->id), receipt, text);
    free(text);
    return status;
}

static struct sf_name get_name(struct sf_decoder *in, enum sf_kind kind)
{
    struct sf_name name;
    if (!sf_name_parse(sf_get_text(in, SF_SEGMENT_NAME_BYTES - 1), &name) || name.kind != kind)
        in->failed = true;
    return name;
}

static sf_status parse(struct sf_decoder in, struct sf_name name, struct sf_receipt *receipt,
                       struct sf_commit **commit)
{
    uint32_t status = sf_get_u32(&in);
    snprintf(receipt->text, sizeof receipt->text, "%s",
             sf_get_text(&in, SF_RECEIPT_TEXT_BYTES - 1));
    receipt->manifest = sf_get_digest(&in);
    receipt->replicated = sf_get_digest(&in);
    receipt->tensor_count = sf_get_u64(&in);
    receipt->bytes = sf_get_u64(&in);
    receipt->stored_bytes = sf_get_u64(&in);
    for (size_t i = 0; i < SF_CAUSES; i++)
        receipt->bytes_by_cause[i] = sf_get_u64(&in);
    receipt->base = get_name(&in, SF_KIND_COMMIT).id;
    receipt->segment_count = sf_get_count(&in, 1, SF_MAX_RANK_SEGMENTS);
    for (size_t i = 0; i < receipt->segment_count; i++)
        receipt->segments[i] = get_name(&in, SF_KIND_DATA);
    const char *text = commit ? sf_get_text(&in, SF_MAX_COMMIT_BYTES) : NULL;
    receipt->status = (sf_status)status;
    if (in.failed || status > SF_RANKS || status == SF_PENDING)
        return sf_fail(SF_DAMAGED, "%s is not a receipt", sf_name_format(&name).text);
    return commit ? sf_commit_parse(text, name.id, commit) : SF_OK;
}

static sf_status read_named(struct sf_volume *volume, struct sf_name name,
                            struct sf_receipt *receipt, struct sf_commit **commit)
{
    uint8_t *data;
    size_t size, limit = SF_MAX_LOOKUP_BYTES + (commit ? SF_MAX_COMMIT_BYTES : 0);
    SF_TRY(sf_record_read(volume, sf_name_format(&name).text, limit, &data, &size));
    sf_status status = parse((struct sf_decoder){.at = data, .left = size}, name, receipt, commit);
    free(data);
    return status;
}

sf_status sf_receipt_parse(const struct sf_lookup *found, struct sf_id id, uint32_t rank,
                           struct sf_receipt *receipt)
{
    return parse((struct sf_decoder){.at = found->data, .left = found->size},
                 sf_receipt_name(id, rank), receipt, NULL);
}

sf_status sf_receipt_read(struct sf_volume *volume, struct sf_id id, uint32_t rank,
                          struct sf_receipt *receipt)
{
    return read_named(volume, sf_receipt_name(id, rank), receipt, NULL);
}

sf_status sf_draft_read(struct sf_volume *volume, struct sf_id id, struct sf_commit **commit,
                        struct sf_receipt *receipt)
{
    return read_named(volume, sf_draft_name(id), receipt, commit);
}
