#include "support/contract.h"

#include "base/system.h"
#include "support/fixture.h"
#include "volume/batch.h"
#include "volume/record.h"

enum { RECORD_BYTES = 2500000, PIECES = 24, LONG_LISTING = 80 };

static sf_status count_segment(void *counts, const char *name, bool sealed)
{
    ((int *)counts)[sealed] += strcmp(name, "one") == 0;
    return SF_OK;
}

static void require_listed(struct sf_volume *volume, int unsealed, int sealed)
{
    int counts[2] = {0};
    OK(volume->ops->list(volume, count_segment, counts));
    REQUIRE(counts[false] == unsealed && counts[true] == sealed);
}

static void names_and_seals(struct sf_volume *volume)
{
    struct sf_segment *segment;
    OK(volume->ops->create(volume, "one", SF_IO_ALIGN, &segment));
    require_listed(volume, 1, 0);
    REQUIRE(volume->ops->open(volume, "one", &segment) == SF_NOT_FOUND);
    sf_segment_close(segment);
    require_listed(volume, 0, 0);

    static uint8_t written[RECORD_BYTES];
    fill_random(written, sizeof written, 7);
    OK(sf_record_write(volume, "one", written, sizeof written));
    REQUIRE(sf_record_write(volume, "one", "other", 5) == SF_EXISTS);
    require_listed(volume, 0, 1);
    uint8_t *data;
    size_t size;
    OK(sf_record_read(volume, "one", sizeof written, &data, &size));
    REQUIRE(size == sizeof written && memcmp(data, written, size) == 0);

    OK(volume->ops->open(volume, "one", &segment));
    OK(volume->ops->remove(volume, "one", true));
    OK(volume->ops->remove(volume, "one", true));
    require_listed(volume, 0, 0);
    /* A bucket keeps nothing that is removed, and must say so. */
    sf_status status = sf_segment_read(segment, SF_MIB, data, SF_MIB);
    REQUIRE(status == SF_OK ? memcmp(data, written + SF_MIB, SF_MIB) == 0
                            : status == SF_DAMAGED && volume->in_bucket);
    FAILS(sf_segment_read(segment, segment->size, data, SF_IO_ALIGN), SF_DAMAGED, "cut short");
    free(data);
    sf_segment_close(segment);
}

static void replacing(struct sf_volume *volume)
{
    struct sf_segment *old, *segment;
    uint8_t *data;
    size_t size;
    OK(sf_record_write(volume, "one", "old", 3));
    OK(volume->ops->open(volume, "one", &old));
    OK(volume->ops->create(volume, "one", sf_record_stored_bytes(5), &segment));
    OK(sf_record_fill(segment, (const uint8_t *)"newer", 5));
    OK(volume->ops->replace(segment));
    sf_segment_close(segment);
    require_listed(volume, 0, 1);
    OK(sf_record_read(volume, "one", 5, &data, &size));
    assert_int_equal(size, 5);
    free(data);
    OK(sf_record_read_from(old, 5, &data, &size));
    assert_int_equal(size, 3);
    free(data);
    sf_segment_close(old);
    OK(volume->ops->remove(volume, "one", true));
}

static void times_and_room(struct sf_volume *volume)
{
    int64_t written_ms, renewed_ms, read_ms;
    REQUIRE(sf_volume_room_bytes(volume) > 0);
    REQUIRE(volume->ops->stamp(volume, "one", true, &read_ms) == SF_NOT_FOUND);
    OK(sf_record_write(volume, "one", "old", volume->in_bucket ? 0 : 3));
    OK(volume->ops->stamp(volume, "one", false, &written_ms));
    REQUIRE(llabs(written_ms - sf_wall_time_ms()) < 600000);
    sf_sleep(0.02);
    OK(volume->ops->stamp(volume, "one", false, &read_ms));
    assert_int_equal(read_ms, written_ms);
    OK(volume->ops->stamp(volume, "one", true, &renewed_ms));
    OK(volume->ops->stamp(volume, "one", false, &read_ms));
    REQUIRE(renewed_ms > written_ms && read_ms == renewed_ms);
    OK(volume->ops->remove(volume, "one", true));
}

struct batch {
    struct sf_monitor monitor;
    size_t done, failed;
};

static void count_done(struct sf_io *io, sf_status status)
{
    struct batch *batch = io->owner;
    sf_lock(&batch->monitor);
    batch->done++;
    batch->failed += status != SF_OK;
    sf_notify(&batch->monitor);
    sf_unlock(&batch->monitor);
}

void transfer_all_at_once(struct sf_segment *segment, struct sf_io *ios, size_t count)
{
    struct batch batch = {0};
    sf_monitor_init(&batch.monitor);
    for (size_t i = 0; i < count; i++) {
        ios[i].done = count_done;
        ios[i].owner = &batch;
        segment->volume->ops->submit(segment, &ios[i]);
    }
    sf_lock(&batch.monitor);
    while (batch.done < count)
        sf_await(&batch.monitor);
    sf_unlock(&batch.monitor);
    sf_monitor_destroy(&batch.monitor);
    assert_int_equal(batch.failed, 0);
}

/* From the end backwards, cut at seeded places. What is left is larger than a server's slot. */
static void move_in_pieces(struct sf_segment *segment, bool write, struct sf_region *region,
                           uint64_t seed)
{
    struct sf_io ios[PIECES];
    for (size_t i = 0, end = region->size; i < PIECES; end = ios[i++].offset) {
        size_t size = i + 1 == PIECES ? end : (1 + next_random(&seed) % 100) * SF_IO_ALIGN;
        ios[i] = (struct sf_io){.write = write,
                                .data = region->data + end - size,
                                .offset = end - size,
                                .size = size,
                                .region = i % 2 ? region : NULL};
    }
    transfer_all_at_once(segment, ios, PIECES);
}

static void many_transfers_at_once(struct sf_volume *volume)
{
    struct sf_region written, read;
    struct sf_segment *segment;
    OK(sf_region_open_host(&written, CONTRACT_BULK_BYTES, NULL));
    OK(sf_region_open_host(&read, CONTRACT_BULK_BYTES, NULL));
    fill_random(written.data, written.size, 8);
    OK(volume->ops->create(volume, "bulk", written.size, &segment));
    REQUIRE(volume->ops->create(volume, "bulk", written.size, &(struct sf_segment *){0}) ==
            SF_EXISTS);
    move_in_pieces(segment, true, &written, 1);
    OK(volume->ops->seal(segment));
    sf_segment_close(segment);
    OK(volume->ops->open(volume, "bulk", &segment));
    assert_int_equal(segment->size, written.size);
    move_in_pieces(segment, false, &read, 2);
    REQUIRE(memcmp(written.data, read.data, read.size) == 0);
    sf_segment_close(segment);
    OK(volume->ops->remove(volume, "bulk", true));
    sf_region_close(&written);
    sf_region_close(&read);
}

static uint8_t *make_front(uint64_t data_bytes)
{
    uint8_t *data = sf_allocate_for_io(data_bytes);
    REQUIRE(data);
    fill_random(data, data_bytes, 9);
    return data;
}

/* From the end backwards, in pieces that grow. */
sf_status write_front(struct sf_segment *segment, uint64_t data_bytes)
{
    uint8_t *data = make_front(data_bytes);
    sf_status status = SF_OK;
    for (uint64_t end = data_bytes, size = SF_IO_ALIGN; status == SF_OK && end > 0; size *= 3) {
        size = sf_min(size, end);
        end -= size;
        status = sf_segment_write(segment, end, data + end, size);
    }
    free(data);
    return status;
}

bool has_front(struct sf_segment *segment, uint64_t data_bytes)
{
    uint8_t *expected = make_front(data_bytes), *found = sf_allocate_for_io(data_bytes);
    bool same = data_bytes == 0 || (sf_segment_read(segment, 0, found, data_bytes) == SF_OK &&
                                    memcmp(found, expected, data_bytes) == 0);
    free(expected);
    free(found);
    return same;
}

uint64_t shortened_bytes(uint64_t data_bytes)
{
    return data_bytes + SF_IO_ALIGN;
}

sf_status write_end(struct sf_segment *segment, uint64_t data_bytes)
{
    struct sf_chunk chunks[CONTRACT_BULK_BYTES / SF_CHUNK_BYTES];
    struct sf_index index = {.chunks = chunks, .data_bytes = data_bytes};
    uint8_t *data = make_front(data_bytes);
    for (uint64_t at = 0; at < data_bytes; at += SF_CHUNK_BYTES) {
        uint32_t size = (uint32_t)sf_min(SF_CHUNK_BYTES, data_bytes - at);
        chunks[index.count++] = (struct sf_chunk){
            .offset = at, .stored_bytes = size, .digest = sf_digest_of(data + at, size)};
    }
    free(data);
    return sf_index_write(segment, &index);
}

struct sf_verdict check_shortened(struct sf_volume *volume, uint64_t data_bytes)
{
    struct sf_segment *segment;
    struct sf_index index;
    OK(volume->ops->open(volume, "short", &segment));
    REQUIRE(segment->size == shortened_bytes(data_bytes) && has_front(segment, data_bytes));
    OK(sf_index_read(segment, &index));
    free(index.chunks);
    FAILS(volume->ops->shorten(segment, SF_IO_ALIGN), SF_INVALID, "sealed");
    sf_segment_close(segment);
    struct sf_region buffer;
    struct sf_audit audit = {.repair = true, .buffer = &buffer};
    OK(sf_region_open_host(&buffer, SF_AUDIT_BUFFER_BYTES, NULL));
    OK(sf_audit_segment(volume, "short", &audit));
    sf_region_close(&buffer);
    assert_int_equal(audit.verdict.health, SF_WHOLE);
    OK(volume->ops->remove(volume, "short", true));
    return audit.verdict;
}

static sf_status refuse_any(void *context, const char *name, bool sealed)
{
    (void)context;
    return sf_fail(SF_EXISTS, "%s is left, %ssealed", name, sealed ? "" : "un");
}

static void shortening(struct sf_volume *volume)
{
    const struct {
        uint64_t created_bytes, data_bytes;
    } cases[] = {{CONTRACT_BULK_BYTES, 0},
                 {CONTRACT_BULK_BYTES, 4 * SF_MIB + SF_IO_ALIGN},
                 {shortened_bytes(SF_IO_ALIGN), SF_IO_ALIGN}};
    for (size_t i = 0; i < SF_COUNT(cases); i++) {
        struct sf_segment *segment;
        uint64_t data_bytes = cases[i].data_bytes;
        OK(volume->ops->create(volume, "short", cases[i].created_bytes, &segment));
        OK(write_front(segment, data_bytes));
        const uint64_t wrong[] = {0, SF_IO_ALIGN + 1, segment->size + SF_IO_ALIGN};
        for (size_t j = 0; j < SF_COUNT(wrong); j++)
            FAILS(volume->ops->shorten(segment, wrong[j]), SF_INVALID, "cannot shorten short to");
        OK(volume->ops->shorten(segment, shortened_bytes(data_bytes)));
        assert_int_equal(segment->size, shortened_bytes(data_bytes));
        OK(write_end(segment, data_bytes));
        OK(volume->ops->seal(segment));
        FAILS(volume->ops->shorten(segment, SF_IO_ALIGN), SF_INVALID, "sealed");
        sf_segment_close(segment);
        assert_int_equal(check_shortened(volume, data_bytes).repaired, 0);
        OK(volume->ops->list(volume, refuse_any, NULL));
    }
}

static sf_status count_all(void *count, const char *name, bool sealed)
{
    *(size_t *)count += sealed && strlen(name) == SF_SEGMENT_NAME_BYTES - 1;
    return SF_OK;
}

static sf_status count_any(void *count, const char *name, bool sealed)
{
    (void)name, (void)sealed;
    ++*(size_t *)count;
    return SF_OK;
}

static void a_long_listing(struct sf_volume *volume)
{
    for (size_t i = 0; i < LONG_LISTING; i++) {
        char name[SF_SEGMENT_NAME_BYTES];
        snprintf(name, sizeof name, "%0127zu", i);
        OK(sf_record_write(volume, name, NULL, 0));
    }
    size_t count = 0;
    OK(volume->ops->list(volume, count_all, &count));
    assert_int_equal(count, LONG_LISTING);
}

/* It takes the names of a_long_listing(), which need several requests to a server. */
static void many_names_at_once(struct sf_volume *volume)
{
    enum { RECORDS = 3, ALL = LONG_LISTING + RECORDS + 1 };
    const size_t sizes[RECORDS] = {1, SF_MAX_LOOKUP_BYTES, SF_MAX_LOOKUP_BYTES};
    static struct sf_name_text names[ALL];
    uint8_t bytes[SF_MAX_LOOKUP_BYTES + RECORDS];
    fill_random(bytes, sizeof bytes, 1);
    struct sf_lookup *lookups = sf_allocate(ALL, sizeof *lookups);
    REQUIRE(lookups);
    for (size_t i = 0; i < ALL; i++) {
        snprintf(names[i].text, sizeof names[i].text, i < LONG_LISTING ? "%0127zu" : "r%zu", i);
        lookups[i] = (struct sf_lookup){names[i], .status = SF_PENDING};
    }
    struct sf_lookup *records = lookups + LONG_LISTING;
    for (size_t i = 0; i < RECORDS; i++)
        OK(sf_record_write(volume, records[i].name.text, bytes + i, sizes[i]));
    OK(sf_volume_look_up(volume, records, RECORDS + 1, true));
    for (size_t i = 0; i < RECORDS; i++)
        REQUIRE(records[i].size == sizes[i] && memcmp(records[i].data, bytes + i, sizes[i]) == 0);
    OK(sf_volume_look_up(volume, lookups, ALL, false));
    for (size_t i = 0; i < ALL; i++)
        assert_int_equal(lookups[i].status, i + 1 < ALL ? SF_OK : SF_NOT_FOUND);
    sf_lookups_free(lookups, ALL);

    /* This one is large enough for a mirror to stripe. */
    struct sf_segment *segment;
    OK(volume->ops->create(volume, "short", shortened_bytes(4 * SF_MIB), &segment));
    OK(write_front(segment, 4 * SF_MIB));
    OK(write_end(segment, 4 * SF_MIB));
    OK(volume->ops->seal(segment));
    sf_segment_close(segment);
    struct sf_lookup large = {.name = {"short"}, .status = SF_PENDING};
    OK(sf_volume_look_up(volume, &large, 1, false));
    OK(large.status);
    names[0] = large.name;
    OK(sf_volume_remove_many(volume, names, ALL));
    size_t count = 0;
    OK(volume->ops->list(volume, count_any, &count));
    assert_int_equal(count, 1);
}

struct sf_stats check_contract_of(struct sf_volume *volume)
{
    REQUIRE(volume->ops->capacity_bytes(volume) > 0);
    names_and_seals(volume);
    if (volume->ops->replace)
        replacing(volume);
    times_and_room(volume);
    many_transfers_at_once(volume);
    shortening(volume);
    a_long_listing(volume);
    many_names_at_once(volume);
    struct sf_stats stats;
    sf_volume_describe_route(volume, &stats);
    sf_volume_close(volume);
    return stats;
}

struct sf_stats check_volume_contract(const char *where)
{
    struct sf_volume *volume;
    REQUIRE(sf_volume_open(where, SF_VOLUME_EXISTING, &volume) == SF_NOT_FOUND);
    OK(sf_volume_open(where, SF_VOLUME_CREATE, &volume));
    return check_contract_of(volume);
}
