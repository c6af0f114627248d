/*
 * Times the codec, or plain zstd, on a file of tensors, for codec.py. Each tensor is a u64 size and
 * its bytes, and is cut into chunks as a snapshot would cut it.
 *
 *   codec_driver FILE DTYPE ROUNDS [ZSTD_LEVEL]
 *
 * Prints a line for each round: the bytes stored, and the CPU seconds to pack and to unpack.
 */
#include "base/codec.h"
#include "base/memory.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <zstd.h>

struct chunk {
    size_t offset, size, packed_bytes;
};

static struct sf_codec *codec; /* NULL for plain zstd */
static enum sf_packing packing;
static int level;
static ZSTD_CCtx *compressor;
static ZSTD_DCtx *decompressor;

static struct chunk *chunks;
static size_t chunk_count, chunk_capacity;

static void require(bool condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "codec_driver: cannot %s\n", what);
    exit(1);
}

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Of the kind that staging memory is. */
static uint8_t *map(size_t size)
{
    uint8_t *memory;
    require(sf_memory_map(sf_align_up(size, SF_HUGE_PAGE_BYTES), &memory) == SF_OK, "map memory");
    return memory;
}

/* Returns the tensors' total size. */
static size_t read_tensors(FILE *file, uint8_t *data)
{
    size_t total = 0;
    for (uint64_t size; fread(&size, sizeof size, 1, file) == 1; total += size) {
        require(fread(data + total, 1, size, file) == size, "read a whole tensor");
        for (size_t at = 0; at < size; at += SF_MIB) {
            require(sf_grow(&chunks, chunk_count, &chunk_capacity, sizeof *chunks) == SF_OK,
                    "list the chunks");
            chunks[chunk_count++] = (struct chunk){total + at, sf_min(SF_MIB, size - at), 0};
        }
    }
    return total;
}

static size_t pack(const uint8_t *data, size_t size, uint8_t *out)
{
    if (codec)
        return sf_codec_pack(codec, packing, data, size, out);
    size_t packed_bytes = ZSTD_compressCCtx(compressor, out, size, data, size, level);
    return ZSTD_isError(packed_bytes) ? 0 : packed_bytes;
}

static bool unpack(const uint8_t *packed, size_t packed_bytes, uint8_t *out, size_t size)
{
    if (codec)
        return sf_codec_intact(packed, packed_bytes) &&
               sf_codec_unpack(codec, packed, packed_bytes, out, size);
    return ZSTD_decompressDCtx(decompressor, out, size, packed, packed_bytes) == size;
}

static void run_round(const uint8_t *data, size_t total, uint8_t *packed, uint8_t *back)
{
    size_t stored = 0;
    memset(back, 0xa5, total);
    double start = cpu_seconds();
    for (struct chunk *chunk = chunks; chunk < chunks + chunk_count; chunk++) {
        chunk->packed_bytes = pack(data + chunk->offset, chunk->size, packed + chunk->offset);
        stored += chunk->packed_bytes ? chunk->packed_bytes : chunk->size;
    }
    double middle = cpu_seconds();
    for (struct chunk *chunk = chunks; chunk < chunks + chunk_count; chunk++) {
        uint8_t *out = back + chunk->offset;
        if (chunk->packed_bytes)
            require(unpack(packed + chunk->offset, chunk->packed_bytes, out, chunk->size),
                    "unpack");
        else
            memcpy(out, data + chunk->offset, chunk->size);
    }
    double end = cpu_seconds();
    require(memcmp(data, back, total) == 0, "get the same bytes back");
    printf("%zu %f %f\n", stored, middle - start, end - middle);
}

int main(int count, char **arguments)
{
    uint64_t rounds = 0, zstd_level = 0;
    require(count >= 4 && sf_parse_number(arguments[3], 1, 1000, &rounds) &&
                (count == 4 || sf_parse_number(arguments[4], 1, 22, &zstd_level)),
            "run without FILE DTYPE ROUNDS [ZSTD_LEVEL]");
    packing = sf_packing_for(arguments[2]);
    level = (int)zstd_level;
    compressor = ZSTD_createCCtx();
    decompressor = ZSTD_createDCtx();
    require(compressor && decompressor && (level || sf_codec_open(&codec) == SF_OK), "start");

    FILE *file = fopen(arguments[1], "rb");
    struct stat status;
    require(file && fstat(fileno(file), &status) == 0, "open the file");
    uint8_t *data = map((size_t)status.st_size);
    size_t total = read_tensors(file, data);
    fclose(file);
    uint8_t *packed = map(total), *back = map(total);
    while (rounds--)
        run_round(data, total, packed, back);
    return 0;
}
