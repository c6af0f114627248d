/* The table of dtypes. */
#include "safetensors/dtypes.h"

#include "base/util.h"

static const struct sf_dtype dtypes[] = {
    {"BOOL", "bool", 1, 1},
    {"U8", "uint8", 1, 1},
    {"I8", "int8", 1, 1},
    {"U16", "uint16", 2, 1},
    {"I16", "int16", 2, 1},
    {"U32", "uint32", 4, 1},
    {"I32", "int32", 4, 1},
    {"U64", "uint64", 8, 1},
    {"I64", "int64", 8, 1},
    {"F4", "float4_e2m1fn_x2", 1, 2},
    {"F8_E4M3", "float8_e4m3fn", 1, 1},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz", 1, 1},
    {"F8_E5M2", "float8_e5m2", 1, 1},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz", 1, 1},
    {"F8_E8M0", "float8_e8m0fnu", 1, 1},
    {"F16", "float16", 2, 1},
    {"BF16", "bfloat16", 2, 1},
    {"F32", "float32", 4, 1},
    {"F64", "float64", 8, 1},
    {"C64", "complex64", 8, 1},
};

const struct sf_dtype *sf_dtype_by_code(const char *code)
{
    for (size_t i = 0; i < SF_COUNT(dtypes); i++)
        if (strcmp(code, dtypes[i].code) == 0)
            return &dtypes[i];
    return NULL;
}

const struct sf_dtype *sf_dtype_of(const struct sf_tensor *tensor)
{
    for (size_t i = 0; i < SF_COUNT(dtypes); i++)
        if (strcmp(tensor->dtype, dtypes[i].name) == 0 &&
            tensor->item_bytes == dtypes[i].item_bytes)
            return &dtypes[i];
    return NULL;
}
