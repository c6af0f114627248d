/* Chooses how a segment is striped, and names its columns. */
#include "volume/mirror/layout.h"

#include "volume/record.h"

#define RECORD_WORD "stripes"
enum { VERSION = 1, RECORD_BYTES = 32 };

static char mark_of(const struct sf_mirror *mirror)
{
    return SF_STRIPE_MARKS[mirror->folder != NULL];
}

struct sf_name_text sf_layout_name(const struct sf_mirror *mirror, const char *name, size_t file)
{
    struct sf_name_text out = {""};
    if (strlen(name) + 1 + strlen(RECORD_WORD) >= sizeof out.text)
        return out;
    if (file == SF_LAYOUT_RECORD)
        snprintf(out.text, sizeof out.text, "%s%c" RECORD_WORD, name, mark_of(mirror));
    else
        snprintf(out.text, sizeof out.text, "%s%cs%zu", name, mark_of(mirror), file);
    return out;
}

size_t sf_layout_parse(const struct sf_mirror *mirror, const char *text, struct sf_name_text *name)
{
    const char *mark = strrchr(text, mark_of(mirror));
    uint64_t file = SF_LAYOUT_RECORD;
    if (mark && mark[1]) {
        snprintf(name->text, sizeof name->text, "%.*s", (int)(mark - text), text);
        if (!sf_parse_number(mark + 2, 0, SF_MAX_MEMBERS - 1, &file))
            file = SF_LAYOUT_RECORD;
        if (strcmp(sf_layout_name(mirror, name->text, file).text, text) == 0)
            return file;
    }
    snprintf(name->text, sizeof name->text, "%s", text);
    return SF_NOT_STRIPED;
}

/* The fewest columns whose copies fall evenly on the members. */
struct sf_layout sf_layout_choose(struct sf_mirror *mirror, const char *name, uint64_t size)
{
    struct sf_group *group = mirror->group;
    sf_lock(&group->monitor);
    struct sf_layout layout = {size, group->label.stripe_bytes, 1};
    size_t members = sf_size_of(group->roster.present), copies = group->roster.copies;
    sf_unlock(&group->monitor);
    if (group->provisional || size % SF_IO_ALIGN != 0 || !*sf_layout_name(mirror, name, 0).text)
        return layout;
    while (members > 0 && layout.width * copies % members != 0 &&
           layout.width * layout.stripe_bytes < size)
        layout.width++;
    return layout;
}

uint64_t sf_layout_column_bytes(const struct sf_layout *layout, size_t column)
{
    uint64_t row = layout->width * layout->stripe_bytes, rest = layout->size % row;
    return layout->size / row * layout->stripe_bytes +
           sf_min(layout->stripe_bytes, rest - sf_min(rest, column * layout->stripe_bytes));
}

void sf_layout_shorten(struct sf_layout *layout, uint64_t size)
{
    layout->size = size;
    layout->width = sf_min(layout->width, sf_divide_up(size, layout->stripe_bytes));
}

sf_status sf_layout_create(struct sf_mirror *mirror, const char *name, struct sf_segment **record)
{
    return sf_copies_ops.create(&mirror->whole, sf_layout_name(mirror, name, SF_LAYOUT_RECORD).text,
                                sf_record_stored_bytes(RECORD_BYTES), record);
}

sf_status sf_layout_write(struct sf_segment *record, const struct sf_layout *layout)
{
    uint8_t bytes[2 * RECORD_BYTES];
    struct sf_encoder out = {.data = bytes, .capacity = sizeof bytes};
    sf_put_u64(&out, VERSION);
    sf_put_u64(&out, layout->size);
    sf_put_u64(&out, layout->stripe_bytes);
    sf_put_u64(&out, layout->width);
    return sf_record_fill(record, bytes, out.size);
}

sf_status sf_layout_parse_record(struct sf_decoder in, const char *name, struct sf_layout *layout)
{
    uint64_t version = sf_get_u64(&in);
    layout->size = sf_get_u64(&in);
    layout->stripe_bytes = sf_get_u64(&in);
    layout->width = sf_get_u64(&in);
    if (version != VERSION)
        return sf_fail_newer(name);
    bool sound = !in.failed && layout->size <= INT64_MAX / 2 && layout->size % SF_IO_ALIGN == 0 &&
                 sf_stripe_size_is_valid(layout->stripe_bytes) &&
                 layout->width - 1 < SF_MAX_MEMBERS;
    return sound ? SF_OK : sf_fail(SF_DAMAGED, "%s is not a valid layout", name);
}

sf_status sf_layout_read(struct sf_segment *record, struct sf_layout *layout)
{
    uint8_t *data;
    size_t size;
    SF_TRY(sf_record_read_from(record, SF_IO_ALIGN, &data, &size));
    sf_status status =
        sf_layout_parse_record((struct sf_decoder){.at = data, .left = size}, record->name, layout);
    free(data);
    return status;
}

sf_status sf_layout_find(struct sf_mirror *mirror, const char *name, struct sf_layout *layout)
{
    struct sf_name_text file = sf_layout_name(mirror, name, SF_LAYOUT_RECORD);
    struct sf_segment *record = NULL;
    sf_status status =
        *file.text ? sf_copies_ops.open(&mirror->whole, file.text, &record) : SF_NOT_FOUND;
    if (status == SF_OK)
        status = sf_layout_read(record, layout);
    sf_segment_close(record);
    return status == SF_NOT_FOUND ? sf_fail(status, "cannot open %s: no member has it", name)
                                  : status;
}
