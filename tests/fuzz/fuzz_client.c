/* u8 what the client does, and then what a server answers, on all its connections in turn. */
#include "fuzz/peer.h"
#include "volume/audit.h"
#include "volume/batch.h"
#include "volume/remote/remote.h"
#include "volume/runs.h"

enum { PAGE = SF_IO_ALIGN, GRANT_BYTES = 16 };

static _Alignas(SF_IO_ALIGN) uint8_t page[PAGE];

static void seal_frame(uint32_t type, uint8_t *body, size_t size)
{
    if (type == SF_FRAME_MORE && size == GRANT_BYTES + sizeof(struct sf_digest))
        seal_digests(body + GRANT_BYTES, size - GRANT_BYTES, PAGE);
}

static sf_status write_one(struct sf_volume *volume)
{
    struct sf_segment *segment;
    SF_TRY(volume->ops->create(volume, "a", 2 * sizeof page, &segment));
    /* Its index is laid out by this. */
    REQUIRE(segment->size == 2 * sizeof page);
    sf_status status = sf_segment_write(segment, 0, page, sizeof page);
    if (status == SF_OK)
        status = volume->ops->shorten(segment, sizeof page);
    if (status == SF_OK)
        status = volume->ops->seal(segment);
    sf_segment_close(segment);
    return status;
}

static sf_status read_one(struct sf_volume *volume)
{
    struct sf_segment *segment;
    SF_TRY(volume->ops->open(volume, "a", &segment));
    sf_status status = sf_segment_read(segment, 0, memset(page, 0, sizeof page), sizeof page);
    REQUIRE(status != SF_OK || page[sizeof page - 1] == PAYLOAD_BYTE);
    sf_segment_close(segment);
    return status;
}

/* A repair copies what one member lists to another, which may be a directory. */
static sf_status visit(void *context, const char *name, bool sealed)
{
    (void)context, (void)sealed;
    REQUIRE(strlen(name) < SF_SEGMENT_NAME_BYTES && !strchr(name, '/'));
    return SF_OK;
}

static sf_status look_around(struct sf_volume *volume)
{
    SF_TRY(volume->ops->list(volume, visit, NULL));
    struct sf_audit audit = {0};
    SF_TRY(sf_audit_segment(volume, "a", &audit));
    REQUIRE(audit.verdict.health <= SF_BROKEN);
    volume->ops->other_writers(volume);
    volume->ops->room_bytes(volume);
    int64_t time_ms = 0;
    SF_TRY(volume->ops->stamp(volume, "a", true, &time_ms));
    REQUIRE(time_ms >= 0);
    struct sf_stats stats;
    sf_volume_describe_route(volume, &stats);
    REQUIRE(strlen(stats.route) < sizeof stats.route);
    return volume->ops->remove(volume, "a", true);
}

static sf_status name_many(struct sf_volume *volume)
{
    const struct sf_name_text names[] = {{"a"}, {"b"}};
    struct sf_lookup lookups[] = {{names[0], .status = SF_PENDING},
                                  {names[1], .status = SF_PENDING}};
    sf_status status = volume->ops->look_up(volume, lookups, SF_COUNT(lookups), true);
    for (size_t i = 0; i < SF_COUNT(lookups); i++) {
        REQUIRE(lookups[i].size <= SF_MAX_LOOKUP_BYTES);
        REQUIRE((lookups[i].status == SF_OK) == (lookups[i].data != NULL));
        free(lookups[i].data);
    }
    return status == SF_OK ? volume->ops->remove_many(volume, names, SF_COUNT(names)) : status;
}

static bool lists_runs(void)
{
    struct sf_run_search search = {0};
    sf_status status = sf_remote_find_runs("sf://server/sweep", &search);
    for (size_t i = 0; i < search.count; i++)
        OK(sf_check_run(search.runs[i].name, NULL));
    sf_runs_free(&search);
    return status == SF_OK && peer.in.left == 0;
}

bool fuzz(struct sf_decoder in)
{
    static sf_status (*const calls[])(struct sf_volume *) = {write_one, read_one, look_around,
                                                             name_many};
    size_t call = next_byte(&in) % (SF_COUNT(calls) + 1);
    peer = (struct peer){.in = in, .on_frame = seal_frame};
    if (call == SF_COUNT(calls))
        return lists_runs();
    struct sf_volume *volume = NULL;
    sf_status status =
        sf_remote_open("sf://server/run", SF_VOLUME_CREATE, SF_TRANSPORT_TCP, &volume);
    if (status == SF_OK)
        status = calls[call](volume);
    /* These steer the layers above: a run would start afresh, stop, or wait for ever. */
    REQUIRE(status != SF_EMPTY && status != SF_SUPERSEDED && status != SF_PENDING &&
            status <= SF_LOST);
    sf_volume_close(volume);
    return status == SF_OK && peer.in.left == 0;
}

static void put_welcome(struct sf_encoder *seed)
{
    put_fields(seed, SF_FRAME_OK, "4k8444t8t4t484", 1, 1, PAGE, 1, 1, 3, "", 2, "192.0.2.1", 7,
               "2001:db8::1", 7, 9, 0);
}

static void put_opening(struct sf_encoder *seed, uint8_t call)
{
    sf_put_bytes(seed, &call, 1);
    put_welcome(seed);
    put_fields(seed, SF_FRAME_OK, "k", 2);
    put_fields(seed, SF_FRAME_OK, "");
}

static void put_oks(struct sf_encoder *seed, int count)
{
    while (count-- > 0)
        put_fields(seed, SF_FRAME_OK, "");
}

void make_seeds(void)
{
    REQUIRE(clearenv() == 0 && setenv("STILLFRAME_TIMEOUT", "4", 1) == 0 &&
            setenv("STILLFRAME_STREAMS", "1", 1) == 0);
    struct sf_encoder seed = {0};
    /* The server goes away before the SHORTEN, so the segment is resumed and checked. */
    put_opening(&seed, 0);
    put_fields(&seed, SF_FRAME_OK, "88", 1, 2 * PAGE);
    put_fields(&seed, SF_FRAME_MORE, "844", 0, 0, 0);
    put_fields(&seed, SF_FRAME_WAIT, "");
    put_oks(&seed, 1);
    put_fields(&seed, SF_FRAME_ERROR, "4t", SF_UNREACHABLE, "the server is shutting down");
    put_welcome(&seed);
    put_fields(&seed, SF_FRAME_OK, "88", 1, 2 * PAGE);
    put_oks(&seed, 5);
    add_seed(&seed);

    put_opening(&seed, 3);
    put_fields(&seed, SF_FRAME_MORE, "48t48", 1, 4, "abc", 0, 0);
    put_oks(&seed, 2);
    add_seed(&seed);

    sf_put_bytes(&seed, "\4", 1);
    put_fields(&seed, SF_FRAME_MORE, "t8t8", "sweep/a", PAGE, "other", 0);
    put_oks(&seed, 1);
    add_seed(&seed);

    put_opening(&seed, 1);
    put_fields(&seed, SF_FRAME_OK, "88", 1, PAGE);
    put_fields(&seed, SF_FRAME_MORE, "844k", 0, 0, 0, 0);
    put_oks(&seed, 1);
    add_seed(&seed);

    put_opening(&seed, 2);
    put_fields(&seed, SF_FRAME_MORE, "t4t4", "a", 1, "attempt-1", 0);
    put_oks(&seed, 1);
    put_fields(&seed, SF_FRAME_OK, "448t", SF_SHORT, 0, PAGE, "a copy is missing");
    put_welcome(&seed);
    put_fields(&seed, SF_FRAME_OK, "4", 2);
    put_fields(&seed, SF_FRAME_OK, "8", PAGE);
    put_welcome(&seed);
    put_fields(&seed, SF_FRAME_OK, "8", 1);
    put_oks(&seed, 1);
    add_seed(&seed);

    put_opening(&seed, 0);
    put_fields(&seed, SF_FRAME_OK, "88", 1, 8);
    add_bad_seed(&seed);

    put_opening(&seed, 2);
    put_fields(&seed, SF_FRAME_MORE, "t4", "../a", 1);
    put_oks(&seed, 1);
    add_bad_seed(&seed);
}
