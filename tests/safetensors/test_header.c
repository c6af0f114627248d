#include "safetensors/header.h"
#include "store/tensor.h"
#include "support/fixture.h"

#include <endian.h>

#define TENSOR(name, dtype, shape, begin, end)                                                     \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" #begin        \
    "," #end "]}"

/* In memory of just that size, so that the sanitizer sees a read past it. */
static uint8_t *make_file(const char *json, size_t data_bytes, size_t *size)
{
    size_t length = strlen(json);
    uint64_t prefix = htole64(length);
    uint8_t *file = calloc(1, *size = sizeof prefix + length + data_bytes);
    REQUIRE(file);
    mempcpy(mempcpy(file, &prefix, sizeof prefix), json, length);
    return file;
}

static void require_refusal(const char *json, size_t data_bytes, const char *words)
{
    size_t size;
    uint8_t *file = make_file(json, data_bytes, &size);
    struct sf_header header;
    REQUIRE(sf_header_parse(file, size, &header) != SF_OK);
    if (!strstr(sf_error_message(), words))
        fail_msg("expected \"%s\" in: %s", words, sf_error_message());
    sf_header_free(&header);
    free(file);
}

TEST(each_fault_is_refused_with_its_cause)
{
    static const struct {
        const char *json;
        size_t data_bytes;
        const char *words;
    } cases[] = {
        {"", 0, "not valid JSON"},
        {"[]", 0, "not a JSON object"},
        {"{} x", 0, "not valid JSON"},
        {"{\"\xff\":1}", 0, "not valid JSON"},
        {"{\"a\":1}", 0, "\"a\": it has no dtype"},
        {"{\"__metadata__\":[]}", 0, "is not an object"},
        {"{\"__metadata__\":{\"n\":1}}", 0, "\"n\" in its __metadata__ is not a string"},
        {"{" TENSOR("a", "U8", "1", 0, 1) "," TENSOR("a", "U8", "1", 1, 2) "}", 2, "duplicate"},
        {"{" TENSOR("a", "U8", "2", 0, 2) "," TENSOR("b", "U8", "2", 1, 3) "}", 3, "overlap"},
        {"{" TENSOR("a", "U8", "2", 0, 2) "," TENSOR("b", "U8", "2", 0, 2) "}", 2, "overlap"},
        {"{" TENSOR("a", "U8", "1", 0, 1) "," TENSOR("b", "U8", "1", 3, 4) "}", 4, "hole of 2"},
        {"{" TENSOR("a", "U8", "1", 1, 2) "}", 2, "hole of 1"},
        {"{" TENSOR("a", "U8", "1", 0, 1) "}", 4, "last 3 bytes"},
        {"{" TENSOR("a", "F32", "2", 0, 8) "}", 7, "cut short"},
        {"{" TENSOR("a", "F32", "2", 0, 4) "}", 4, "needs 8 bytes"},
        {"{" TENSOR("a", "U8", "1", 1, 0) "}", 1, "needs 1 bytes"},
        {"{" TENSOR("a", "U8", "1", -1, 0) "}", 1, "two whole numbers"},
        {"{" TENSOR("a", "U8", "1", 0, 18446744073709551617) "}", 1, "too big"},
        {"{" TENSOR("a", "U8", "-1,-1", 0, 1) "}", 1, "whole numbers"},
        {"{" TENSOR("a", "U8", "1.0", 0, 1) "}", 1, "whole numbers"},
        {"{" TENSOR("a", "U8", "4294967296,4294967296", 0, 0) "}", 0, "larger than"},
        {"{" TENSOR("a", "F64", "2305843009213693953", 0, 8) "}", 8, "larger than"},
        {"{" TENSOR("a", "F6_E2M3", "4", 0, 3) "}", 3, "F6_E2M3"},
        {"{" TENSOR("a", "U8\\u0000", "1", 0, 1) "}", 1, "no dtype"},
        {"{" TENSOR("a\\u0000", "U8", "1", 0, 1) "}", 1, "NUL"},
        {"{" TENSOR("a", "F4", "2,3", 0, 3) "}", 3, "whole bytes"},
        {"{" TENSOR("a", "F4", "", 0, 1) "}", 1, "whole bytes"},
    };
    for (size_t i = 0; i < SF_COUNT(cases); i++)
        require_refusal(cases[i].json, cases[i].data_bytes, cases[i].words);
}

static void require_refusal_of_many(const char *start, const char *item, size_t count,
                                    const char *end, const char *words)
{
    char *json = malloc(strlen(start) + count * strlen(item) + strlen(end) + 1);
    REQUIRE(json);
    char *at = stpcpy(json, start);
    for (size_t i = 0; i < count; i++)
        at = stpcpy(at, item);
    stpcpy(at, end);
    require_refusal(json, 1, words);
    free(json);
}

TEST(counts_and_depths_are_bounded)
{
    require_refusal_of_many("{\"a\":", "[", 100000, "", "depth");
    require_refusal_of_many("{\"a\":[", "{},{},{},{},", 1 << 19, "{}]}", "passes the limit");
    require_refusal_of_many("{\"a\":{\"dtype\":\"U8\",\"shape\":[", "1,", SF_MAX_DIMENSIONS,
                            "1],\"data_offsets\":[0,1]}}", "64 dimensions");
    require_refusal_of_many("{\"", "n", SF_MAX_HEADER_NAME_BYTES + 1, "\":{}}", "longer than");
}

static void require_tiled(const struct sf_header *header, const uint8_t *file, size_t size)
{
    const uint8_t *end = file + size;
    for (size_t i = header->tensor_count; i-- > 0;) {
        uint64_t bytes = 0;
        REQUIRE(!sf_tensor_span(&header->tensors[i].tensor, &bytes));
        REQUIRE(bytes <= (size_t)(end - file) && header->tensors[i].tensor.data == end - bytes);
        end -= bytes;
    }
}

TEST(a_mutated_file_is_refused_or_its_tensors_fill_it_exactly)
{
    static const char json[] =
        "{\"__metadata__\":{\"k\":\"v\"}," TENSOR("c", "F4", "2,4", 28, 32) "," TENSOR(
            "a", "F32", "2,3", 0, 24) "," TENSOR("e", "I8", "0,7", 24,
                                                 24) "," TENSOR("b", "I32", "", 24, 28) "}";
    static const char letters[] = "0123456789-,[]{}\"e \\\xff";
    uint64_t seed = 1;
    size_t accepted = 0, total = rounds(5000);
    for (size_t round = 0; round < total; round++) {
        size_t size;
        uint8_t *file = make_file(json, 32, &size);
        for (size_t i = 0; i < round % 3; i++)
            file[next_random(&seed) % size] = (uint8_t)letters[next_random(&seed) % sizeof letters];
        size -= round % 7 == 6 ? next_random(&seed) % size : 0;
        struct sf_header header;
        if (sf_header_parse(file, size, &header) == SF_OK) {
            require_tiled(&header, file, size);
            accepted++;
        }
        sf_header_free(&header);
        free(file);
    }
    REQUIRE(accepted > total / 4 && accepted < total * 3 / 4);
}

MAIN(ENTRY(each_fault_is_refused_with_its_cause), ENTRY(counts_and_depths_are_bounded),
     ENTRY(a_mutated_file_is_refused_or_its_tensors_fill_it_exactly))
