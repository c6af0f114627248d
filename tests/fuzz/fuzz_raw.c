/* Each part is the start of a page: both headers, and then slot by slot, both tables' records. */
#include "fuzz/fuzz.h"
#include "support/wrap.h"
#include "volume/raw/drive.h"

#define DISK_BYTES (16 * SF_MIB)
enum { SLOTS = 8, PAGES = SF_RAW_TWINS * (1 + SLOTS), BODY_BYTES = SF_RAW_PAGE - 16 };

static uint8_t pages[PAGES][SF_RAW_PAGE];
static size_t writes;

/* The rest of the disk reads as zeros. */
static void submit(struct sf_disk *disk, struct sf_io *io)
{
    REQUIRE(io->offset <= disk->size_bytes && io->size <= disk->size_bytes - io->offset);
    for (size_t at = 0; at < io->size; at += SF_RAW_PAGE) {
        size_t page = (io->offset + at) / SF_RAW_PAGE;
        REQUIRE(!io->write || (page >= SF_RAW_TWINS && page < (size_t)DISK_BYTES / SF_RAW_PAGE));
        if (page < PAGES)
            memcpy(io->write ? pages[page] : io->data + at, io->write ? io->data + at : pages[page],
                   SF_RAW_PAGE);
        else if (!io->write)
            memset(io->data + at, 0, SF_RAW_PAGE);
    }
    writes += io->write;
    io->done(io, SF_OK);
}

static sf_status flush(struct sf_disk *disk)
{
    (void)disk;
    return SF_OK;
}

static void close_disk(struct sf_disk *disk)
{
    (void)disk;
}

WRAP(sf_status, sf_raw_open_disk, const struct sf_raw_place *place, struct sf_disk **disk)
{
    static const struct sf_disk_ops ops = {.submit = submit, .flush = flush, .close = close_disk};
    static struct sf_disk in_memory = {.ops = &ops, .name = "memory", .size_bytes = DISK_BYTES};
    (void)place;
    *disk = &in_memory;
    return SF_OK;
}

/* A mount reads the tables through 8 MiB, which ASan would take most of the time to map. */
static _Alignas(SF_IO_ALIGN) uint8_t table_room[8 * SF_MIB];

WRAP(void *, aligned_alloc, size_t alignment, size_t size)
{
    return size == sizeof table_room ? table_room : __real_aligned_alloc(alignment, size);
}

WRAP(void, free, void *memory)
{
    if (memory != table_room)
        __real_free(memory);
}

/* Where the Nth part goes, on a drive of SLOTS slots. */
static uint8_t *page_for(size_t part)
{
    size_t twin = part % SF_RAW_TWINS, row = part / SF_RAW_TWINS;
    return pages[row == 0 ? twin : SF_RAW_TWINS + twin * SLOTS + row - 1];
}

/* A part that ends with ! stays unsealed. */
static void fill_page(uint8_t *page, struct sf_decoder part)
{
    memset(page, 0, SF_RAW_PAGE);
    memcpy(page, part.at, sf_min(part.left, BODY_BYTES));
    if (part.left > 0 && part.at[part.left - 1] != '!')
        sf_put_digest(&(struct sf_encoder){page, BODY_BYTES, SF_RAW_PAGE, false},
                      sf_digest_of(page, BODY_BYTES));
}

struct tally {
    const struct sf_raw_header *header;
    struct sf_ranges extents;
    size_t entries;
    uint64_t digest;
};

static void add_extents(struct tally *tally, struct sf_range range)
{
    for (size_t i = 0; i < tally->extents.count; i++)
        REQUIRE(range.end <= tally->extents.all[i].start ||
                range.start >= tally->extents.all[i].end);
    OK(sf_ranges_add(&tally->extents, range));
}

static void count_entry(void *context, const void *item)
{
    struct tally *tally = context;
    const struct sf_raw_record *record = &((const struct sf_raw_entry *)item)->record;
    /* A repair copies it to the same path on another member, which may be a directory. */
    char *path = sf_join("/", record->folder, "/");
    REQUIRE(*record->folder != '/' && !strstr(path, "/../") && !strchr(record->name, '/'));
    free(path);
    uint64_t bytes = 0;
    for (const struct sf_raw_run *run = record->runs; run < record->runs + record->run_count;
         run++) {
        add_extents(tally, (struct sf_range){run->first, (uint64_t)run->first + run->count});
        bytes += run->count * tally->header->extent_bytes;
    }
    REQUIRE(bytes >= record->size && bytes - record->size < tally->header->extent_bytes);

    uint8_t page[SF_RAW_PAGE];
    struct sf_raw_run runs[SF_RAW_MAX_RUNS];
    sf_raw_put_record(tally->header, record, page);
    REQUIRE(sf_raw_get_record(tally->header, page,
                              &(struct sf_raw_record){.slot = record->slot, .runs = runs}));
    tally->digest ^= sf_digest_of(page, sizeof page).low;
    tally->entries++;
}

static void count_folder(void *tally, const void *folder)
{
    sf_raw_each(((const struct sf_raw_folder *)folder)->entries, count_entry, tally);
}

/* Each extent is free or one file's. Returns the slot count, or 0 if the drive is refused. */
static uint64_t mount_and_count(struct tally *tally)
{
    static const struct sf_raw_place place = {.disk = "memory"};
    struct sf_raw_drive *drive;
    if (sf_raw_mount(&place, &drive) != SF_OK)
        return 0;
    struct sf_raw_header header = drive->header;
    *tally = (struct tally){.header = &drive->header};
    sf_raw_each(drive->folders, count_folder, tally);
    for (size_t i = 0; i < drive->free_extents.count; i++)
        add_extents(tally, drive->free_extents.all[i]);
    REQUIRE(tally->extents.count == 1 && tally->extents.all->start == 0 &&
            tally->extents.all->end == header.extent_count);
    REQUIRE(sf_raw_extent_offset(&header, header.extent_count) <= DISK_BYTES);
    free(tally->extents.all);
    sf_raw_unmount(drive);
    return header.slot_count;
}

bool fuzz(struct sf_decoder in)
{
    for (size_t part = 0; part < PAGES; part++)
        fill_page(page_for(part), next_part(&in));
    struct tally first, second;
    writes = 0;
    uint64_t slots = mount_and_count(&first);
    /* Mending the tables loses no file that the mount showed, and brings back none. */
    if (slots > 0 && slots <= SLOTS && writes > 0)
        REQUIRE(mount_and_count(&second) && second.digest == first.digest);
    return slots > 0 && first.entries > 0;
}

static void put_page(const uint8_t *page, struct sf_encoder *seed)
{
    size_t size = BODY_BYTES;
    while (page[size - 1] == 0)
        size--;
    for (size_t twin = 0; twin < SF_RAW_TWINS; twin++) {
        sf_put_bytes(seed, page, size + sizeof(uint64_t));
        end_part(seed);
    }
}

void make_seeds(void)
{
    const struct sf_raw_header header = {
        .id = 9, .extent_bytes = SF_MIB, .extent_count = 15, .slot_count = SLOTS};
    const struct sf_raw_record records[] = {
        {.sequence = 1, .folder = "t/run", .name = ""},
        {1, 2, 3 * SF_MIB, 5, "t/run", "a", (struct sf_raw_run[]){{0, 2}, {7, 1}}, 2},
        {2, 3, SF_RAW_PAGE, 6, "t/run", "b", (struct sf_raw_run[]){{3, 1}}, 1},
    };
    uint8_t page[SF_RAW_PAGE];
    struct sf_encoder seed = {0};
    sf_raw_put_header(&header, page);
    put_page(page, &seed);
    for (size_t i = 0; i < SF_COUNT(records); i++) {
        sf_raw_put_record(&header, &records[i], page);
        put_page(page, &seed);
    }
    add_seed(&seed);

    const struct sf_raw_record strays[] = {{.folder = "t/run", .name = "../a"},
                                           {.folder = "t/../..", .name = "a"},
                                           {.folder = "/t", .name = "a"}};
    for (size_t i = 0; i < SF_COUNT(strays); i++) {
        sf_raw_put_header(&header, page);
        put_page(page, &seed);
        sf_raw_put_record(&header, &strays[i], page);
        put_page(page, &seed);
        add_bad_seed(&seed);
    }
}
