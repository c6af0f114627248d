/* Other people's memory, made reachable for controllers. The contract is in block/spdk_module.h. */
#pragma once

#include <stddef.h>
#include <stdint.h>

int sf_spdk_register(uint8_t *data, size_t size);
int sf_spdk_check_mapping(const uint8_t *data);
void sf_spdk_withdraw(uint8_t *data, size_t size);
