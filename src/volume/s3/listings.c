/* Lists objects and unfinished uploads, a page at a time. */
#include "base/util.h"
#include "volume/directory/directory.h"
#include "volume/s3/bucket.h"

/* Stores put up to 1,000 entries on a page, and a run may have 2^24 files. */
enum { MAX_PAGES = 1 << 15 };

struct page {
    struct sf_s3 *volume;
    struct sf_listing *listing;
    bool truncated, encoded;
    char next[SF_XML_TEXT_BYTES];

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

static void take_object(void *context, const char *path, const char *text)
{
    struct page *page = context;
    char key[SF_XML_TEXT_BYTES];
    if (strcmp(path, "ListBucketResult/IsTruncated") == 0)
        page->truncated = strcmp(text, "true") == 0;
    if (strcmp(path, "ListBucketResult/NextContinuationToken") == 0)
        snprintf(page->next, sizeof page->next, "%s", text);
    if (strcmp(path, "ListBucketResult/Contents/Key") != 0 || !read_key(page, text, key))
        return;
    const char *slash = strrchr(key, '/');
    (void)sf_visit_file(slash ? slash + 1 : key, sf_listing_add, page->listing);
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
static struct sf_s3_request for_objects(const struct sf_s3 *self, const char *token,
                                        const char *most)
{
    return (struct sf_s3_request){.method = "GET",
                                  .query = {{"continuation-token", token},
                                            {"delimiter", "/"},
                                            {"encoding-type", "url"},
                                            {"list-type", "2"},
                                            {"max-keys", most},
                                            {"prefix", self->client.location.prefix}},
                                  .root = "ListBucketResult"};
}

sf_status sf_s3_list(struct sf_s3 *self, struct sf_listing *listing)
{
    char token[SF_XML_TEXT_BYTES] = "";
    for (int number = 0; number < MAX_PAGES; number++) {
        struct page page = {.volume = self, .listing = listing};
        struct sf_s3_request request = for_objects(self, *token ? token : NULL, NULL);
        SF_TRY(read_page(&request, take_object, &page));
        if (!page.truncated)
            return SF_OK;
        if (!*page.next || strcmp(page.next, token) == 0)
            break;
        memcpy(token, page.next, sizeof token);
    }
    return sf_fail(SF_IO, "the store's listing does not end. Check that it has ListObjectsV2, and "
                          "give the run a prefix of its own");
}

sf_status sf_s3_look(struct sf_s3 *self, bool brief)
{
    struct sf_s3_request request = for_objects(self, NULL, "1");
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
