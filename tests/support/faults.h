/* Faults in the real system calls, and a watch on the order in which things become durable. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

enum fault_kind { FAIL_ONCE, FAIL_FROM_THEN_ON, DIE, HANG };

extern struct faults {
    atomic_long countdown; /* the call that takes it to 0 is struck; 0 for none */
    atomic_int kind, number;
    atomic_bool struck;

    atomic_bool no_uring, broken_uring, no_direct_io, no_fallocate, no_exclusive_rename;
    atomic_bool short_transfers;
    atomic_int link_error, rename_error, times_error, seek_error; /* what each fails with, or 0 */
    atomic_bool
        hanging; /* the call that HANG strikes, and all later ones, wait while this is set */
    atomic_int hung_calls;
    atomic_int busy_submits; /* how many more the ring refuses with EAGAIN */

    /* A directory change that a power cut could undo, and the steps taken while there was one. */
    atomic_bool directory_dirty, data_dirty;
    atomic_int unsafe_steps, kind_being_removed;

    atomic_int idle_cores; /* unless 0, each sample of the CPUs is a second on, with so many idle */

    atomic_int listings, directory_syncs, data_syncs;
    atomic_ulong read_bytes; /* by pread() */
    atomic_int requests;     /* on the control connections of this process's servers */
    atomic_int long_writes, long_writes_off_grain; /* by pwrite(), of over 2 MiB */
} faults;

void faults_reset(void);
void faults_arm(long call, enum fault_kind kind, int error_number);
