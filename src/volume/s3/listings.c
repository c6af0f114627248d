/* Lists objects and unfinished uploads, a page at a time. */
#include "base/util.h"
#include "volume/directory/directory.h"
#include "volume/runs.h"
#include "volume/s3/bucket.h"
#include "volume/s3/s3.h"

/* Stores put up to 1,000 entries on a page, and a run may have 2^24 files. */
enum { MAX_PAGES = 1 << 15 };

struct page {
    struct sf_s3 *volume;
    struct sf_listing *listing;
    bool truncated, encoded;
    char next[SF_XML_TEXT_BYTES];

    /* These are for a search for runs. */
    struct sf_run_search *search;
    const char *prefix;
    char file[SF_XML_TEXT_BYTES];
    uint64_t file_bytes;
    sf_status status;

    /* These are for uploads. */
    const char *key;
    bool matches;
    char id[SF_XML_TEXT_BYTES];
};

static void note_encoding(void *context, const char *path, const char *text)
{
    if (sf_has_suffix(path, "Result/EncodingType"))
        ((struct page *)context)->encoded = strcmp(text, "url") == 0;
}

/* A store that encodes keys may write a space as +. */
static bool read_key(struct page *page, const char *text, char key[SF_XML_TEXT_BYTES])
{
    snprintf(key, SF_XML_TEXT_BYTES, "%s", text);
    for (char *at = key; page->encoded && (at = strchr(at, '+'));)
        *at = ' ';
    bool read = !page->encoded || page->volume->client.module->unescape(key);
    page->listing->failed |= !read;
    return read;
}

static void note_continuation(struct page *page, const char *path, const char *text)
{
    if (strcmp(path, "ListBucketResult/IsTruncated") == 0)
        page->truncated = strcmp(text, "true") == 0;
    if (strcmp(path, "ListBucketResult/NextContinuationToken") == 0)
        snprintf(page->next, sizeof page->next, "%s", text);
}

static void take_object(void *context, const char *path, const char *text)
{
    struct page *page = context;
    char key[SF_XML_TEXT_BYTES];
    note_continuation(page, path, text);
    if (strcmp(path, "ListBucketResult/Contents/Key") != 0 || !read_key(page, text, key))
        return;
    const char *slash = strrchr(key, '/');
    (void)sf_visit_file(slash ? slash + 1 : key, sf_listing_add, page->listing);
}

static void take_folder_or_file(void *context, const char *path, const char *text)
{
    struct page *page = context;
    char key[SF_XML_TEXT_BYTES];
    size_t length = strlen(page->prefix);
    bool folder = strcmp(path, "ListBucketResult/CommonPrefixes/Prefix") == 0;
    note_continuation(page, path, text);
    if (page->status != SF_OK)
        return;
    if (strcmp(path, "ListBucketResult/Contents/Size") == 0)
        page->file_bytes = strtoull(text, NULL, 10);
    if (strcmp(path, "ListBucketResult/Contents") == 0)
        page->status = sf_runs_note_file(page->search, page->file, page->file_bytes);
    if (!folder && strcmp(path, "ListBucketResult/Contents/Key") != 0)
        return;
    bool below = read_key(page, text, key) && strncmp(key, page->prefix, length) == 0;
    const char *name = below ? key + length : "";
    snprintf(page->file, sizeof page->file, "%.*s", (int)strcspn(name, "/"), name);
    if (folder)
        page->status = sf_runs_note_folder(page->search, page->file);
}

static void take_upload(void *context, const char *path, const char *text)
{
    struct page *page = context;
    char key[SF_XML_TEXT_BYTES];
    if (strcmp(path, "ListMultipartUploadsResult/Upload/Key") == 0)
        page->matches = read_key(page, text, key) && strcmp(key, page->key) == 0;
    else if (strcmp(path, "ListMultipartUploadsResult/Upload/UploadId") == 0)
        snprintf(page->id, sizeof page->id, "%s", text);
    else if (strcmp(path, "ListMultipartUploadsResult/Upload") == 0 && page->matches && *page->id)
        (void)sf_listing_add(page->listing, page->id, false);
}

static sf_status read_page(const struct sf_s3_request *request, sf_xml_visitor take,
                           struct page *page)
{
    const struct sf_s3_module_ops *module = page->volume->client.module;
    struct sf_s3_reply reply;
    SF_TRY(sf_s3_send(&page->volume->client, request, &reply));
    /* The encoding may be named after the keys. */
    bool parsed = module->parse_xml(reply.xml.data, reply.xml.size, note_encoding, page) &&
                  module->parse_xml(reply.xml.data, reply.xml.size, take, page);
    free(reply.xml.data);
    return parsed && !page->listing->failed ? SF_OK : sf_fail_memory();
}

/* Keys are asked for encoded, since another program's may hold what XML cannot. */
static struct sf_s3_request for_objects(const char *prefix, const char *token, const char *most)
{
    return (struct sf_s3_request){.method = "GET",
                                  .query = {{"continuation-token", token},
                                            {"delimiter", "/"},
                                            {"encoding-type", "url"},
                                            {"list-type", "2"},
                                            {"max-keys", most},
                                            {"prefix", prefix}},
                                  .root = "ListBucketResult"};
}

/* Each page starts out as `blank`. */
static sf_status read_pages(const struct page *blank, sf_xml_visitor take)
{
    char token[SF_XML_TEXT_BYTES] = "";
    for (int number = 0; number < MAX_PAGES; number++) {
        struct page page = *blank;
        struct sf_s3_request request = for_objects(page.prefix, *token ? token : NULL, NULL);
        SF_TRY(read_page(&request, take, &page));
        SF_TRY(page.status);
        if (!page.truncated)
            return SF_OK;
        if (!*page.next || strcmp(page.next, token) == 0)
            break;
        memcpy(token, page.next, sizeof token);
    }
    return sf_fail(SF_IO, "the store's listing does not end. Check that it has ListObjectsV2, and "
                          "give the run a prefix of its own");
}

sf_status sf_s3_list(struct sf_s3 *self, struct sf_listing *listing)
{
    return read_pages(
        &(struct page){.volume = self, .listing = listing, .prefix = self->client.location.prefix},
        take_object);
}

static sf_status read_folder(void *volume, const char *folder, struct sf_run_search *search)
{
    struct sf_s3 *self = volume;
    char *prefix = sf_join(self->client.location.prefix, folder, "");
    SF_CHECK_MEMORY(prefix);
    struct page page = {
        .volume = self, .listing = &(struct sf_listing){0}, .search = search, .prefix = prefix};
    sf_status status = read_pages(&page, take_folder_or_file);
    free(prefix);
    return status;
}

sf_status sf_s3_find_runs(const char *location, struct sf_run_search *search)
{
    struct sf_volume *volume;
    sf_s3_account_remember();
    SF_TRY(sf_s3_open(location, &volume));
    sf_status status = sf_runs_walk(search, read_folder, sf_s3_of(volume));
    sf_volume_close(volume);
    return sf_in_context(status, "cannot list %s", location);
}

sf_status sf_s3_look(struct sf_s3 *self, bool brief)
{
    struct sf_s3_request request = for_objects(self->client.location.prefix, NULL, "1");
    struct sf_s3_reply reply;
    request.brief = brief;
    sf_status status = sf_s3_send(&self->client, &request, &reply);
    free(reply.xml.data);
    return status;
}

/* One page is enough, since each upload after the first took a lost reply or a kill. */
sf_status sf_s3_list_uploads(struct sf_s3 *self, const char *key, bool brief,
                             struct sf_listing *ids)
{
    struct page page = {.volume = self, .listing = ids, .key = key};
    struct sf_s3_request request = {
        .method = "GET",
        .query = {{"encoding-type", "url"}, {"prefix", key}, {"uploads", ""}},
        .root = "ListMultipartUploadsResult",
        .brief = brief};
    return read_page(&request, take_upload, &page);
}
