/*
 * What a supervisor is given by its job and by other machines. The first byte picks one of these:
 *
 *   FACTS:  the ledger | the meeting | rank entries | the hub's messages
 *   COPIES: an image's chunks | two copies, each as in send_copy() | an image's table | an offer
 */
#include "fuzz/peer.h"
#include "net/tls.h"
#include "supervisor/processes.h"
#include "supervisor/rank_entries.h"
#include "supervisor/ring/copies.h"
#include "supervisor/ring/offer.h"
#include "supervisor/ring/pins.h"
#include "supervisor/ring/ring.h"
#include "support/wrap.h"
#include "volume/memory/memory.h"
#include "volume/record.h"

#include <float.h>
#include <math.h>
#include <poll.h>
#include <signal.h>

enum { FACTS = 'f', COPIES = 'c', ENTRIES = 2, NONCE = 7 };
#define ENTRY_BYTES offsetof(struct sf_rank_entry, location)

static struct sf_shm shm;
static struct sf_served *served;

static void fill(void *at, size_t size, struct sf_decoder in)
{
    memcpy(memset(at, 0, size), in.at, sf_min(size, in.left));
}

static void put_part(struct sf_encoder *out, const void *data, size_t size)
{
    sf_put_bytes(out, data, size);
    end_part(out);
}

/* Whatever an image says, only its own arena may be freed. */
WRAP(void, sf_shm_free_range, const struct sf_shm *from, uint64_t offset, uint64_t size)
{
    REQUIRE(offset >= sf_slots_offset(0) && offset <= sf_arena_offset(1) &&
            size <= sf_arena_offset(1) - offset);
    __real_sf_shm_free_range(from, offset, size);
}

/* ---- Facts. The links' thread runs when it is joined, and each poll brings one message. ---- */

static struct sf_machines machines;
static struct sf_ring ring;
static void *(*links_thread)(void *);
static bool has_news;

WRAP(sf_status, sf_thread_start, pthread_t *thread, const char *name, void *(*run)(void *),
     void *context)
{
    (void)name, (void)context;
    *thread = pthread_self();
    links_thread = run;
    return SF_OK;
}

bool sf_tls_has_pending(const struct sf_channel *channel)
{
    (void)channel;
    return true;
}

static bool stirs(struct sf_channel *channel)
{
    (void)channel;
    bool had_news = has_news;
    has_news = false;
    return had_news;
}

/* NOLINTNEXTLINE(readability-non-const-parameter) */
static void ignore_frame(uint32_t type, uint8_t *body, size_t size)
{
    (void)type, (void)body, (void)size;
}

bool sf_process_read(pid_t pid, struct sf_process *process)
{
    (void)process;
    REQUIRE(pid > 0);
    return false;
}

sf_status sf_sender_start(struct sf_sender *sender)
{
    sender->id = (struct sf_id){1, (uint32_t)sender->serial, (uint32_t)(sender->serial >> 32), 5};
    sender->cancelled = false;
    sender->running = true;
    return SF_OK;
}

bool sf_sender_collect(struct sf_sender *sender)
{
    bool was_running = sender->running;
    sender->running = false;
    return was_running;
}

WRAP(int, poll, struct pollfd *polls, nfds_t count, int timeout_ms)
{
    (void)polls, (void)count, (void)timeout_ms;
    struct sf_run_event event;
    sf_machines_look(&machines, &shm);
    /* It becomes a part of the exit status. */
    REQUIRE(machines.heard.of[SF_STOP_SIGNAL] < NSIG);
    sf_ring_look(&ring, &shm, &machines, &event);
    has_news = true;
    sf_sleep(0.1);
    return 0;
}

WRAP(int, pthread_join, pthread_t thread, void **result)
{
    (void)thread, (void)result;
    links_thread(machines.peers);
    return 0;
}

/* The summary is JSON, which has no infinity. */
static void require_sound_ledger(struct sf_ledger *ledger)
{
    sf_ledger_count(ledger, SF_ENDING, sf_now_seconds());
    struct sf_goodput goodput = sf_ledger_read(ledger);
    REQUIRE(goodput.share >= 0 && goodput.share <= 1 && isfinite(goodput.whole_seconds));
}

static bool hears_facts(struct sf_decoder in)
{
    struct sf_shm_header *header = shm.header;
    fill(&header->ledger, sizeof header->ledger, next_part(&in));
    fill(&header->meeting, sizeof header->meeting, next_part(&in));
    for (size_t i = 0; i < ENTRIES; i++)
        fill(&header->entries[i], ENTRY_BYTES, next_part(&in));
    require_sound_ledger(&header->ledger);
    REQUIRE(sf_entries_look(&shm).stopped_by < NSIG);

    struct sf_invitation invitation;
    if (!sf_shm_take_invitation(&shm, &invitation))
        return false;
    /* The hub would listen. It parses what a member does, and then acts as one with its rank. */
    uint32_t rank = invitation.rank;
    invitation.rank |= 1;
    peer = (struct peer){.in = in, .on_frame = ignore_frame, .stirs = stirs};
    machines = (struct sf_machines){0};
    sf_machines_meet(&machines, &shm, &invitation);
    REQUIRE(header->meeting.answered == header->meeting.asked &&
            (machines.peers != NULL) == !*header->meeting.problem);
    machines.rank = rank;
    /* Nothing looks into the server. */
    ring = (struct sf_ring){.server = (struct sf_server *)&ring, .served = served};
    sf_peers_leave(machines.peers, true);
    return ring.told_protected && !machines.lost;
}

static void put_facts(struct sf_encoder *seed, bool farewell)
{
    struct sf_facts facts = {{[SF_COPY_ATTEMPT] = sf_fact_pair(1, NONCE),
                              [SF_COPY_WANTED] = sf_fact_pair(1, 1),
                              [SF_COPY_PROTECTED] = sf_fact_pair(1, 1),
                              [SF_COPIED] = sf_fact_pair(1, 1)}};
    sf_put_u32(seed, 'S' | 'F' << 8 | SF_FRAME_FACTS << 16);
    sf_put_u32(seed, 2 * sizeof(uint32_t) + sizeof facts);
    sf_put_u32(seed, 0);
    sf_put_u32(seed, farewell);
    for (enum sf_fact fact = 0; fact < SF_FACTS; fact++)
        sf_put_u64(seed, facts.of[fact]);
}

static void add_facts_seed(uint32_t rank, int64_t step)
{
    static struct sf_rank_entry entry = {.pid = 1,
                                         .beats = 1,
                                         .used = true,
                                         .slot_bytes = 1,
                                         .protection = {.role = SF_IN_RING,
                                                        .ranks_here = ENTRIES,
                                                        .nonce = NONCE,
                                                        .offered = {(uint64_t)NONCE << 32 | 1}}};
    struct sf_encoder seed = {0};
    entry.step = step;
    sf_put_format(&seed, "%c", FACTS);
    put_part(&seed, &(struct sf_ledger){1, {DBL_MAX, DBL_MAX, 2}}, sizeof(struct sf_ledger));
    put_part(&seed, &(struct sf_meeting){.asked = 1, .invitation.rank = rank},
             offsetof(struct sf_meeting, problem));
    for (size_t i = 0; i < ENTRIES; i++)
        put_part(&seed, &entry, ENTRY_BYTES);
    for (int left = 3; left >= 0; left--)
        put_facts(&seed, left == 0);
    add_seed(&seed);
}

/* ---- Copies ---- */

enum { MAX_CHUNKS = 4, CHUNK_UNIT = 257, SNAPSHOTS = 2, WRONG_LENGTH = 0x80 };

static struct sf_id id_of(uint32_t number)
{
    return (struct sf_id){1, number + 1, NONCE, number};
}

static struct sf_name_text data_name(uint32_t number, uint32_t rank)
{
    return sf_name_format(&(struct sf_name){SF_KIND_DATA, rank, 0, id_of(number)});
}

/* It has room for the data, and for the index after it. */
static _Alignas(SF_IO_ALIGN) uint8_t bytes[MAX_CHUNKS * SF_PAGE_BYTES + SF_IO_ALIGN];

/* Two bytes make a chunk: its size, and what fills it. Clears `honest` if a digest is wrong. */
static struct sf_index lay_out(struct sf_decoder in, struct sf_chunk chunks[MAX_CHUNKS],
                               bool *honest)
{
    struct sf_index index = {.chunks = chunks};
    for (; in.left > 0 && index.count < MAX_CHUNKS; index.count++) {
        uint32_t size = next_byte(&in) * CHUNK_UNIT + 1u;
        uint8_t filling = next_byte(&in), *at = bytes + index.data_bytes;
        memset(at, 0, sf_align_up(size, SF_IO_ALIGN));
        chunks[index.count] = (struct sf_chunk){
            index.data_bytes, size, SF_CODEC_NONE,
            sf_digest_of(memset(at, filling & 3, size), filling & WRONG_LENGTH ? 1 : size)};
        index.data_bytes += sf_align_up(size, SF_IO_ALIGN);
        *honest &= !(filling & WRONG_LENGTH);
    }
    return index;
}

static void put_image(uint32_t number, const struct sf_index *index)
{
    struct sf_image image = sf_image_at(&shm, 0, number);
    image.id = id_of(number);
    image.ranks = 2;
    struct sf_view view = sf_view_to_fill(&image);
    struct sf_segment *data;
    OK(view.volume.ops->create(&view.volume, data_name(number, 0).text,
                               sf_index_segment_bytes(index), &data));
    if (index->count > 0)
        OK(sf_segment_write(data, 0, bytes, index->data_bytes));
    OK(sf_index_seal(data, index));
    sf_segment_close(data);
    OK(sf_image_publish(&image));
    sf_image_free(&image);
}

/* As at the start of a description. */
struct table_header {
    uint64_t at, size;
    struct sf_digest digest;
};

static void replace_table(struct sf_decoder table)
{
    struct table_header header = {sf_arena_offset(0) + SF_GIB, table.left,
                                  sf_digest_of(table.at, table.left)};
    REQUIRE(sf_move_at(shm.file.fd, true, (void *)table.at, table.left, header.at) == 0 &&
            sf_move_at(shm.file.fd, true, &header, sizeof header, sf_arena_offset(0)) == 0);
}

static void take_table(struct sf_encoder *out)
{
    struct table_header header;
    REQUIRE(sf_move_at(shm.file.fd, false, &header, sizeof header, sf_arena_offset(0)) == 0 &&
            sf_move_at(shm.file.fd, false, bytes, header.size, header.at) == 0);
    sf_put_bytes(out, bytes, header.size);
}

static struct sf_name_text offer_name(uint32_t number)
{
    return sf_name_format(&(struct sf_name){SF_KIND_DATA, 0, SF_OFFER_PART, id_of(number)});
}

static sf_status make_offer(uint32_t number)
{
    struct sf_view *view;
    OK(sf_view_open(&shm, 0, &view));
    /* The sender keeps a flag for each page of a file. */
    for (size_t i = 0; i < view->image_count * SF_IMAGE_FILES; i++)
        REQUIRE(view->images[i / SF_IMAGE_FILES].file_bytes[i % SF_IMAGE_FILES] < SF_ARENA_BYTES);
    sf_status status = sf_copies_offer(served->copies, view, id_of(number),
                                       number > 0 ? sf_serial_of(id_of(number - 1)) : 0);
    sf_volume_close(&view->volume);
    return status;
}

/* u8 a bit for each page that is left out, and then the chunks. */
static sf_status send_copy(uint32_t number, struct sf_decoder in, bool *honest)
{
    struct sf_volume *volume = &served->volume;
    struct sf_chunk chunks[MAX_CHUNKS];
    uint8_t left_out = next_byte(&in);
    struct sf_index index = lay_out(in, chunks, honest);
    struct sf_segment *copy;
    bool sealed;
    OK(volume->ops->create(volume, data_name(number, 1).text, sf_index_segment_bytes(&index),
                           &copy));
    for (size_t at = 0; at < index.data_bytes; at += SF_PAGE_BYTES)
        if (!(left_out >> at / SF_PAGE_BYTES & 1) || at + SF_PAGE_BYTES > index.data_bytes)
            OK(sf_segment_write(copy, at, bytes + at,
                                sf_min(SF_PAGE_BYTES, index.data_bytes - at)));
    sf_segment_leave(copy);
    OK(volume->ops->resume(volume, data_name(number, 1).text, &copy, &sealed));
    sf_status status = sf_index_seal(copy, &index);
    sf_segment_close(copy);
    return status;
}

static sf_status read_back(struct sf_name_text name)
{
    struct sf_segment *segment;
    struct sf_index index = {0};
    SF_TRY(served->volume.ops->open(&served->volume, name.text, &segment));
    sf_status status = sf_index_read(segment, &index);
    for (size_t i = 0; status == SF_OK && i < index.count; i++) {
        struct sf_span span = sf_index_span(&index, i, 0);
        status = span.size <= sizeof bytes
                     ? sf_span_read(segment, &index, &span, (struct sf_io){.data = bytes})
                     : SF_DAMAGED;
    }
    free(index.chunks);
    sf_segment_close(segment);
    return status;
}

static bool takes_copies(struct sf_decoder in)
{
    struct sf_rank_entry *entry = &shm.header->entries[0];
    struct sf_chunk chunks[MAX_CHUNKS];
    bool honest = true, taken = true;
    struct sf_index own = lay_out(next_part(&in), chunks, &honest);
    struct sf_decoder copies[SNAPSHOTS];
    entry->used = true;
    for (uint32_t i = 0; i < SNAPSHOTS; i++) {
        entry->protection.pinned[i] = sf_serial_of(id_of(i));
        put_image(i, &own);
        copies[i] = next_part(&in);
    }
    struct sf_decoder table = next_part(&in);
    if (table.left > 0)
        replace_table(table);
    if (in.left > 0)
        OK(sf_record_write(served->copies, offer_name(0).text, in.at, in.left));
    honest &= table.left == 0 && in.left == 0;
    for (uint32_t i = 0; i < SNAPSHOTS && taken; i++) {
        taken = make_offer(i) == SF_OK && send_copy(i, copies[i], &honest) == SF_OK;
        /* Whichever pages were left out, a copy that is sealed has the sender's bytes. */
        bool intact = taken && read_back(data_name(i, 1)) == SF_OK;
        REQUIRE(intact || !taken || !honest);
        taken = intact;
    }
    taken &= read_back(data_name(0, 0)) == SF_OK;
    entry->protection.pinned[SF_IN_TRANSIT] = 0;
    sf_arena_trim(&shm, 0, 0);
    return taken;
}

static void put_copies(bool with_table_and_offer, struct sf_encoder *seed)
{
    static const uint8_t own[] = {255, 1, 0, 2}, first[] = {1, 255, 1, 255, 3, 9, 2},
                         second[] = {3, 255, 1, 255, 3, 9, 0};
    sf_put_format(seed, "%c", COPIES);
    put_part(seed, own, sizeof own);
    put_part(seed, first, sizeof first);
    put_part(seed, second, sizeof second);
    if (with_table_and_offer) {
        struct sf_chunk chunks[MAX_CHUNKS];
        struct sf_index index =
            lay_out((struct sf_decoder){.at = own, .left = sizeof own}, chunks, &(bool){true});
        shm.header->entries[0].used = true;
        put_image(0, &index);
        take_table(seed);
        end_part(seed);
        uint8_t *offer;
        size_t size;
        OK(make_offer(0));
        OK(sf_record_read(served->copies, offer_name(0).text, SF_MIB, &offer, &size));
        OK(sf_copies_prune(served->copies, &shm));
        sf_put_bytes(seed, offer, size);
        free(offer);
    }
}

bool fuzz(struct sf_decoder in)
{
    sf_memory_volume_resize(served->copies, SF_GIB);
    bool taken = next_byte(&in) == COPIES ? takes_copies(in) : hears_facts(in);
    for (size_t i = 0; i < ENTRIES; i++)
        memset(&shm.header->entries[i], 0, ENTRY_BYTES);
    OK(sf_copies_prune(served->copies, &shm));
    REQUIRE(sf_memory_volume_held_bytes(served->copies) == 0);
    return taken;
}

void make_seeds(void)
{
    OK(sf_shm_create(&shm, SF_AUTO));
    OK(sf_served_open(&shm, &served));
    add_facts_seed(0, 6);
    add_facts_seed(1, INT64_MIN);
    struct sf_encoder seed = {0};
    for (int whole = 0; whole < 2; whole++) {
        put_copies(whole, &seed);
        add_seed(&seed);
    }
    /* In the table, the name and three numbers come before the sizes of the files. */
    put_copies(true, &seed);
    char *name = memmem(seed.data, seed.size, "step-", strlen("step-"));
    memset(name + strlen(name) + 1 + 3 * sizeof(uint32_t), UINT8_MAX, sizeof(uint64_t));
    add_bad_seed(&seed);
}
