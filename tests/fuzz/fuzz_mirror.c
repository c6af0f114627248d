/* The input is read as a member's label, and as a striped segment's layout. */
#include "fuzz/memory_volume.h"
#include "volume/mirror/layout.h"
#include "volume/record.h"

enum { GENERATION = 3 };

static void put_label(const struct sf_label *label, uint64_t id, struct sf_encoder *out)
{
    memory_clear();
    OK(sf_label_write(&memory_volume, label, id));
    take_record(sf_label_name(GENERATION).text, out);
}

static bool is_label(struct sf_decoder in)
{
    static struct sf_label label;
    uint64_t id;
    bool blank;
    if (!put_record(sf_label_name(GENERATION).text, in) ||
        sf_label_read(&memory_volume, &label, &id, &blank) != SF_OK)
        return false;
    REQUIRE(blank && sf_label_find(&label, id) && label.count <= SF_MAX_MEMBERS);
    REQUIRE(label.assured >= 1 && label.assured <= label.copies && label.copies <= label.count);
    for (size_t i = 0; i < label.count; i++)
        REQUIRE(label.entries[i].place < SF_MAX_MEMBERS &&
                sf_label_find(&label, label.entries[i].id) == &label.entries[i]);
    REQUIRE(sf_fail_as_member(&memory_volume) == SF_INVALID);

    struct sf_encoder out = {0};
    put_label(&label, id, &out);
    REQUIRE(out.size <= in.left && memcmp(out.data, in.at, out.size) == 0);
    free(out.data);
    return true;
}

static void put_layout(const struct sf_layout *layout, struct sf_encoder *out)
{
    struct sf_segment *record;
    OK(memory_volume.ops->create(&memory_volume, "new", sf_record_stored_bytes(1), &record));
    OK(sf_layout_write(record, layout));
    OK(memory_volume.ops->seal(record));
    sf_segment_close(record);
    take_record("new", out);
}

static bool is_layout(struct sf_decoder in)
{
    struct sf_segment *record = NULL;
    struct sf_layout layout;
    bool taken = put_record("layout", in) &&
                 memory_volume.ops->open(&memory_volume, "layout", &record) == SF_OK &&
                 sf_layout_read(record, &layout) == SF_OK;
    sf_segment_close(record);
    if (!taken)
        return false;
    uint64_t bytes = 0;
    for (size_t i = 0; i < layout.width; i++) {
        REQUIRE(i < SF_MAX_MEMBERS && sf_layout_column_bytes(&layout, i) % SF_IO_ALIGN == 0);
        bytes += sf_layout_column_bytes(&layout, i);
    }
    struct sf_encoder out = {0};
    put_layout(&layout, &out);
    REQUIRE(bytes == layout.size && memcmp(out.data, in.at, out.size) == 0);
    free(out.data);
    return true;
}

bool fuzz(struct sf_decoder in)
{
    memory_clear();
    bool label = is_label(in);
    return is_layout(in) || label;
}

void make_seeds(void)
{
    static const struct sf_label label = {
        .set = 7,
        .generation = GENERATION,
        .stripe_bytes = 4 * SF_MIB,
        .copies = 2,
        .assured = 1,
        .count = 3,
        .entries = {{11, 0, "/a"}, {12, 1, "/b,c"}, {13, 1, "sf://h/run"}}};
    struct sf_encoder seed = {0};
    put_label(&label, 12, &seed);
    add_seed(&seed);
    put_layout(&(struct sf_layout){.size = 21 * SF_MIB, .stripe_bytes = 4 * SF_MIB, .width = 3},
               &seed);
    add_seed(&seed);
}
