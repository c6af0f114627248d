/*
 * A snapshot of two ranks, which is exported and compared. The reader and the files are stand-ins.
 *
 *   u8 flags | rank 0's tensors | rank 1's | the values | a plan | a config | the key
 *
 * The plan and the config are rank 0's last two tensors.
 */
#include "cli/diff.h"
#include "fuzz/fuzz.h"
#include "safetensors/arrange.h"
#include "safetensors/export_folder.h"
#include "safetensors/folder.h"
#include "safetensors/header.h"
#include "safetensors/tiles.h"
#include "store/tensor.h"
#include "support/wrap.h"

enum { RANKS = 2, MAX_TENSORS = 8, MAX_AXES = 3, MAX_BYTES = 4096, MAX_FILE_BYTES = 1 << 15 };
enum { TO_FOLDER = 1, CONVERTED = 2, IN_SHARDS = 4, ONE_RANK = 8, COMPARED = 16 };
/* A tensor's flags, above its number of dimensions. */
enum { SHARD = 4, STRIDED = 8, TRAINED = 16 };

struct rank {
    struct sf_contents contents;
    struct sf_stored_tensor tensors[MAX_TENSORS];
    struct geometry {
        int64_t shape[MAX_AXES], strides[MAX_AXES], whole[MAX_AXES], offset[MAX_AXES];
    } geometry[MAX_TENSORS];
    /* Each tensor has a buffer of its own. */
    const uint8_t *buffers[MAX_TENSORS];
    uint64_t buffer_bytes[MAX_TENSORS];
};

struct sf_reader {
    struct rank *ranks[RANKS];
    struct sf_snapshot_info info;
};

static uint8_t pattern[MAX_BYTES + UINT8_MAX];

/* ---- The reader ---- */

sf_status sf_reader_rank_contents(sf_reader *reader, uint32_t rank,
                                  const struct sf_contents **contents)
{
    REQUIRE(rank < reader->info.ranks);
    reader->ranks[rank]->contents.info = &reader->info;
    *contents = &reader->ranks[rank]->contents;
    return SF_OK;
}

const struct sf_contents *sf_reader_contents(const sf_reader *reader)
{
    const struct sf_contents *contents;
    OK(sf_reader_rank_contents((sf_reader *)reader, 0, &contents));
    return contents;
}

sf_status sf_reader_rank_fingerprints(sf_reader *reader, uint32_t rank,
                                      struct sf_fingerprint *fingerprints)
{
    const struct rank *own = reader->ranks[rank];
    for (size_t i = 0; i < own->contents.tensor_count; i++)
        fingerprints[i].content = sf_digest_of(own->buffers[i], own->buffer_bytes[i]).low ^
                                  sf_digest_of(&own->geometry[i], sizeof *own->geometry).low;
    return SF_OK;
}

sf_status sf_reader_rank_read(sf_reader *reader, uint32_t rank, const struct sf_target *targets,
                              size_t count)
{
    const struct rank *own = reader->ranks[rank];
    for (const struct sf_target *at = targets; at < targets + count; at++) {
        REQUIRE(at->buffer < own->contents.tensor_count &&
                at->offset_bytes <= own->buffer_bytes[at->buffer] &&
                at->size_bytes <= own->buffer_bytes[at->buffer] - at->offset_bytes);
        memcpy(at->data, own->buffers[at->buffer] + at->offset_bytes, at->size_bytes);
    }
    return SF_OK;
}

sf_status sf_reader_read(sf_reader *reader, const struct sf_target *targets, size_t count)
{
    return sf_reader_rank_read(reader, 0, targets, count);
}

void sf_reader_close(sf_reader *reader)
{
    (void)reader;
}

static int64_t next_size(struct sf_decoder *in)
{
    uint8_t byte = next_byte(in);
    return byte == UINT8_MAX ? INT64_MAX : byte >= 0xc0 ? INT64_C(1) << (byte - 0xc0) : byte;
}

/* It is left out if no manifest could hold it, or if going through its items would take long. */
static void add_tensor(struct rank *rank, struct sf_tensor tensor, const uint8_t *data)
{
    size_t row = rank->contents.tensor_count;
    uint64_t span, items = 1;
    if (sf_tensor_span(&tensor, &span) != NULL)
        return;
    for (uint32_t i = 0; i < tensor.dimensions; i++)
        items *= (uint64_t)tensor.shape[i];
    if (span > MAX_BYTES || (items > MAX_BYTES && span > tensor.item_bytes))
        return;
    sf_tensor_strides(&tensor, rank->geometry[row].strides);
    tensor.strides = rank->geometry[row].strides;
    rank->tensors[row] = (struct sf_stored_tensor){tensor, .buffer = row, .span_bytes = span};
    rank->buffers[row] = data;
    rank->buffer_bytes[row] = span;
    rank->contents.buffer_count = ++rank->contents.tensor_count;
}

/* Each is u8 name and dtype, u8 flags, u8 which bytes it has, and the sizes of each dimension. */
static void read_tensors(struct sf_decoder in, const char *values, struct rank *rank)
{
    static const char *const names[] = {"model/w", "model/_orig_mod.bias", "module.a", "\xff"};
    static const struct sf_tensor kinds[] = {{.dtype = "float32", .item_bytes = 4},
                                             {.dtype = "bfloat16", .item_bytes = 2},
                                             {.dtype = "float64", .item_bytes = 8},
                                             {.dtype = "float4_e2m1fn_x2", .item_bytes = 1},
                                             {.dtype = "float32", .item_bytes = 3}};
    *rank = (struct rank){.contents = {.values = values,
                                       .tensors = rank->tensors,
                                       .buffer_bytes = rank->buffer_bytes}};
    while (in.left > 0 && rank->contents.tensor_count < MAX_TENSORS - 2) {
        struct geometry *own = &rank->geometry[rank->contents.tensor_count];
        uint8_t kind = next_byte(&in), flags = next_byte(&in), start = next_byte(&in);
        struct sf_tensor tensor = kinds[kind / SF_COUNT(names) % SF_COUNT(kinds)];
        tensor.name = names[kind % SF_COUNT(names)];
        tensor.device = SF_HOST;
        tensor.flags = flags & TRAINED ? SF_TENSOR_TRAINED : 0;
        tensor.dimensions = flags & MAX_AXES;
        tensor.shape = own->shape;
        tensor.strides = flags & STRIDED ? own->strides : NULL;
        tensor.global_shape = flags & SHARD ? own->whole : NULL;
        tensor.global_offset = flags & SHARD ? own->offset : NULL;
        for (uint32_t i = 0; i < tensor.dimensions; i++) {
            own->shape[i] = next_size(&in);
            own->strides[i] = flags & STRIDED ? next_size(&in) : 0;
            own->whole[i] = flags & SHARD ? next_size(&in) : 0;
            own->offset[i] = flags & SHARD ? next_size(&in) : 0;
        }
        add_tensor(rank, tensor, pattern + start);
    }
}

static void add_file(struct rank *rank, struct sf_decoder bytes)
{
    int64_t *shape = rank->geometry[rank->contents.tensor_count].shape;
    *shape = (int64_t)bytes.left;
    add_tensor(rank,
               (struct sf_tensor){.name = "pretrained:file",
                                  .dtype = "uint8",
                                  .shape = shape,
                                  .dimensions = 1,
                                  .item_bytes = 1,
                                  .device = SF_HOST},
               bytes.at);
}

/* ---- The files. One is written at a time. ---- */

static uint8_t file[MAX_FILE_BYTES];
static bool written[MAX_FILE_BYTES];

/* So tiles are halved, as those of large tensors are. */
WRAP(sf_status, sf_tiles_copy, sf_reader *reader, struct sf_placed_shard *shards, size_t count,
     uint64_t window_bytes, struct sf_output *output, struct sf_progress progress)
{
    return __real_sf_tiles_copy(reader, shards, count, sf_min(window_bytes, 32), output, progress);
}

sf_status sf_output_open(struct sf_output *output, const char *typed, uint64_t size)
{
    (void)typed;
    if (size > sizeof file)
        return sf_fail(SF_NO_SPACE, "no space left");
    output->size = size;
    memset(written, false, size);
    return SF_OK;
}

sf_status sf_output_write(struct sf_output *output, uint64_t offset, const void *data, size_t size)
{
    REQUIRE(offset <= output->size && size <= output->size - offset);
    REQUIRE(!memchr(written + offset, true, size));
    memset(written + offset, true, size);
    memcpy(file + offset, data, size);
    return SF_OK;
}

/* Each byte has been written once, and an import would take the file. */
sf_status sf_output_finish(struct sf_output *output)
{
    struct sf_header header;
    REQUIRE(!memchr(written, false, output->size));
    sf_status status = sf_header_parse(file, output->size, &header);
    REQUIRE(status == SF_OK || status == SF_UNSUPPORTED);
    sf_header_free(&header);
    return SF_OK;
}

sf_status sf_output_publish(struct sf_output *output)
{
    (void)output;
    return SF_OK;
}

void sf_output_close(struct sf_output *output)
{
    (void)output;
}

sf_status sf_folder_open(struct sf_folder *folder, const char *typed)
{
    (void)typed;
    *folder = (struct sf_folder){.names = json_object()};
    return SF_OK;
}

/* No name may lead out of the folder. */
sf_status sf_folder_claim(struct sf_folder *folder, const char *stem)
{
    (void)folder;
    REQUIRE(*stem && !strchr("./", *stem) && !strstr(stem, "/."));
    return SF_OK;
}

sf_status sf_folder_add(struct sf_folder *folder, const char *name, bool leads_to_weights,
                        char path[PATH_MAX], struct sf_output **output)
{
    static struct sf_output only;
    (void)leads_to_weights;
    *path = '\0';
    *output = &only;
    return sf_folder_claim(folder, name);
}

sf_status sf_folder_write(struct sf_folder *folder, const char *name, bool leads_to_weights,
                          const char *bytes, size_t size)
{
    (void)leads_to_weights;
    free(copy_of((struct sf_decoder){.at = (const uint8_t *)bytes, .left = size}));
    return sf_folder_claim(folder, name);
}

sf_status sf_folder_check_others(const struct sf_folder *folder)
{
    (void)folder;
    return SF_OK;
}

sf_status sf_folder_publish(struct sf_folder *folder)
{
    (void)folder;
    return SF_OK;
}

void sf_folder_close(struct sf_folder *folder)
{
    json_decref(folder->names);
}

/* ---- The two commands ---- */

static sf_status export_with(struct sf_folder_export *export, const char *key, uint8_t flags,
                             struct sf_pretrained *model, struct sf_wholes *wholes)
{
    SF_TRY(flags & TO_FOLDER ? sf_pretrained_find(export->reader, key, model) : SF_OK);
    SF_TRY(sf_wholes_gather(export->reader, model->record ? model->key : key, wholes));
    if (export->dtype)
        SF_TRY(sf_pretrained_keep_float32(export->reader, export->dtype, wholes));
    SF_TRY(flags & TO_FOLDER ? sf_arrange(export->reader, model, wholes) : SF_OK);
    if (export->dtype)
        sf_wholes_convert(wholes, export->dtype);
    if (wholes->count == 0)
        return SF_NOT_FOUND;
    if (!(flags & TO_FOLDER))
        return sf_export_write(export->reader, wholes, "", MAX_BYTES, export->progress);
    json_t *names = json_object();
    sf_status status = sf_export_folder(export, "", names);
    json_decref(names);
    return status;
}

static bool is_exported(sf_reader *reader, const char *key, uint8_t flags)
{
    struct sf_pretrained model = {0};
    struct sf_wholes wholes = {0};
    struct sf_folder_export export = {.reader = reader,
                                      .model = &model,
                                      .wholes = &wholes,
                                      .dtype = flags & CONVERTED ? sf_dtype_by_code("BF16") : NULL,
                                      .shard_bytes = flags & IN_SHARDS ? 8 : SF_GIB};
    sf_status status = export_with(&export, *key ? key : NULL, flags, &model, &wholes);
    REQUIRE(status != SF_NO_MEMORY);
    sf_wholes_free(&wholes);
    sf_pretrained_free(&model);
    return status == SF_OK;
}

static bool differ(const struct side *a, const struct side *b, const char *path)
{
    static uint8_t windows[2][MAX_BYTES];
    struct side sides[] = {*a, *b};
    struct difference difference;
    for (size_t i = 0; i < 2; i++)
        sides[i].window = windows[i];
    OK(compare_entries(sides, find_path(a, path), find_path(b, path), &difference));
    return difference.what;
}

/* Nothing differs from itself, and the order of the two makes no difference. */
static bool is_compared(sf_reader *reader, const char *key)
{
    struct sf_reader reversed = {{reader->ranks[1], reader->ranks[0]}, {.ranks = RANKS}};
    struct side a = {.location = "a", .reader = reader}, b = {.location = "b", .reader = &reversed};
    bool taken = list_entries(&a, key) == SF_OK && list_entries(&b, key) == SF_OK;
    for (size_t i = 0; taken && i < a.count; i++) {
        const char *path = a.entries[i].path;
        REQUIRE(find_path(&a, path) == &a.entries[i] && !differ(&a, &a, path));
        REQUIRE(!find_path(&b, path) || differ(&a, &b, path) == differ(&b, &a, path));
    }
    close_side(&a);
    close_side(&b);
    return taken;
}

bool fuzz(struct sf_decoder in)
{
    static struct rank ranks[RANKS];
    uint8_t flags = next_byte(&in);
    struct sf_decoder tensors[RANKS];
    for (size_t i = 0; i < RANKS; i++)
        tensors[i] = next_part(&in);
    char *values = text_of(next_part(&in));
    for (size_t i = 0; i < RANKS; i++)
        read_tensors(tensors[i], values, &ranks[i]);
    add_file(&ranks[0], next_part(&in));
    add_file(&ranks[0], next_part(&in));
    char *key = text_of(in);
    struct sf_reader reader = {{&ranks[0], &ranks[1]}, {.ranks = flags & ONE_RANK ? 1 : RANKS}};
    bool taken = flags & COMPARED ? is_compared(&reader, key) : is_exported(&reader, key, flags);
    free(values);
    free(key);
    return taken;
}

/* Each rank has half of a matrix, in two boxes of which one is transposed, and a whole vector. */
static void add_snapshot(uint8_t flags, const char *values, const char *plan, const char *key)
{
    struct sf_encoder seed = {0};
    sf_put_bytes(&seed, &flags, 1);
    for (int rank = 0; rank < RANKS; rank++) {
        uint8_t row = (uint8_t)(2 * rank);
        uint8_t first[] = {0, 2 | SHARD | TRAINED, row, 2, 4, row, 2, 4, 0},
                second[] = {2, 2 | SHARD | STRIDED, row, 2, 1, 4, row, 2, 2, 4, 2},
                vector[] = {5, 1, 9, 2};
        sf_put_bytes(&seed, first, sizeof first);
        sf_put_bytes(&seed, second, sizeof second);
        sf_put_bytes(&seed, vector, sizeof vector);
        end_part(&seed);
    }
    sf_put_format(&seed, "%s" PART_MARK "%s" PART_MARK "{\"dtype\": \"float32\"}" PART_MARK "%s",
                  values, plan, key);
    add_seed(&seed);
}

#define STATE(state) "{\"stillframe\":1,\"state\":" state
#define MODEL                                                                                      \
    STATE("{\"model\":{\"$ordered\":{\"w\":{\"$boxes\":0,\"count\":2},\"b\":{\"$tensor\":2}}}}")
#define RECORD(rest)                                                                               \
    ",\"pretrained\":[{\"path\":\"model\",\"key\":\"model\",\"prefix\":\"\","                      \
    "\"files\":{\"config.json\":4}," rest "}]"

void make_seeds(void)
{
    static const char plan[] =
        "{\"weights\":{\"model\":{\"c\":\"b\",\"t\":{\"shape\":[4,1,3],\"pieces\":["
        "{\"from\":\"w\",\"start\":[0,0],\"axes\":[1,-1,0],\"size\":[4,1,1],\"at\":[0,0,0]},"
        "{\"from\":\"w\",\"start\":[1,0],\"axes\":[1,-1,0],\"size\":[4,1,2],\"at\":[0,0,1]}]}}},"
        "\"left_out\":[\"x\"]}";
    static const char others[] = STATE(
        "{\"o\":{\"$dict\":[[{\"$enum\":\"E\",\"name\":\"n\"},{\"$tuple\":[{\"$array\":2},1]}],"
        "[0,{\"$tensors\":2,\"keys\":[\"module.a\"],\"inner\":[\"_orig_mod.m\"]}]]},"
        "\"r\":{\"$bytes_row\":2},\"n\":{\"$number\":2},"
        "\"s\":{\"$set\":[1,-0.0]},\"q\":{\"$composite\":\"sparse_coo\",\"parts\":[]}}}");
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = (uint8_t)(i % 61);
    add_snapshot(TO_FOLDER | CONVERTED | IN_SHARDS,
                 MODEL RECORD("\"plan\":3,\"float32\":{\"bfloat16\":[\"*b\"]}") "}", plan, "");
    add_snapshot(
        TO_FOLDER,
        MODEL RECORD("\"stem\":\"a/model\"") ",\"safetensors\":{\"metadata\":[[\"k\",\"v\"]]}}", "",
        "model");
    add_snapshot(0, others, "", "o");
    add_snapshot(0, "a C program's", "", "model/_orig_mod.bias");
    add_snapshot(COMPARED, MODEL "}", "", "model");
    add_snapshot(COMPARED | ONE_RANK, others, "", "");
    add_snapshot(COMPARED, "a C program's", "", "");
    struct sf_encoder seed = {0};
    sf_put_format(&seed, "%c" PART_MARK PART_MARK "%s", CONVERTED,
                  STATE("{}") RECORD("\"plan\":0") "}");
    add_bad_seed(&seed);
}
