/* Reads and writes a member's label. */
#include "volume/mirror/label.h"

#include "base/system.h"
#include "volume/listing.h"
#include "volume/record.h"

/* A live writer of the same name is about to seal it. */
#define LEFTOVER_SECONDS 1.0
enum { VERSION = 1, MAX_LABEL_BYTES = 1 << 16 };

struct sf_short_text sf_label_name(uint64_t generation)
{
    struct sf_short_text name;
    snprintf(name.text, sizeof name.text, SF_LABEL_PREFIX "%010" PRIu64, generation);
    return name;
}

bool sf_is_label(const char *name)
{
    uint64_t generation;
    return strncmp(name, SF_LABEL_PREFIX, strlen(SF_LABEL_PREFIX)) == 0 &&
           sf_parse_number(name + strlen(SF_LABEL_PREFIX), 0, UINT32_MAX, &generation) &&
           strcmp(name, sf_label_name(generation).text) == 0;
}

const struct sf_label_entry *sf_label_find(const struct sf_label *label, uint64_t id)
{
    for (size_t i = 0; i < label->count; i++)
        if (label->entries[i].id == id)
            return &label->entries[i];
    return NULL;
}

bool sf_label_entry_is_at(const struct sf_label_entry *entry, const char *location)
{
    return strncmp(entry->location, location, sizeof entry->location - 1) == 0;
}

static sf_status decode(const char *name, struct sf_decoder in, struct sf_label *label,
                        uint64_t *id)
{
    if (sf_get_u64(&in) != VERSION)
        return sf_fail_newer(name);
    label->set = sf_get_u64(&in);
    label->generation = sf_get_u64(&in);
    *id = sf_get_u64(&in);
    label->stripe_bytes = sf_get_u64(&in);
    label->copies = sf_get_u32(&in);
    label->assured = sf_get_u32(&in);
    label->count = sf_get_count(&in, 1, SF_MAX_MEMBERS);
    for (struct sf_label_entry *entry = label->entries; entry < label->entries + label->count;
         entry++) {
        entry->id = sf_get_u64(&in);
        entry->place = sf_get_u32(&in);
        snprintf(entry->location, sizeof entry->location, "%s",
                 sf_get_text(&in, sizeof entry->location - 1));
        in.failed |= entry->id == 0 || entry->place >= SF_MAX_MEMBERS ||
                     sf_label_find(label, entry->id) != entry;
    }
    bool sound = !in.failed && strcmp(name, sf_label_name(label->generation).text) == 0 &&
                 sf_label_find(label, *id) && sf_stripe_size_is_valid(label->stripe_bytes) &&
                 label->assured >= 1 && label->assured <= label->copies &&
                 label->copies <= label->count;
    return sound ? SF_OK : sf_fail(SF_DAMAGED, "%s is not a valid label", name);
}

sf_status sf_label_read_one(struct sf_volume *volume, const char *name, struct sf_label *label,
                            uint64_t *id)
{
    uint8_t *data;
    size_t size;
    SF_TRY(sf_record_read(volume, name, MAX_LABEL_BYTES, &data, &size));
    sf_status status = decode(name, (struct sf_decoder){.at = data, .left = size}, label, id);
    free(data);
    return status;
}

static void note_content(void *blank, const struct sf_stored *stored)
{
    *(bool *)blank &= !*stored->name;
}

static sf_status read_newest(struct sf_volume *volume, struct sf_label *label, uint64_t *id,
                             bool *blank)
{
    struct sf_listing listing;
    sf_status status = sf_listing_take(volume, &listing);
    if (status == SF_OK)
        status = sf_fail(SF_NOT_FOUND, "it has no label");
    for (size_t i = listing.count; i-- > 0;) {
        const struct sf_listed_name *at = &listing.all[i];
        *blank &= !at->sealed || sf_is_label(at->name);
        if (at->sealed && sf_is_label(at->name) &&
            (status == SF_NOT_FOUND || status == SF_DAMAGED) &&
            (status = sf_label_read_one(volume, at->name, label, id)) == SF_NOT_FOUND)
            status = SF_PENDING;
    }
    sf_listing_free(&listing);
    return status;
}

sf_status sf_label_read(struct sf_volume *volume, struct sf_label *label, uint64_t *id, bool *blank)
{
    enum { MAX_CHANGES = 8 };
    sf_status status = SF_PENDING;
    *blank = true;
    for (int round = 0; status == SF_PENDING && round < MAX_CHANGES; round++)
        status = read_newest(volume, label, id, blank);
    if (status == SF_NOT_FOUND && volume->served)
        SF_TRY(volume->ops->survey(volume, NULL, note_content, blank));
    return status == SF_PENDING ? SF_IO : status;
}

sf_status sf_create_past_leftover(struct sf_volume *volume, const char *name, uint64_t size,
                                  struct sf_segment **segment)
{
    sf_status status = volume->ops->create(volume, name, size, segment);
    if (status != SF_EXISTS)
        return status;
    sf_sleep(LEFTOVER_SECONDS);
    SF_TRY(volume->ops->remove(volume, name, false));
    return volume->ops->create(volume, name, size, segment);
}

sf_status sf_label_remove_before(struct sf_volume *volume, const char *name)
{
    struct sf_listing listing;
    sf_status status = sf_listing_take(volume, &listing);
    for (size_t i = 0; status == SF_OK && i < listing.count; i++) {
        const struct sf_listed_name *at = &listing.all[i];
        if (sf_is_label(at->name) && (!name || strcmp(at->name, name) < 0))
            status = volume->ops->remove(volume, at->name, at->sealed);
    }
    sf_listing_free(&listing);
    return status;
}

static sf_status write_file(struct sf_volume *volume, const char *name,
                            const struct sf_encoder *out)
{
    struct sf_segment *segment = NULL;
    SF_TRY(sf_create_past_leftover(volume, name, sf_record_stored_bytes(out->size), &segment));
    sf_status status = sf_record_fill(segment, out->data, out->size);
    if (status == SF_OK)
        status = volume->ops->seal(segment);
    sf_segment_close(segment);
    return status;
}

static bool is_damaged(struct sf_volume *volume, const char *name)
{
    uint8_t *data = NULL;
    size_t size;
    sf_status status = sf_record_read(volume, name, MAX_LABEL_BYTES, &data, &size);
    free(data);
    return status == SF_DAMAGED;
}

sf_status sf_label_write(struct sf_volume *volume, const struct sf_label *label, uint64_t id)
{
    struct sf_encoder out = {0};
    sf_put_u64(&out, VERSION);
    sf_put_u64(&out, label->set);
    sf_put_u64(&out, label->generation);
    sf_put_u64(&out, id);
    sf_put_u64(&out, label->stripe_bytes);
    sf_put_u32(&out, label->copies);
    sf_put_u32(&out, label->assured);
    sf_put_u64(&out, label->count);
    for (size_t i = 0; i < label->count; i++) {
        sf_put_u64(&out, label->entries[i].id);
        sf_put_u32(&out, label->entries[i].place);
        sf_put_text(&out, label->entries[i].location);
    }
    struct sf_short_text name = sf_label_name(label->generation);
    sf_status status = out.failed ? sf_fail_memory() : write_file(volume, name.text, &out);
    if (status == SF_EXISTS && is_damaged(volume, name.text) &&
        (status = volume->ops->remove(volume, name.text, true)) == SF_OK)
        status = write_file(volume, name.text, &out);
    free(out.data);
    /* The one that is there may be unsynced, so the older ones stay too. */
    return status == SF_OK       ? sf_label_remove_before(volume, name.text)
           : status == SF_EXISTS ? SF_OK
                                 : status;
}

sf_status sf_fail_as_member(struct sf_volume *volume)
{
    struct sf_label *label = sf_allocate(1, sizeof *label);
    const char *locations[SF_MAX_MEMBERS];
    uint64_t id;
    bool blank;
    char *whole = NULL;
    if (label && sf_label_read(volume, label, &id, &blank) == SF_OK) {
        for (size_t i = 0; i < label->count; i++)
            locations[i] = label->entries[i].location;
        whole = sf_locations_join(locations, label->count);
    }
    sf_error_set("%s is one member of a mirror, and holds only a part. Name the whole, such as "
                 "%s",
                 volume->location, whole ? whole : SF_MIRROR_SCHEME "A,B");
    free(whole);
    free(label);
    return SF_INVALID;
}
