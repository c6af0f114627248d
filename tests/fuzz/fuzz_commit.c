/* The input is read as a commit, a receipt, a tag's record, or the `meta` of a caller. */
#include "fuzz/memory_volume.h"
#include "store/receipt.h"
#include "store/tag_record.h"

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

bool fuzz(struct sf_decoder in)
{
    uint8_t kind = next_byte(&in);
    memory_clear();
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
    add_text_seed("m{\"a\":[1,-2.5e300,\"\\ud83d\\ude00\",{}]}");
}
