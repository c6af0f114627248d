/* Selects a snapshot on which all ranks agree, and reads any rank's part of it. */
#include "restore/reader.h"

#include "restore/broadcast.h"
#include "restore/loading.h"
#include "store/fingerprint.h"

/* What is read ahead is at most one in so many bytes of the part, and of the rank's memory. */
enum { AHEAD_OF_PART = 4, AHEAD_OF_MEMORY = 16 };

static struct sf_contents contents_of(const sf_reader *reader, const struct sf_manifest *manifest)
{
    return (struct sf_contents){
        .info = &reader->info,
        .values = manifest->values,
        .tensors = manifest->tensors,
        .tensor_count = manifest->tensor_count,
        .buffer_bytes = manifest->buffer_bytes,
        .buffer_count = manifest->buffer_count,
    };
}

static bool is_store(const sf_reader *reader, const struct sf_selection *tier)
{
    return tier == &reader->tiers[SF_STORE_TIER];
}

static bool has_all_parts(const sf_reader *reader, const struct sf_selection *tier)
{
    return is_store(reader, tier) || reader->has_all_parts[tier - reader->tiers];
}

static void present(struct sf_reader *reader)
{
    const struct sf_selection *selection = reader->selection;
    reader->info = sf_catalog_info(&selection->catalog, selection->listed, &reader->name);
    if (!has_all_parts(reader, selection))
        reader->info.ranks = reader->ranks->team.ranks;
    reader->contents = contents_of(reader, &selection->part.manifest);
}

static void close_others(struct sf_reader *reader)
{
    for (size_t i = 0; reader->others && i < reader->info.ranks; i++) {
        if (reader->others[i])
            sf_part_close(&reader->others[i]->part);
        free(reader->others[i]);
    }
    free(reader->others);
    reader->others = NULL;
}

static void end_read_ahead(struct sf_reader *reader)
{
    sf_read_ahead_close(reader->ahead);
    reader->ahead = NULL;
}

/* Snapshots are numbered alike in all tiers. 0 stands for none. */
static uint64_t age_of(const struct sf_selection *selection)
{
    return selection->listed ? sf_id_age(selection->listed->id) : 0;
}

/* One tier running out of snapshots is no failure yet. */
static sf_status note_end(struct sf_reader *reader, const struct sf_selection *selection,
                          sf_status status)
{
    if (status != SF_EMPTY && status != SF_DAMAGED)
        return status;
    if (is_store(reader, selection))
        sf_error_keep(&reader->unstored, status);
    return SF_OK;
}

static sf_status go_back_to(struct sf_reader *reader, uint64_t age)
{
    struct sf_error elsewhere = {0};
    sf_error_keep(&elsewhere, sf_fail(SF_DAMAGED, "another rank cannot open its part"));
    /* After a crash some ranks have an image that others lack, so only the store's is a warning. */
    for (struct sf_selection *tier = reader->tiers; tier < reader->tiers + SF_MAX_TIERS; tier++)
        while (age_of(tier) > age)
            SF_TRY(
                note_end(reader, tier,
                         sf_selection_fall_back(tier, is_store(reader, tier) ? &elsewhere : NULL)));
    return SF_OK;
}

/* Each rank offers its newest, and all go back to the oldest offer, until the offers are equal. */
static sf_status agree(struct sf_reader *reader, sf_status status)
{
    reader->selection = NULL;
    reader->damage.status = SF_OK;
    for (;;) {
        SF_TRY(sf_ranks_vote(reader->ranks, SF_RESTORING, status));
        struct sf_selection *newest = reader->tiers;
        for (struct sf_selection *tier = newest + 1; tier < reader->tiers + SF_MAX_TIERS; tier++)
            newest = tier->listed && age_of(tier) >= age_of(newest) ? tier : newest;
        uint64_t ages[SF_ROUND_VALUES] = {age_of(newest), ~age_of(newest), !newest->listed,
                                          reader->has_all_parts[newest - reader->tiers]};
        SF_TRY(sf_ranks_max(reader->ranks, SF_RESTORING, ages));
        if (ages[0] != ~ages[1]) {
            status = go_back_to(reader, ~ages[1]);
        } else if (ages[2] || !newest->listed) {
            status = sf_ranks_vote(reader->ranks, SF_RESTORING, sf_error_raise(&reader->unstored));
            return sf_never_ok(status);
        } else {
            reader->selection = newest;
            reader->from_peers = ages[3];
            present(reader);
            return SF_OK;
        }
    }
}

static sf_status choose_alone(struct sf_reader *reader, const struct sf_selector *selector,
                              const struct sf_catalog *listed)
{
    struct sf_selection *stored = &reader->tiers[SF_STORE_TIER];
    SF_TRY(listed ? sf_catalog_refresh_from(&stored->catalog, listed)
                  : sf_catalog_refresh(&stored->catalog));
    return note_end(reader, stored, sf_selection_make(stored, selector));
}

/* A bucket is not opened or listed anew, since its keys are slow to get and its requests are
 * counted. */
static sf_status lead(struct sf_reader *reader, const char *location,
                      const struct sf_reader_options *options, const struct sf_selector *selector,
                      struct sf_encoder *broadcast)
{
    struct sf_selection *stored = &reader->tiers[SF_STORE_TIER];
    bool reuses = options->volume && options->volume->in_bucket;
    if (reuses)
        stored->catalog.volume = sf_volume_share(options->volume);
    else
        SF_TRY(sf_volume_open(location, SF_VOLUME_EXISTING, &stored->catalog.volume));
    SF_TRY(choose_alone(reader, selector, reuses ? options->listed : NULL));
    return sf_ranks_are_several(reader->ranks) ? sf_selection_encode(broadcast, stored) : SF_OK;
}

/* If rank 0 found nothing at all, this rank lists too: that costs little, and shows up a location
 * that differs. */
static sf_status follow(struct sf_reader *reader, struct sf_volume *volume,
                        const struct sf_selector *selector, const struct sf_encoder *broadcast)
{
    struct sf_selection *stored = &reader->tiers[SF_STORE_TIER];
    struct sf_decoder in = {.at = broadcast->data, .left = broadcast->size};
    stored->catalog.volume = sf_volume_share(volume);
    return in.left == 0 ? choose_alone(reader, selector, NULL)
                        : note_end(reader, stored, sf_selection_decode(in, stored, selector));
}

static sf_status choose_stored(struct sf_reader *reader, const char *location,
                               const struct sf_selector *selector,
                               const struct sf_reader_options *options)
{
    struct sf_encoder broadcast = {0};
    bool leads = reader->tiers[SF_STORE_TIER].rank == 0;
    sf_status status =
        sf_ranks_vote(reader->ranks, SF_RESTORING,
                      leads ? lead(reader, location, options, selector, &broadcast) : SF_OK);
    if (status == SF_OK && sf_ranks_are_several(reader->ranks))
        status = sf_ranks_broadcast(reader->ranks, SF_RESTORING, &broadcast);
    if (status == SF_OK && !leads)
        status = follow(reader, options->volume, selector, &broadcast);
    free(broadcast.data);
    return status;
}

static sf_status choose(struct sf_reader *reader, const char *location,
                        const struct sf_selector *selector, const struct sf_reader_options *options)
{
    struct sf_selection *stored = &reader->tiers[SF_STORE_TIER];
    stored->rank = options->ranks ? options->ranks->team.rank : 0;
    stored->unwatched = stored->rank > 0;
    stored->healthy = !options->allow_non_finite;
    SF_TRY(choose_stored(reader, location, selector, options));
    for (size_t i = 0; options->ranks && i < options->tier_count && !sf_names_one(selector); i++) {
        const struct sf_tier *tier = &options->tiers[i];
        struct sf_selection *own = &reader->tiers[1 + i];
        SF_TRY(tier->list(tier->context, &stored->catalog, &own->catalog));
        reader->has_all_parts[1 + i] = tier->has_all_parts;
        own->rank = tier->has_all_parts ? stored->rank : 0;
        own->unwatched = true;
        SF_TRY(note_end(reader, own, sf_selection_make(own, NULL)));
    }
    return SF_OK;
}

sf_status sf_reader_open_with(const char *location, const struct sf_selector *selector,
                              struct sf_reader_options options, sf_reader **opened)
{
    struct sf_reader *reader = sf_allocate(1, sizeof *reader);
    SF_CHECK_MEMORY(reader);
    reader->ranks = options.ranks;
    reader->spare_limit = options.spare_limit;
    sf_status status = agree(reader, choose(reader, location, selector, &options));
    if (status == SF_OK)
        *opened = reader;
    else
        sf_reader_close(reader);
    return status;
}

sf_status sf_reader_open(const char *location, const struct sf_selector *selector,
                         sf_reader **opened)
{
    return sf_reader_open_with(location, selector,
                               (struct sf_reader_options){.spare_limit = SF_AUTO}, opened);
}

const struct sf_contents *sf_reader_contents(const sf_reader *reader)
{
    return &reader->contents;
}

sf_status sf_reader_vote(sf_reader *reader, sf_status status, const char *message)
{
    if (status != SF_OK && message != sf_error_message())
        sf_error_set("%s", message ? message : "the restore failed");
    status = sf_ranks_vote(reader->ranks, SF_RESTORING, status);
    sf_error_keep(&reader->damage, status == SF_DAMAGED ? status : SF_OK);
    return status;
}

sf_status sf_reader_max(sf_reader *reader, uint64_t *values, size_t count)
{
    SF_TRY(sf_reader_vote(reader, SF_OK, NULL));
    return sf_ranks_max_many(reader->ranks, values, count);
}

sf_status sf_reader_fall_back(sf_reader *reader)
{
    struct sf_selection *selection = reader->selection;
    if (reader->damage.status != SF_DAMAGED || !selection)
        return sf_fail(SF_INVALID, "no damage was found. Fall back only after SF_DAMAGED");
    end_read_ahead(reader);
    close_others(reader);
    /* A bucket does not keep what is being read, and then what came before it has gone too. */
    bool pruned = selection->catalog.volume->in_bucket && !sf_ranks_are_several(reader->ranks) &&
                  sf_catalog_was_pruned(&selection->catalog, selection->listed->id);
    sf_status status = pruned ? sf_selection_catch_up(selection)
                              : sf_selection_fall_back(selection, &reader->damage);
    status = agree(reader, note_end(reader, selection, status));
    /* The tensors may be partly filled, so this must never read as a run that starts afresh. */
    if (status == SF_EMPTY)
        return sf_fail(SF_DAMAGED,
                       "the snapshots in the memory of `stillframe run` are damaged, and "
                       "%s has none. Test the host's memory, and start the job again",
                       reader->tiers[SF_STORE_TIER].catalog.volume->location);
    return status;
}

void sf_reader_close(sf_reader *reader)
{
    if (!reader)
        return;
    end_read_ahead(reader);
    close_others(reader);
    for (size_t i = 0; i < SF_MAX_TIERS; i++)
        sf_selection_close(&reader->tiers[i]);
    free(reader);
}

/* ---- The parts ---- */

static uint32_t own_rank(const sf_reader *reader)
{
    return reader->tiers[SF_STORE_TIER].rank % reader->info.ranks;
}

static sf_status blame(sf_reader *reader, sf_status status)
{
    if (status == SF_OK)
        return SF_OK;
    /*
     * A part that is not held open may have been pruned since. Another snapshot can then stand in.
     */
    status = status == SF_NOT_FOUND ? SF_DAMAGED : status;
    sf_error_keep(&reader->damage, status == SF_DAMAGED ? status : SF_OK);
    sf_error_prefix("cannot load step %" PRId64 " of %s", reader->info.step,
                    reader->selection->catalog.volume->location);
    return status;
}

static sf_status open_other(sf_reader *reader, uint32_t rank)
{
    const struct sf_selection *selection = reader->selection;
    if (!has_all_parts(reader, selection))
        return sf_fail(SF_DAMAGED,
                       "a rank can read only its own part there, and needs rank %" PRIu32 "'s",
                       rank);
    if (!reader->others &&
        !(reader->others = sf_allocate(reader->info.ranks, sizeof(struct sf_other_part *))))
        return sf_fail_memory();
    if (reader->others[rank])
        return SF_OK;
    struct sf_other_part *other = sf_allocate(1, sizeof *other);
    SF_CHECK_MEMORY(other);
    sf_status status = sf_part_read_manifest(selection->catalog.volume, selection->listed->commit,
                                             rank, &other->part);
    /* Opening the segments once bounds what the caller allocates by what the files really hold. */
    if (status == SF_OK)
        status = sf_part_open_segments(selection->catalog.volume, &other->part);
    sf_part_close_segments(&other->part);
    if (status != SF_OK) {
        sf_part_close(&other->part);
        free(other);
        return status;
    }
    other->contents = contents_of(reader, &other->part.manifest);
    reader->others[rank] = other;
    return SF_OK;
}

sf_status sf_reader_rank_contents(sf_reader *reader, uint32_t rank,
                                  const struct sf_contents **contents)
{
    if (!reader->selection)
        return sf_fail(SF_INVALID, "the reader has no snapshot left. Close it");
    if (rank >= reader->info.ranks)
        return sf_fail(SF_NOT_FOUND,
                       "step %" PRId64 " of %s has no rank %" PRIu32
                       ". Its ranks are 0 to %" PRIu32,
                       reader->info.step, reader->tiers[SF_STORE_TIER].catalog.volume->location,
                       rank, reader->info.ranks - 1);
    if (rank == own_rank(reader)) {
        *contents = &reader->contents;
        return SF_OK;
    }
    SF_TRY(blame(reader, open_other(reader, rank)));
    *contents = &reader->others[rank]->contents;
    return SF_OK;
}

/* The part must have been opened. */
static struct sf_part *part_of(sf_reader *reader, uint32_t rank)
{
    return rank == own_rank(reader) ? &reader->selection->part : &reader->others[rank]->part;
}

sf_status sf_reader_rank_fingerprints(sf_reader *reader, uint32_t rank,
                                      struct sf_fingerprint *fingerprints)
{
    const struct sf_contents *contents;
    SF_TRY(sf_reader_rank_contents(reader, rank, &contents));
    return sf_fingerprint_tensors(&part_of(reader, rank)->manifest, fingerprints);
}

/* A bucket charges for bytes that may not be wanted, and a server's may go straight to the GPU. */
void sf_reader_read_ahead(sf_reader *reader, uint64_t memory_bytes)
{
    const struct sf_part *part = &reader->selection->part;
    const struct sf_volume *volume = reader->selection->catalog.volume;
    if (!is_store(reader, reader->selection) || reader->info.ranks != reader->ranks->team.ranks ||
        volume->in_bucket || volume->ops->reaches)
        return;
    uint64_t bytes = 0;
    for (size_t i = 0; i < part->manifest.chunk_count; i++)
        bytes += part->manifest.chunks[i].stored_bytes;
    reader->ahead =
        sf_read_ahead_start(part->segments, part->manifest.segment_count,
                            sf_min(bytes / AHEAD_OF_PART, memory_bytes / AHEAD_OF_MEMORY));
}

/* A plan may depend on a small tensor, and is not finished when it asks for that. */
static bool is_peek(const struct sf_target *targets, size_t count)
{
    return count == 1 && targets->size_bytes < SF_READ_AHEAD_WINDOW_BYTES;
}

sf_status sf_reader_rank_read(sf_reader *reader, uint32_t rank, const struct sf_target *targets,
                              size_t count)
{
    const struct sf_contents *contents;
    SF_TRY(sf_reader_rank_contents(reader, rank, &contents));
    struct sf_volume *volume = reader->selection->catalog.volume;
    struct sf_part *part = part_of(reader, rank);
    bool held = part->segments; /* its own, or one that an export keeps open against pruning */
    char what[SF_MESSAGE_BYTES];
    snprintf(what, sizeof what, "step %" PRId64 " of %s", reader->info.step, volume->location);
    sf_status status = held ? SF_OK : sf_part_open_segments(volume, part);
    struct sf_read_ahead *ahead = is_peek(targets, count) ? NULL : reader->ahead;
    if (status == SF_OK)
        status = sf_load_part(part, targets, count, reader->spare_limit, ahead, what);
    if (ahead)
        end_read_ahead(reader);
    status = blame(reader, status);
    if (!held)
        sf_part_close_segments(part);
    return status;
}

sf_status sf_reader_read(sf_reader *reader, const struct sf_target *targets, size_t count)
{
    return sf_reader_rank_read(reader, own_rank(reader), targets, count);
}
