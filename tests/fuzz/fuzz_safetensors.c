/*
 * The parts are an index, and the headers of its shards `a` and `b`. A header is followed by a
 * zero byte and its tensors, and gets its length here. With no index, the rest is one bare file.
 */
#include "fuzz/fuzz.h"
#include "safetensors/input.h"
#include "store/tensor.h"
#include "support/wrap.h"

#include <errno.h>
#include <unistd.h>

#define FOLDER "model/"
#define INDEX "index.json"

static const char *const names[] = {INDEX, "a", "b"};
static int files[] = {-1, -1, -1};

WRAP(int, open, const char *path, int flags)
{
    (void)flags;
    REQUIRE(strncmp(path, FOLDER, strlen(FOLDER)) == 0);
    for (const char *at = path; (at = strstr(at, "/..")); at++)
        REQUIRE(at[3] != '/' && at[3] != '\0');
    for (size_t i = 0; i < SF_COUNT(names); i++)
        if (strcmp(path + strlen(FOLDER), names[i]) == 0)
            return dup(files[i]);
    errno = ENOENT;
    return -1;
}

/* The tensors tile the end of the file, and each can be saved as it is described. */
static uint64_t require_sound(const struct sf_header *header, const uint8_t *file, size_t size)
{
    struct sf_decoder in = {.at = file, .left = size};
    const uint8_t *data = file + SF_HEADER_PREFIX_BYTES + sf_get_u64(&in), *at = data;
    for (size_t i = 0; i < header->tensor_count; i++) {
        const struct sf_tensor *tensor = &header->tensors[i].tensor;
        OK(sf_check_state(&(struct sf_state){.tensors = tensor, .tensor_count = 1}));
        uint64_t bytes = tensor->item_bytes;
        for (uint32_t j = 0; j < tensor->dimensions; j++)
            REQUIRE(!__builtin_mul_overflow(bytes, tensor->shape[j], &bytes));
        REQUIRE(tensor->data == at && bytes <= (uint64_t)(file + size - at));
        at += bytes;
    }
    REQUIRE(at == file + size);
    return (uint64_t)(at - data);
}

static bool is_file(struct sf_decoder in)
{
    struct sf_header header;
    uint8_t *file = copy_of(in);
    bool taken = sf_header_parse(file, in.left, &header) == SF_OK;
    if (taken)
        require_sound(&header, file, in.left);
    sf_header_free(&header);
    free(file);
    return taken;
}

static void put_file(struct sf_decoder part, struct sf_encoder *out)
{
    size_t length = strnlen((const char *)part.at, part.left), used = sf_min(length + 1, part.left);
    sf_put_u64(out, length);
    sf_put_bytes(out, part.at, length);
    sf_put_bytes(out, part.at + used, part.left - used);
}

bool fuzz(struct sf_decoder in)
{
    struct sf_decoder index = next_part(&in);
    if (index.left == 0)
        return is_file(in);
    files[0] = fill_memfd(files[0], index);
    for (size_t i = 1; i < SF_COUNT(files); i++) {
        struct sf_encoder file = {0};
        put_file(next_part(&in), &file);
        files[i] = fill_memfd(files[i], view_of(&file));
        is_file(view_of(&file));
        free(file.data);
    }
    struct sf_input input;
    bool taken = sf_input_open(FOLDER INDEX, &input) == SF_OK;
    uint64_t bytes = 0;
    for (size_t i = 0; taken && i < input.file_count; i++)
        bytes += require_sound(&input.files[i].header, input.files[i].bytes,
                               (size_t)input.files[i].facts.st_size);
    REQUIRE(!taken || bytes == input.bytes);
    sf_input_close(&input);
    return taken;
}

/* Export writes its header from a whole snapshot, so these are written out. */
void make_seeds(void)
{
    static const char first[] = "{\"w\":{\"dtype\":\"F32\",\"shape\":[2,1],\"data_offsets\":[0,8]},"
                                "\"e\":{\"dtype\":\"BF16\",\"shape\":[0],\"data_offsets\":[8,8]},"
                                "\"__metadata__\":{\"format\":\"pt\"}}\0abcdefgh";
    static const char second[] = "{\"q\":{\"dtype\":\"F4\",\"shape\":[4],\"data_offsets\":[0,2]},"
                                 "\"__metadata__\":{\"format\":\"np\"}}\0ab";
    static const char index[] = "{\"weight_map\":{\"w\":\"a\",\"e\":\"a\",\"q\":\"b\"}}";
    struct sf_encoder seed = {0};
    sf_put_bytes(&seed, index, sizeof index - 1);
    end_part(&seed);
    sf_put_bytes(&seed, first, sizeof first - 1);
    end_part(&seed);
    sf_put_bytes(&seed, second, sizeof second - 1);
    add_seed(&seed);
    end_part(&seed);
    put_file((struct sf_decoder){.at = (const uint8_t *)first, .left = sizeof first - 1}, &seed);
    add_seed(&seed);
}
