/*
 * The input is read as a commit, a receipt, a draft, a tag's record, the `meta` of a caller, the
 * files of a whole run, which is then pruned, or what rank 0 broadcasts of one.
 */
#include "fuzz/memory_volume.h"
#include "restore/broadcast.h"
#include "store/lease.h"
#include "store/receipt.h"
#include "store/retention.h"
#include "store/tags.h"
#include "volume/record.h"

static const struct sf_id id = {.attempt = 2, .sequence = 3, .nonce = 4, .step = 5};

static void require_sound(const struct sf_commit *commit)
{
    REQUIRE(commit->manifest_count > 0 && !sf_commit_abandons(commit, id));
    OK(sf_check_tag(commit->tag));
    for (size_t i = 1; i < sf_commit_file_count(commit); i++) {
        struct sf_name name = sf_commit_file(commit, i);
        REQUIRE(name.kind == (i <= commit->manifest_count ? SF_KIND_MANIFEST : SF_KIND_DATA));
        REQUIRE(sf_id_order(name.id, id) <= 0);
    }
    for (size_t i = 1; i < commit->manifest_count; i++)
        REQUIRE(commit->manifests[i].name.rank > commit->manifests[i - 1].name.rank);
    for (size_t i = 0; i < SF_CAUSES; i++)
        REQUIRE(commit->bytes_by_cause[i] <= commit->bytes);
    REQUIRE((commit->keep == SF_AUTO || commit->keep <= INT64_MAX) &&
            commit->keep_every <= INT64_MAX);
}

/* Appends the commit that the bytes hold, as `cp` would write it. */
static bool rewrite_commit(struct sf_decoder in, struct sf_encoder *out)
{
    struct sf_name_text name = sf_name_of(SF_KIND_COMMIT, id);
    struct sf_commit *commit = NULL;
    sf_status status =
        put_record(name.text, in) ? sf_commit_read(&memory_volume, id, &commit) : SF_DAMAGED;
    REQUIRE(status == SF_OK || status == SF_DAMAGED);
    memory_clear();
    if (status == SF_OK) {
        require_sound(commit);
        OK(sf_commit_write(&memory_volume, commit));
        take_record(name.text, out);
    }
    sf_commit_free(commit);
    return status == SF_OK;
}

static bool is_commit(struct sf_decoder in)
{
    struct sf_encoder once = {0}, twice = {0};
    bool taken = rewrite_commit(in, &once);
    REQUIRE(!taken || (rewrite_commit(view_of(&once), &twice) &&
                       same_bytes(view_of(&once), view_of(&twice))));
    free(once.data);
    free(twice.data);
    return taken;
}

static struct sf_name_text receipt_name(void)
{
    struct sf_name name = sf_receipt_name(id, 1);
    return sf_name_format(&name);
}

static void put_receipt(const struct sf_receipt *receipt, struct sf_encoder *out)
{
    memory_clear();
    OK(sf_receipt_write(&memory_volume, id, 1, receipt));
    take_record(receipt_name().text, out);
}

static bool is_receipt(struct sf_decoder in)
{
    struct sf_receipt receipt;
    if (!put_record(receipt_name().text, in) ||
        sf_receipt_read(&memory_volume, id, 1, &receipt) != SF_OK)
        return false;
    struct sf_encoder out = {0};
    put_receipt(&receipt, &out);
    REQUIRE(receipt.status != SF_PENDING && out.size <= in.left);
    REQUIRE(memcmp(out.data, in.at, out.size) == 0);
    free(out.data);
    return true;
}

static void put_commit(char *meta, struct sf_encoder *out)
{
    memory_clear();
    OK(sf_commit_write(
        &memory_volume,
        &(struct sf_commit){
            .id = id,
            .bytes = 100,
            .bytes_by_cause = {60, 40},
            .has_policy = true,
            .keep = 3,
            .keep_every = 1000,
            .reason = "step",
            .tag = "best",
            .meta = meta,
            .resumed_from = "step-0000000001.1-1-00000001",
            .diverged = "w",
            .gaps = &(struct sf_gap){1, 1, 2},
            .gap_count = 1,
            .manifests = (struct sf_manifest_link[]){{{SF_KIND_MANIFEST, 0, 0, id}, {1, 2}},
                                                     {{SF_KIND_MANIFEST, 1, 0, id}, {3, 4}}},
            .manifest_count = 2,
            .segments = &(struct sf_name){.kind = SF_KIND_DATA, .id = {.attempt = 1}},
            .segment_count = 1}));
    take_record(sf_name_of(SF_KIND_COMMIT, id).text, out);
}

/* What passes the check at the call must not fail later, or make the snapshot unreadable. */
static bool is_note(struct sf_decoder in)
{
    char *note = text_of(in);
    bool taken = sf_check_note("meta", note) == SF_OK;
    struct sf_encoder out = {0};
    if (taken) {
        put_commit(note, &out);
        REQUIRE(is_commit(view_of(&out)));
    }
    free(out.data);
    free(note);
    return taken;
}

static struct sf_name tag_name(enum sf_kind kind)
{
    return (struct sf_name){kind, 1, sf_tag_record_digest("best"), id};
}

static bool is_tag_record(enum sf_kind kind, struct sf_decoder in)
{
    struct sf_tag_record record = {.name = tag_name(kind)};
    struct sf_commit *commit = NULL;
    sf_status status =
        put_record(sf_name_format(&record.name).text, in)
            ? sf_tag_record_read(&memory_volume, &record, kind == SF_KIND_TAG ? &commit : NULL)
            : SF_DAMAGED;
    REQUIRE(status == SF_OK || (status == SF_DAMAGED && !record.tag && !commit));
    if (commit)
        require_sound(commit);
    if (status == SF_OK)
        REQUIRE(sf_check_tag(record.tag) == SF_OK && record.after >= sf_id_age(id));
    sf_commit_free(commit);
    sf_tag_record_clear(&record);
    return status == SF_OK;
}

static void put_tag_record(enum sf_kind kind, struct sf_encoder *out)
{
    struct sf_commit commit = {.id = id,
                               .manifests =
                                   &(struct sf_manifest_link){{SF_KIND_MANIFEST, 0, 0, id}, {1, 2}},
                               .manifest_count = 1};
    struct sf_tag_record record = {.name = tag_name(kind), .tag = "best", .after = sf_id_age(id)};
    memory_clear();
    OK(sf_tag_record_write(&memory_volume, &record, kind == SF_KIND_TAG ? &commit : NULL));
    take_record(sf_name_format(&record.name).text, out);
}

static struct sf_name_text draft_name(void)
{
    struct sf_name name = sf_draft_name(id);
    return sf_name_format(&name);
}

static bool is_draft(struct sf_decoder in)
{
    struct sf_commit *commit = NULL;
    struct sf_receipt receipt;
    sf_status status = put_record(draft_name().text, in)
                           ? sf_draft_read(&memory_volume, id, &commit, &receipt)
                           : SF_DAMAGED;
    REQUIRE(status == SF_OK ? commit != NULL : status == SF_DAMAGED && !commit);
    if (commit)
        require_sound(commit);
    sf_commit_free(commit);
    return status == SF_OK;
}

static void put_draft(struct sf_encoder *out)
{
    struct sf_manifest_link link = {.name = {SF_KIND_MANIFEST, 0, 0, id}};
    memory_clear();
    OK(sf_draft_write(&memory_volume,
                      &(struct sf_commit){.id = id, .manifests = &link, .manifest_count = 1},
                      &(struct sf_receipt){.bytes = 100}));
    take_record(draft_name().text, out);
}

/* ---- A whole run ---- */

/* Each part is a file: its name, a new line, and its bytes. */
static void put_files(struct sf_decoder in)
{
    for (int count = 0; in.left > 0 && count < MAX_FILES; count++) {
        struct sf_decoder part = next_part(&in);
        char *text = text_of(part);
        size_t length = strcspn(text, "\n"), skipped = sf_min(length + 1, part.left);
        text[length] = '\0';
        struct sf_name name;
        if (sf_name_parse(text, &name) && sf_volume_look_for(&memory_volume, text) != SF_OK)
            OK(sf_record_write(&memory_volume, text, part.at + skipped, part.left - skipped));
        free(text);
    }
}

static struct sf_catalog list_run(void)
{
    struct sf_catalog catalog = {.volume = &memory_volume};
    OK(sf_catalog_refresh(&catalog));
    OK(sf_catalog_load_all(&catalog));
    const struct sf_name *holder = sf_lease_holder(&catalog);
    REQUIRE(!holder || holder->id.attempt == catalog.highest_attempt);
    REQUIRE(sf_catalog_last(&catalog).attempt <= catalog.highest_attempt);
    return catalog;
}

/* It stands in for the opening of a rank's part, and asks what a selection would. */
sf_status sf_selection_make_below(struct sf_selection *selection,
                                  const struct sf_selector *selector, size_t end)
{
    const struct sf_catalog *catalog = &selection->catalog;
    (void)selector;
    REQUIRE(end <= catalog->snapshot_count);
    for (size_t i = 0; i < end; i++) {
        struct sf_name_text name;
        struct sf_snapshot_info info = sf_catalog_info(catalog, &catalog->snapshots[i], &name);
        REQUIRE(!catalog->snapshots[i].commit || info.ranks > 0);
    }
    (void)sf_tags_check(catalog, NULL);
    return SF_OK;
}

static bool is_broadcast(struct sf_decoder in)
{
    struct sf_selection selection = {.catalog.volume = &memory_volume};
    bool taken = sf_selection_decode(in, &selection, NULL) == SF_OK;
    sf_catalog_free(&selection.catalog);
    return taken;
}

static void put_broadcast(const struct sf_catalog *catalog, struct sf_encoder *out)
{
    struct sf_selection selection = {.catalog = *catalog};
    for (size_t i = 0; i < catalog->snapshot_count; i++)
        if (catalog->snapshots[i].status == SF_OK)
            selection.listed = &catalog->snapshots[i];
    OK(sf_selection_encode(out, &selection));
}

/* Pruning damages no snapshot that it leaves, leaves one, and takes no tag from its holder. */
static bool require_pruned_safely(const struct sf_catalog *before, const struct sf_catalog *after)
{
    bool had_intact = false, has_intact = false;
    for (size_t i = 0; i < before->snapshot_count; i++) {
        const struct sf_listed *was = &before->snapshots[i], *is = sf_catalog_find(after, was->id);
        struct sf_name_text name;
        REQUIRE(sf_catalog_info(before, was, &name).step == was->id.step);
        if (was->status != SF_OK)
            continue;
        REQUIRE(!is || is->status == SF_OK);
        had_intact = true;
        has_intact |= is != NULL;
        size_t cursor = 0;
        for (const char *tag; (tag = sf_tags_next(before, was, &cursor));)
            REQUIRE(is && sf_tags_held_by(after, tag, was->id));
    }
    REQUIRE(has_intact == had_intact);
    return has_intact;
}

static bool is_run(struct sf_decoder in)
{
    uint8_t keep = next_byte(&in), flags = next_byte(&in);
    struct sf_policy policy = {.keep = keep == 'a' ? SF_AUTO : keep % 4u,
                               .remove_abandoned = flags & 1,
                               .remove_damaged = flags & 2,
                               .heeds_other_jobs = flags & 4,
                               .shortage = (flags >> 3) % (SF_WORST_SHORTAGE + 1u)};
    put_files(in);
    struct sf_catalog before = list_run();
    struct sf_encoder broadcast = {0};
    put_broadcast(&before, &broadcast);
    REQUIRE(broadcast.size == 0 || is_broadcast(view_of(&broadcast)));
    free(broadcast.data);
    struct sf_removals removals;
    OK(sf_retention_plan(&before, &policy, &removals));
    OK(sf_retention_apply(&before, &removals));
    free(removals.entries);
    struct sf_catalog after = list_run();
    bool taken = require_pruned_safely(&before, &after);
    sf_catalog_free(&before);
    sf_catalog_free(&after);
    return taken;
}

static void put_name(struct sf_name name, struct sf_encoder *out)
{
    struct sf_name_text text = sf_name_format(&name);
    end_part(out);
    sf_put_bytes(out, text.text, strlen(text.text));
    sf_put_bytes(out, "\n", 1);
}

static void put_snapshot(struct sf_commit commit, enum sf_kind record_kind, struct sf_encoder *out)
{
    struct sf_manifest_link link = {.name = {SF_KIND_MANIFEST, 0, 0, commit.id}};
    struct sf_name data = {SF_KIND_DATA, 0, 0, commit.id};
    commit.manifests = &link;
    commit.segments = &data;
    commit.manifest_count = commit.segment_count = 1;
    put_name(link.name, out);
    put_name(data, out);
    memory_clear();
    put_name(sf_commit_file(&commit, 0), out);
    OK(sf_commit_write(&memory_volume, &commit));
    take_record(sf_name_of(SF_KIND_COMMIT, commit.id).text, out);
    if (!sf_is_tag_record(record_kind))
        return;
    struct sf_tag_record record = {
        .name = {record_kind, commit.id.sequence, sf_tag_record_digest("b"), commit.id},
        .tag = "b",
        .after = sf_id_age(commit.id)};
    put_name(record.name, out);
    OK(sf_tag_record_write(&memory_volume, &record, record_kind == SF_KIND_TAG ? &commit : NULL));
    take_record(sf_name_format(&record.name).text, out);
}

static void put_run(const char *opening, enum sf_kind record_kind, struct sf_encoder *out)
{
    sf_put_bytes(out, opening, strlen(opening));
    put_snapshot((struct sf_commit){.id = {1, 1, 1, 1}, .tag = "b"}, SF_KIND_COMMIT, out);
    put_snapshot((struct sf_commit){.id = {1, 2, 1, 2}, .time_ms = 2}, record_kind, out);
    put_snapshot((struct sf_commit){.id = {1, 3, 1, 3}, .diverged = "w"}, SF_KIND_COMMIT, out);
    for (uint32_t step = 3; step <= 4; step++)
        put_snapshot((struct sf_commit){.id = {2, step, 1, step},
                                        .time_ms = step,
                                        .has_policy = true,
                                        .keep = SF_AUTO,
                                        .gaps = &(struct sf_gap){1, 2, 2},
                                        .gap_count = 1},
                     SF_KIND_COMMIT, out);
    put_name((struct sf_name){SF_KIND_PIN, 1, 1, {1, 3, 1, 3}}, out);
    put_name(sf_receipt_name(id, 0), out);
    for (enum sf_kind kind = SF_KIND_ATTEMPT; kind <= SF_KIND_COMMITTED; kind++)
        put_name((struct sf_name){.kind = kind, .id.attempt = 2}, out);
}

bool fuzz(struct sf_decoder in)
{
    uint8_t kind = next_byte(&in);
    memory_clear();
    if (kind == 'd' || kind == 'l' || kind == 'b')
        return kind == 'd' ? is_draft(in) : kind == 'l' ? is_run(in) : is_broadcast(in);
    if (kind == 't' || kind == 'u')
        return is_tag_record(kind == 't' ? SF_KIND_TAG : SF_KIND_UNTAG, in);
    return kind == 'c' ? is_commit(in) : kind == 'r' ? is_receipt(in) : is_note(in);
}

void make_seeds(void)
{
    struct sf_encoder seed = {0};
    sf_put_bytes(&seed, "c", 1);
    put_commit("{\"lr\":[1e-3,null,true,\"\\u00e9\"]}", &seed);
    add_seed(&seed);
    sf_put_bytes(&seed, "r", 1);
    put_receipt(&(struct sf_receipt){.status = SF_NO_SPACE,
                                     .text = "no space left",
                                     .segments = {{.kind = SF_KIND_DATA, .id = id}},
                                     .segment_count = 1,
                                     .base = id},
                &seed);
    add_seed(&seed);
    sf_put_bytes(&seed, "t", 1);
    put_tag_record(SF_KIND_TAG, &seed);
    add_seed(&seed);
    sf_put_bytes(&seed, "u", 1);
    put_tag_record(SF_KIND_UNTAG, &seed);
    add_seed(&seed);
    sf_put_bytes(&seed, "d", 1);
    put_draft(&seed);
    add_seed(&seed);
    put_run("la\4", SF_KIND_TAG, &seed);
    add_seed(&seed);
    /* That run is still in the volume. */
    struct sf_catalog catalog = list_run();
    sf_put_bytes(&seed, "b", 1);
    put_broadcast(&catalog, &seed);
    sf_catalog_free(&catalog);
    add_seed(&seed);
    put_run("l1\3", SF_KIND_UNTAG, &seed);
    add_seed(&seed);
    add_text_seed("m{\"a\":[1,-2.5e300,\"\\ud83d\\ude00\",{}]}");
}
