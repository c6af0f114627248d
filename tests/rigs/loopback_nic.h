/* A stand-in RDMA module for one machine: NIC loop0 has 127.0.0.1, and loop1 has ::1. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The module exports one of these as `loopback_nic`. */
struct loopback_nic {
    atomic_long refuse_dma_buf, refuse_peermem, refuse_bytes_over, dma_bufs;
    atomic_long gpu_fails;         /* 1: transfers of GPU memory fail; 2: they move a wrong bit */
    atomic_long corrupt_countdown; /* the transfer that takes it to 0 gets a flipped bit */
    atomic_long dead[2], delay_us[2], moved_bytes[2];
    atomic_long registrations, live_registrations, live_pairs;
    /* Or NULL. It sees the bytes of each transfer, as someone on the wire would. */
    void (*_Atomic tap)(bool write, const uint8_t *data, size_t size);
};
