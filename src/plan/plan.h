/*
 * The plan says where each byte of a state goes. Overlapping tensors merge into buffers, buffers
 * are cut into chunks of 1 MiB, and chunks are packed into blocks. A block takes one slot of
 * staging memory, and one write.
 *
 * A plan never changes once it is built, so several snapshots and threads can use it at once.
 */
#pragma once

#include "plan/tensor_set.h"

struct sf_block_layout {
    int device;
    bool stable; /* may stay in its tensors until the fence */
    size_t first_chunk, end_chunk;
    uint64_t offset; /* in the segment */
    size_t size;     /* 0 for host chunks that another rank stores, which are only digested */
};

struct sf_buffer {
    const uint8_t *start;
    uint64_t size;
    uint64_t mask;     /* as in base/finite.h; 0 unless it is checked for non-finite values */
    uint64_t identity; /* a hash of its name, its size and its box */
    int device;
    bool stable;
    bool replicable; /* trained, and large enough to be compared between ranks */
    bool replicated; /* the same on the ranks of `group`, so each of them stores a slice */
    uint8_t group;
    uint32_t first_tensor, number;
};

/* The fields of a caller's tensor that the manifest does not keep. */
struct sf_given_tensor {
    const void *data;
    uint32_t flags;
};

/* Where a chunk lies in the program's memory. */
struct sf_source {
    const uint8_t *data;
    uint32_t buffer;
};

/* Ranks that keep one copy of some buffers between them. */
struct sf_sharers {
    uint32_t writers[SF_MAX_PEERS]; /* each stores a slice; this rank need not be one */
    uint32_t writer_count;
    uint32_t next; /* the one after this rank, in a ring of all of them */
};

/* A rank is in a group for each way that its tensors are spread over a mesh. */
enum { SF_MAX_REPLICA_GROUPS = 16 };

/* Ranks that hold the same bytes in some buffers, as those of DDP or the replicas of HSDP do. */
struct sf_replica_group {
    struct sf_tensor_set same; /* the buffers' identities */
    struct sf_sharers in_job, on_machine;
    bool on_every_machine;
};

struct sf_planning {
    const struct sf_tensor_set *unstable; /* or NULL */
    const struct sf_replica_group *groups;
    size_t group_count;
    uint64_t edition; /* changes whenever that set or the groups do */
    uint64_t staging_limit;
    size_t slot_bytes; /* or 0 to choose */
    uint32_t rank;
    bool by_machine; /* only the ranks of one machine share a copy */
    bool allow_non_finite;
};

struct sf_plan {
    /*
     * It lacks what differs between snapshots: digests, values, and the segments' id. Segment 0 is
     * this rank's data, and the others are the manifests of the ranks that store the rest.
     */
    struct sf_manifest manifest;
    struct sf_given_tensor *given;  /* of each tensor */
    struct sf_buffer *buffers;      /* the host's, then each device's with the stable ones last */
    struct sf_source *sources;      /* of each chunk */
    struct sf_block_layout *blocks; /* in the buffers' order */
    size_t block_count, slot_count, slot_bytes;
    struct sf_sharers sharers[SF_MAX_REPLICA_GROUPS]; /* of each group */
    size_t group_count;
    bool by_machine;
    uint64_t edition, state_bytes, own_bytes, data_bytes;
    uint64_t unique_bytes; /* of this rank's image, those that another machine may lack */
    atomic_uint references;
};

/* Copies all that it needs of `state`, except the tensors' memory. The caller releases the plan. */
sf_status sf_plan_build(const struct sf_state *state, const struct sf_planning *planning,
                        const struct sf_plan **plan);

/* Any thread may call these. The last release frees the plan, and releasing NULL does nothing. */
const struct sf_plan *sf_plan_retain(const struct sf_plan *plan);
void sf_plan_release(const struct sf_plan *plan);

/* Whether sf_plan_build() would make this very plan again. */
bool sf_plan_fits(const struct sf_plan *plan, const struct sf_state *state,
                  const struct sf_planning *planning);

/* The last part of building: gives each chunk its segment and offset, and makes the blocks. */
sf_status sf_plan_lay_out(struct sf_plan *plan, uint32_t rank);

/* The size of this rank's data segment, if the blocks are written as they are. */
uint64_t sf_plan_segment_bytes(const struct sf_plan *plan);

/* A hash of where a shard lies in its tensor, and of that one's shape. 0 for a whole tensor. */
uint64_t sf_hash_box(const struct sf_tensor *tensor);

static inline uint64_t sf_mix(uint64_t sum, uint64_t first, uint64_t second)
{
    uint64_t words[] = {sum, first, second};
    return sf_digest_of(words, sizeof words).low;
}

static inline const char *sf_buffer_name(const struct sf_plan *plan, const struct sf_buffer *buffer)
{
    return plan->manifest.tensors[buffer->first_tensor].tensor.name;
}

static inline size_t sf_buffer_chunks(const struct sf_buffer *buffer)
{
    return sf_divide_up(buffer->size, SF_CHUNK_BYTES);
}

/*
 * The buffer whose first tensor this is, or NULL. Walking the tensors so visits the buffers in an
 * order that is the same on all ranks.
 */
static inline const struct sf_buffer *sf_buffer_led_by(const struct sf_plan *plan, size_t tensor)
{
    const struct sf_buffer *buffer = &plan->buffers[plan->manifest.tensors[tensor].buffer];
    return buffer->first_tensor == tensor ? buffer : NULL;
}

/* A chunk's offset is a multiple of this, since the GPU copies aligned chunks faster. */
static inline uint64_t sf_chunk_alignment(size_t size)
{
    return size < SF_IO_ALIGN ? 16 : 256;
}

/* Where a chunk lies within its block. */
static inline size_t sf_offset_in(const struct sf_plan *plan, const struct sf_block_layout *block,
                                  size_t chunk)
{
    return plan->manifest.chunks[chunk].offset - block->offset;
}
