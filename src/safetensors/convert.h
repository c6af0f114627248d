/* Converts floating-point items to another width, with PyTorch's rounding. */
#pragma once

#include "safetensors/dtypes.h"

/* Takes bf16, fp16 or fp32, in any of their usual spellings. */
sf_status sf_convert_parse(const char *typed, const struct sf_dtype **dtype);

/* Whether it is float64, float32, float16 or bfloat16. Narrower floats belong with their scales. */
bool sf_is_convertible(const struct sf_dtype *dtype);

/* Neither side need be aligned. Returns false if a finite item has become infinite. */
bool sf_convert(const struct sf_dtype *from, const struct sf_dtype *to, const uint8_t *items,
                uint8_t *converted, size_t count);
