/* Audits a segment on a volume that has one copy of it. */
#include "volume/audit.h"

void sf_verdict_add(struct sf_verdict *verdict, enum sf_health health, uint32_t repaired,
                    const char *finding)
{
    if (*finding && (health > verdict->health || !*verdict->finding))
        snprintf(verdict->finding, sizeof verdict->finding, "%s", finding);
    if (health > verdict->health)
        verdict->health = health;
    verdict->repaired += repaired;
}

static sf_status check_whole(struct sf_segment *segment, const struct sf_audit *audit)
{
    struct sf_index index;
    SF_TRY(sf_index_read(segment, &index));
    sf_status status = SF_OK;
    for (struct sf_span span = {0}; status == SF_OK && span.end < index.count;) {
        span = sf_index_span(&index, span.end, SF_AUDIT_BUFFER_BYTES);
        status = sf_span_read(segment, &index, &span,
                              (struct sf_io){.data = audit->buffer->data, .region = audit->buffer});
        if (status == SF_OK)
            status = sf_audit_advance(audit, span.size);
    }
    free(index.chunks);
    return status;
}

sf_status sf_audit_segment(struct sf_volume *volume, const char *name, struct sf_audit *audit)
{
    if (volume->ops->audit)
        return volume->ops->audit(volume, name, audit);
    struct sf_segment *segment = NULL;
    sf_status status = volume->ops->open(volume, name, &segment);
    if (status == SF_OK && segment->size > 0 && !audit->shallow)
        status = check_whole(segment, audit);
    if (status == SF_DAMAGED)
        sf_verdict_add(&audit->verdict, SF_BROKEN, 0, sf_error_message());
    sf_segment_close(segment);
    return status == SF_DAMAGED ? SF_OK : status;
}

sf_status sf_ensure_copies(struct sf_volume *volume, const char *name, bool shallow)
{
    struct sf_region buffer;
    struct sf_audit audit = {.repair = volume->redundant, .shallow = shallow, .buffer = &buffer};
    SF_TRY(sf_region_open_host(&buffer, SF_AUDIT_BUFFER_BYTES, NULL));
    sf_status status = sf_audit_segment(volume, name, &audit);
    sf_region_close(&buffer);
    return status == SF_OK && audit.verdict.health != SF_WHOLE
               ? sf_fail(SF_DAMAGED, "%s", audit.verdict.finding)
               : status;
}
