/* Holds open the segments that the reader would open only for the length of a read. */
#include "safetensors/pinning.h"

#include "base/system.h"
#include "restore/reader.h"

#include <sys/resource.h>

/* An open segment may take several descriptors, and a server bounds them for each client. */
enum { MAX_SEGMENTS = 2048, FILES_PER_SEGMENT = 4 };

sf_status sf_pin_parts(sf_reader *reader)
{
    struct sf_volume *volume = reader->selection->catalog.volume;
    uint64_t room = sf_min(MAX_SEGMENTS, sf_raise_limit(RLIMIT_NOFILE) / FILES_PER_SEGMENT);
    for (uint32_t rank = 1; rank < reader->info.ranks && !volume->in_bucket; rank++) {
        const struct sf_contents *contents;
        SF_TRY(sf_reader_rank_contents(reader, rank, &contents));
        struct sf_part *part = &reader->others[rank]->part;
        if (part->manifest.segment_count > room)
            break;
        room -= part->manifest.segment_count;
        /* The read that needs them will meet the same failure, and explain it. */
        if (sf_part_open_segments(volume, part) != SF_OK)
            sf_part_close_segments(part);
    }
    return SF_OK;
}

bool sf_was_pruned(sf_reader *reader)
{
    return sf_catalog_was_pruned(&reader->selection->catalog, reader->selection->listed->id);
}
