/*
 * u8 what the client does, and then a part for each reply of a store, or answer of a credential
 * process. The module is real but for its connections, and no process is started.
 */
#include "base/module.h"
#include "fuzz/fuzz.h"
#include "store/name.h"
#include "support/wrap.h"
#include "volume/record.h"
#include "volume/runs.h"
#include "volume/s3/upload.h"

#include <ctype.h>
#include <spawn.h>

#define LOCATION "s3://bucket/run"
#define HOST "s3.here.store.invalid"
#define SECRET "the-secret-of-the-keys"
#define KEYS "\"AccessKeyId\":\"id\",\"SecretAccessKey\":\"" SECRET "\""
#define ACCOUNT "{" KEYS ",\"Region\":\"here\",\"Endpoint\":\"http://" HOST "\"}"
#define REPLY(status, headers, body) "HTTP/1.1 " status "\r\n" headers "\r\n" body PART_MARK
#define XML(root, body) REPLY("200 OK", "", "<" root ">" body "</" root ">")
#define REFUSAL(status, headers, code)                                                             \
    REPLY(status, headers, "<Error><Code>" code "</Code><Message>No.</Message></Error>")
#define WRITTEN REPLY("200 OK", "ETag: \"<1>\"\r\nx-amz-version-id: null\r\n", "")
#define DELETED REPLY("204", "", "")
#define TAKEN REFUSAL("412", "", "PreconditionFailed")

enum { PAGE = SF_IO_ALIGN, MAX_FILL_BYTES = 512 << 10, BROKEN = '!' };

static struct sf_decoder input;
/* While they are set, these stand in for the next reply and the next answer. */
static const char *usual_reply, *usual_answer;
static bool host_is_usual;

static struct sf_decoder take(const char **usual)
{
    const char *text = *usual;
    *usual = NULL;
    return text ? next_part(&(struct sf_decoder){.at = (const uint8_t *)text, .left = strlen(text)})
                : next_part(&input);
}

static bool is_one_line(const char *text)
{
    while (*text && !iscntrl((unsigned char)*text))
        text++;
    return !*text;
}

/* ---- The store ---- */

/* No reply may add a header to a request, or send the keys to another store. */
static void require_sound(const struct sf_http_request *request)
{
    REQUIRE(is_one_line(request->url) && !strpbrk(request->url, " #@"));
    for (const char *line = request->headers; *line; line += strlen(line) + 1)
        REQUIRE(is_one_line(line) && strchr(line, ':'));
    const char *after_region = strchr(request->url + strlen("http://s3."), '.');
    REQUIRE(!host_is_usual || (strstr(request->url, "http://s3.") == request->url &&
                               strstr(after_region, ".store.invalid/bucket") == after_region));
}

/* A header "fill: N" makes the body N zero bytes longer. */
static enum sf_http_outcome perform(void *connection, const struct sf_http_request *request,
                                    char problem[SF_HTTP_PROBLEM_BYTES])
{
    static const uint8_t zeros[MAX_FILL_BYTES];
    (void)connection;
    require_sound(request);
    struct sf_decoder reply = take(&usual_reply);
    sf_sleep(reply.left > 0 ? 0.1 : request->most_seconds);
    snprintf(problem, SF_HTTP_PROBLEM_BYTES, "the connection broke");
    bool whole = reply.left > 0 && *reply.at != BROKEN;
    if (!whole && next_byte(&reply))
        request->note_connection(request->context);
    size_t fill = 0;
    for (size_t length = SIZE_MAX; reply.left > 0 && length > strlen("\r\n");) {
        const uint8_t *end = memchr(reply.at, '\n', reply.left);
        length = end ? (size_t)(end + 1 - reply.at) : reply.left;
        struct sf_decoder part = {.at = reply.at, .left = length};
        char *line = (char *)copy_of(part), *text = text_of(part);
        request->take_header(request->context, line, length);
        if (strncmp(text, "fill:", strlen("fill:")) == 0)
            fill = sf_min(strtoull(text + strlen("fill:"), NULL, 10), sizeof zeros);
        free(line);
        free(text);
        reply.at += length;
        reply.left -= length;
    }
    if (strcmp(request->method, "HEAD") != 0)
        whole &= request->take_body(request->context, reply.at, reply.left) &&
                 request->take_body(request->context, zeros, fill);
    return whole ? SF_HTTP_ANSWERED : SF_HTTP_BROKEN;
}

static void *open_connection(void)
{
    return malloc(1);
}

WRAP(sf_status, sf_module_load, struct sf_module *module)
{
    static struct sf_s3_module_ops ops;
    if (!module->ops) {
        ops = *sf_s3_module(SF_S3_MODULE_VERSION);
        ops.open = open_connection;
        ops.close = free;
        ops.perform = perform;
    }
    module->ops = &ops;
    return SF_OK;
}

/* Only reads come here, and they hold no lock. */
WRAP(sf_status, sf_s3_workers_add, struct sf_s3_workers *workers, struct sf_s3_task *task)
{
    (void)workers;
    task->run(task);
    return SF_OK;
}

/* ---- The credential process ---- */

WRAP(int, pipe2, int ends[2], int flags)
{
    (void)flags;
    ends[0] = fill_memfd(-1, take(&usual_answer));
    ends[1] = dup(ends[0]);
    return 0;
}

WRAP(int, posix_spawnp, pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
     const posix_spawnattr_t *attributes, char *const *words, char *const *environment)
{
    (void)file, (void)actions, (void)attributes, (void)words, (void)environment;
    *pid = INT_MAX;
    return 0;
}

WRAP(pid_t, waitpid, pid_t pid, const int *status, int options)
{
    (void)status, (void)options;
    return pid;
}

/* Or the answer to one input would be given to the next. */
WRAP(void, sf_s3_account_remember, void)
{
}

/* So no path of the input is looked up. */
WRAP(sf_status, sf_expand_home, const char *path, char expanded[PATH_MAX])
{
    (void)path;
    snprintf(expanded, PATH_MAX, "/");
    return SF_OK;
}

/* ---- What the client does ---- */

static _Alignas(SF_IO_ALIGN) uint8_t page[PAGE];

static sf_status visit(void *context, const char *name, bool sealed)
{
    (void)context, (void)sealed;
    REQUIRE(strlen(name) < SF_SEGMENT_NAME_BYTES && !strchr(name, '/'));
    return SF_OK;
}

static sf_status list(struct sf_volume *volume)
{
    return volume->ops->list(volume, visit, NULL);
}

static sf_status read_one(struct sf_volume *volume)
{
    struct sf_segment *segment;
    SF_TRY(volume->ops->open(volume, "a", &segment));
    /* Offsets are added to it, and a copy makes a file of that length. */
    REQUIRE(segment->size <= INT64_MAX);
    sf_status status = sf_segment_read(segment, 0, page, sizeof page);
    sf_segment_close(segment);
    return status;
}

static sf_status write_one(struct sf_volume *volume)
{
    sf_s3_of(volume)->checksum = SF_S3_MD5;
    return sf_record_write(volume, "a", "record", strlen("record"));
}

static sf_status upload(struct sf_volume *volume)
{
    struct sf_s3_upload upload = {.volume = sf_s3_of(volume), .name = "a"};
    struct sf_s3_ticket ticket;
    upload.volume->checksum = SF_S3_CRC32;
    sf_status status = sf_s3_upload_begin(&upload);
    if (status == SF_OK)
        status = sf_s3_upload_send(&upload, 0, page, sizeof page, NULL, &ticket);
    if (status == SF_OK)
        status = sf_s3_upload_complete(&upload, &ticket, 1, false);
    sf_s3_upload_end(&upload);
    return status;
}

static sf_status stamp(struct sf_volume *volume)
{
    int64_t time_ms = 0;
    SF_TRY(volume->ops->stamp(volume, "a", false, &time_ms));
    /* A file's age is worked out from it. */
    REQUIRE(time_ms >= 0);
    return volume->ops->stamp(volume, "a", true, &time_ms);
}

static sf_status remove_some(struct sf_volume *volume)
{
    SF_TRY(volume->ops->remove_many(volume, (struct sf_name_text[]){{"a"}, {"b"}}, 2));
    return volume->ops->remove(volume, "a", false);
}

static sf_status describe(struct sf_volume *volume)
{
    struct sf_stats stats;
    sf_volume_describe_route(volume, &stats);
    REQUIRE(is_one_line(stats.route));
    return SF_OK;
}

static sf_status with_volume(const char *location, sf_status (*call)(struct sf_volume *))
{
    struct sf_volume *volume = NULL;
    sf_status status = sf_s3_open(location, &volume);
    if (status == SF_OK)
        status = call(volume);
    sf_volume_close(volume);
    return status;
}

static bool is_of_run(const char *segment)
{
    return sf_name_is(segment, SF_KIND_ATTEMPT);
}

static sf_status find_runs(void)
{
    struct sf_run_search search = {.is_of_run = is_of_run};
    sf_status status = sf_s3_find_runs(LOCATION, &search);
    sf_runs_merge(&search);
    for (size_t i = 0; i < search.count; i++)
        REQUIRE(*search.runs[i].name != '.' && !strstr(search.runs[i].name, "/."));
    sf_runs_free(&search);
    return status;
}

/* What is taken names the same place when it is written out again. */
static sf_status use_location(void)
{
    struct sf_s3_location first, second;
    char *rest = text_of(next_part(&input)), *location = sf_join(SF_S3_SCHEME, rest, "");
    sf_status status = sf_s3_location_parse(location, &first);
    if (status == SF_OK) {
        char again[2 * SF_S3_KEY_BYTES];
        snprintf(again, sizeof again, SF_S3_SCHEME "%s/%s", first.bucket, first.prefix);
        OK(sf_s3_location_parse(again, &second));
        REQUIRE(memcmp(&first, &second, sizeof first) == 0);
        OK(with_volume(location, describe));
    }
    free(rest);
    free(location);
    return status;
}

enum { LIST, READ, WRITE, UPLOAD, STAMP, REMOVE, RUNS, LOCATE, LOG_IN, CALLS };

bool fuzz(struct sf_decoder in)
{
    static sf_status (*const calls[CALLS])(struct sf_volume *) = {
        [LIST] = list,   [READ] = read_one,      [WRITE] = write_one, [UPLOAD] = upload,
        [STAMP] = stamp, [REMOVE] = remove_some, [LOG_IN] = describe};
    int call = next_byte(&in) % CALLS;
    input = in;
    usual_reply = XML("ListBucketResult", "");
    usual_answer = call == LOG_IN ? NULL : ACCOUNT;
    host_is_usual = call < LOCATE;
    sf_status status = call == RUNS     ? find_runs()
                       : call == LOCATE ? use_location()
                                        : with_volume(LOCATION, calls[call]);
    /* These steer the layers above: a run would start afresh, stop, or wait for ever. */
    REQUIRE(status != SF_EMPTY && status != SF_SUPERSEDED && status != SF_PENDING &&
            status != SF_NO_MEMORY);
    REQUIRE(status == SF_OK || is_one_line(sf_error_message()));
    return status == SF_OK && input.left == 0;
}

#define OBJECT(key) "<Contents><Key>" key "</Key><Size>4096</Size></Contents>"
#define UPLOADS                                                                                    \
    XML("ListMultipartUploadsResult", "<Upload><Key>run/a.sf</Key><UploadId>7</UploadId></"        \
                                      "Upload>")

/* clang-format off */
static const struct {
    uint8_t call;
    const char *text;
} seeds[] = {
    {LIST, XML("ListBucketResult", OBJECT("run/a+b%2B.sf") "<EncodingType>url</EncodingType>"
               "<IsTruncated>true</IsTruncated><NextContinuationToken>a/&amp;</NextContinuationToken>")
           XML("ListBucketResult", OBJECT("run/b.sf.part"))},
    {LIST, REPLY("301", "x-amz-bucket-region: there\r\n", "")
           REPLY("400", "", "<?xml version=\"1.0\"?><Error><Code>A</Code><Region>b</Region></Error>")
           REFUSAL("403", "Date: Tue, 15 Nov 1994 08:12:31 GMT\r\n", "RequestTimeTooSkewed")
           XML("ListBucketResult", "")},
    {READ, REPLY("206", "ETag: 1\r\nContent-Range: bytes 4096-266239/266240\r\nfill: 262144\r\n", "")
           REFUSAL("503", "", "SlowDown")
           REPLY("206", "ETag: 1\r\nContent-Range: bytes 0-4095/266240\r\nfill: 4096\r\n", "")},
    {READ, REPLY("200", "ETag: 1\r\nContent-Length: 4096\r\nfill: 4096\r\n", "")},
    {WRITE, "!" PART_MARK TAKEN
            REPLY("200", "ETag: 1\r\nx-amz-meta-stillframe: 00000000000000010000000000000001\r\n", "")},
    {UPLOAD, WRITTEN XML("InitiateMultipartUploadResult", "<UploadId>7</UploadId>") WRITTEN
             REFUSAL("501", "", "NotImplemented") XML("CompleteMultipartUploadResult", "") DELETED},
    {STAMP, REPLY("200", "ETag: 1\r\nx-amz-meta-stillframe: renewed-1700000000000\r\n", "")
            REPLY("200", "ETag: 1\r\nLast-Modified: Tue, 15 Nov 1994 08:12:31 GMT\r\n", "")
            REFUSAL("400", "", "BadDigest") WRITTEN TAKEN WRITTEN UPLOADS
            REFUSAL("404", "", "NoSuchUpload") DELETED WRITTEN},
    {REMOVE, XML("DeleteResult", "<Error/>") DELETED REFUSAL("404", "", "NoSuchKey") UPLOADS
             DELETED DELETED},
    {RUNS, XML("ListBucketResult", "<CommonPrefixes><Prefix>run/a/</Prefix></CommonPrefixes>")
           XML("ListBucketResult", OBJECT("run/a/attempt-1.sf"))},
    {LOCATE, "my.bucket/a b//./%C3%A9/"},
    {LOG_IN, "{" KEYS ",\"SessionToken\":\"t\",\"Expiration\":\"2030-01-31T12:00:00.5+01:00\","
             "\"Endpoint\":\"https://[::1]:9000/root/\",\"CaBundle\":\"~/ca\","
             "\"AddressingStyle\":\"virtual\",\"Region\":\"cn-north-1\"}"},
};
/* clang-format on */

void make_seeds(void)
{
    REQUIRE(clearenv() == 0 && setenv("STILLFRAME_TIMEOUT", "4", 1) == 0 &&
            setenv("STILLFRAME_CREDENTIAL_PROCESS", "none", 1) == 0);
    struct sf_encoder seed = {0};
    for (size_t i = 0; i < SF_COUNT(seeds); i++) {
        sf_put_format(&seed, "%c%s", seeds[i].call, seeds[i].text);
        add_seed(&seed);
    }
    /* Keys are not asked for again within a second, which the first ten replies take. */
    sf_put_format(&seed, "%c", LIST);
    for (int i = 0; i < 10; i++)
        sf_put_format(&seed, "HTTP/1.1 500" PART_MARK);
    sf_put_format(&seed, "%s",
                  REFUSAL("400", "", "ExpiredToken") "{" KEYS
                                                     ",\"SessionToken\":\"t\"}" PART_MARK XML(
                                                         "ListBucketResult", ""));
    add_seed(&seed);
    sf_put_format(&seed, "%c%s", READ,
                  REPLY("206",
                        "ETag: 1\r\nfill: 262144\r\n"
                        "Content-Range: bytes 18446744073709289471-/18446744073709551615\r\n",
                        ""));
    add_bad_seed(&seed);
    sf_put_format(&seed, "%c%s", STAMP,
                  REPLY("200", "ETag: 1\r\nx-amz-meta-stillframe: renewed--1\r\n", ""));
    add_bad_seed(&seed);
}
