/* Renames, cuts and joins a model's tensors into those that save_pretrained() would write. */
#pragma once

#include "safetensors/pretrained.h"
#include "safetensors/wholes.h"

/*
 * Puts the planned tensors in the place of `wholes`' own, in the order of their files, and gives
 * each its stem. With no plan they stay as they are.
 */
sf_status sf_arrange(sf_reader *reader, const struct sf_pretrained *model,
                     struct sf_wholes *wholes);
