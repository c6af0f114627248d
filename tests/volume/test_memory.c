#include "support/contract.h"
#include "support/served.h"
#include "volume/memory/memory.h"
#include "volume/remote/settings.h"

enum { PAGES = 12, SEGMENT_BYTES = PAGES * SF_PAGE_BYTES };

static struct sf_volume *open_memory(uint64_t bytes)
{
    struct sf_volume *volume;
    OK(sf_memory_volume_open(bytes, &volume));
    return volume;
}

TEST(memory_keeps_the_contract)
{
    assert_string_equal(check_contract_of(open_memory(SF_GIB)).io, "memory");
}

static sf_status open_itself(struct sf_volume *volume, const char *path, enum sf_volume_mode mode,
                             struct sf_volume **folder)
{
    (void)path, (void)mode;
    *folder = sf_volume_share(volume);
    return SF_OK;
}

static const char *keeps_the_contract_when_served(void)
{
    struct sf_volume *memory = open_memory(SF_GIB), *remote;
    struct sf_volume_ops ops = *memory->ops;
    struct sf_remote_settings settings;
    ops.open_folder = open_itself;
    memory->ops = &ops;
    OK(sf_remote_settings_read("sf://127.0.0.1/run", SF_TRANSPORT_AUTO, &settings));
    serving.drive_count = 0;
    serving.keys = NULL;
    serving.memory = memory;
    serving.key = &settings.key;
    start_server();
    OK(sf_volume_open(location, SF_VOLUME_EXISTING, &remote));
    const char *transport = check_contract_of(remote).transport;
    stop_server();
    sf_volume_close(memory);
    return transport;
}

TEST(it_keeps_the_contract_behind_a_server_by_tcp_and_by_rdma)
{
    assert_string_equal(keeps_the_contract_when_served(), "tcp");
    use_loopback_nics(1);
    assert_string_equal(keeps_the_contract_when_served(), "rdma");
}

TEST(a_full_volume_refuses_a_write_and_gives_its_memory_back_when_it_is_empty)
{
    struct sf_volume *volume = open_memory(2 * SF_PAGE_BYTES);
    struct sf_segment *segment;
    uint8_t *data = sf_allocate_for_io(SEGMENT_BYTES);
    FAILS(volume->ops->create(volume, "huge", (uint64_t)1 << 50, &segment), SF_NO_SPACE, "at most");
    OK(volume->ops->create(volume, "one", SEGMENT_BYTES, &segment));
    FAILS(sf_segment_write(segment, 0, data, SEGMENT_BYTES), SF_NO_SPACE, "is full");
    assert_int_equal(sf_memory_volume_held_bytes(volume), 2 * SF_PAGE_BYTES);
    sf_memory_volume_resize(volume, SEGMENT_BYTES);
    OK(sf_segment_write(segment, 0, data, SEGMENT_BYTES));
    sf_segment_close(segment);
    assert_int_equal(sf_memory_volume_held_bytes(volume), 0);
    sf_volume_close(volume);
    free(data);
}

/* Each writes some pieces and takes the other pages from the one before, which is then removed. */
TEST(generations_that_share_pages_read_as_a_model_says_and_take_no_more_room)
{
    static uint8_t model[SEGMENT_BYTES], before[SEGMENT_BYTES];
    uint8_t *data = sf_allocate_for_io(SEGMENT_BYTES);
    struct sf_volume *volume = open_memory(2 * SF_PAGE_BYTES * PAGES);
    struct sf_segment *previous = NULL, *segment;
    uint64_t seed = 1;
    for (size_t round = 0; round < rounds(200); round++) {
        bool written[PAGES] = {0};
        memcpy(before, model, sizeof model);
        OK(volume->ops->create(volume, "one", SEGMENT_BYTES, &segment));
        for (uint64_t left = next_random(&seed) % 6; left > 0; left--) {
            size_t page = next_random(&seed) % PAGES, skip = next_random(&seed) % 16 * SF_IO_ALIGN;
            if (!written[page])
                memset(model + page * SF_PAGE_BYTES, 0, SF_PAGE_BYTES);
            written[page] = true;
            fill_random(data, SF_PAGE_BYTES - skip, next_random(&seed));
            memcpy(model + page * SF_PAGE_BYTES + skip, data, SF_PAGE_BYTES - skip);
            OK(sf_segment_write(segment, page * SF_PAGE_BYTES + skip, data, SF_PAGE_BYTES - skip));
        }
        for (size_t page = 0; page < PAGES; page++)
            REQUIRE(sf_memory_segment_has(segment, page * SF_PAGE_BYTES + 5, 9) == written[page]);
        if (previous) {
            sf_memory_segment_share(segment, previous, 0, SEGMENT_BYTES);
            OK(sf_segment_read(previous, 0, data, SEGMENT_BYTES));
            REQUIRE(memcmp(data, before, SEGMENT_BYTES) == 0);
        }
        OK(volume->ops->replace(segment));
        sf_segment_close(previous);
        previous = segment;
        OK(sf_segment_read(segment, 0, data, SEGMENT_BYTES));
        REQUIRE(memcmp(data, model, SEGMENT_BYTES) == 0);
        REQUIRE(volume->ops->room_bytes(volume) >= SEGMENT_BYTES);
    }
    sf_segment_close(previous);
    sf_volume_close(volume);
    free(data);
}

MAIN(ENTRY(memory_keeps_the_contract),
     SERVED(it_keeps_the_contract_behind_a_server_by_tcp_and_by_rdma),
     ENTRY(a_full_volume_refuses_a_write_and_gives_its_memory_back_when_it_is_empty),
     ENTRY(generations_that_share_pages_read_as_a_model_says_and_take_no_more_room))
