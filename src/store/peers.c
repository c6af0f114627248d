/* Follows a manifest's pointers into other ranks' manifests. */
#include "store/peers.h"

#include "store/pairing.h"
#include "volume/record.h"

/* The segments of the result, and each chunk's number among them. */
struct resolution {
    struct sf_manifest *manifest;
    struct sf_buffer_keys keys;
    struct sf_name *segments;
    size_t count, capacity;
    uint32_t *chunk_segments;
};

static sf_status add_segment(struct resolution *self, const struct sf_name *name, uint32_t *number)
{
    if (self->count == SF_MAX_SEGMENTS)
        return sf_fail(SF_DAMAGED, "its manifests name over %d segments", SF_MAX_SEGMENTS);
    SF_TRY(sf_grow(&self->segments, self->count, &self->capacity, sizeof *name));
    *number = (uint32_t)self->count;
    self->segments[self->count++] = *name;
    return SF_OK;
}

static bool is_same_chunk(const struct sf_manifest *peer, size_t theirs,
                          const struct sf_chunk *ours)
{
    const struct sf_chunk *chunk = &peer->chunks[theirs];
    return peer->segments[peer->chunk_segments[theirs]].kind == SF_KIND_DATA &&
           sf_digest_equal(chunk->digest, ours->digest) &&
           (chunk->codec != SF_CODEC_NONE || chunk->stored_bytes == ours->stored_bytes);
}

/* `numbers` has a zero for each of the peer's segments, and gets one more than its new number. */
static sf_status take_chunks(struct resolution *self, size_t link, const struct sf_manifest *peer,
                             const uint32_t *partners, uint32_t *numbers)
{
    struct sf_manifest *manifest = self->manifest;
    for (size_t i = 0; i < manifest->chunk_count; i++) {
        if (manifest->chunk_segments[i] != link)
            continue;
        if (partners[i] == SF_NO_PARTNER || !is_same_chunk(peer, partners[i], &manifest->chunks[i]))
            return sf_fail(SF_DAMAGED, "%s lacks a chunk that its rank was to store",
                           sf_name_format(&manifest->segments[link]).text);
        uint32_t segment = peer->chunk_segments[partners[i]];
        if (numbers[segment] == 0) {
            SF_TRY(add_segment(self, &peer->segments[segment], &numbers[segment]));
            numbers[segment]++;
        }
        self->chunk_segments[i] = numbers[segment] - 1;
        manifest->chunks[i] = peer->chunks[partners[i]];
    }
    return SF_OK;
}

static sf_status follow_link(struct resolution *self, struct sf_volume *volume, size_t link)
{
    struct sf_manifest peer;
    struct sf_buffer_keys keys = {0};
    uint32_t *partners = NULL, *numbers = NULL;
    size_t bytes;
    sf_status status =
        sf_manifest_read(volume, &self->manifest->segments[link], NULL, &peer, &bytes);
    if (status == SF_OK)
        status = sf_buffer_keys_of(&peer, &keys);
    if (status == SF_OK)
        status = sf_pair_chunks(&self->keys, &keys, &partners);
    if (status == SF_OK)
        status = (numbers = sf_allocate(peer.segment_count, sizeof *numbers))
                     ? take_chunks(self, link, &peer, partners, numbers)
                     : sf_fail_memory();
    free(numbers);
    free(partners);
    free(keys.all);
    sf_manifest_free(&peer);
    return status;
}

static sf_status resolve(struct resolution *self, struct sf_volume *volume, size_t data_count)
{
    struct sf_manifest *manifest = self->manifest;
    SF_TRY(sf_buffer_keys_of(manifest, &self->keys));
    self->chunk_segments =
        sf_duplicate(manifest->chunk_segments, manifest->chunk_count, sizeof(uint32_t));
    SF_CHECK_MEMORY(self->chunk_segments);
    uint32_t number;
    for (size_t i = 0; i < manifest->segment_count; i++)
        SF_TRY(i < data_count ? add_segment(self, &manifest->segments[i], &number)
                              : follow_link(self, volume, i));
    return SF_OK;
}

static sf_status follow_links(struct sf_volume *volume, struct sf_manifest *manifest)
{
    size_t data_count = sf_manifest_data_segments(manifest);
    if (data_count == manifest->segment_count)
        return SF_OK;
    struct resolution self = {.manifest = manifest};
    sf_status status = resolve(&self, volume, data_count);
    free(self.keys.all);
    if (status != SF_OK) {
        free(self.segments);
        free(self.chunk_segments);
        return status;
    }
    free(manifest->segments);
    free(manifest->chunk_segments);
    manifest->segments = self.segments;
    manifest->segment_count = self.count;
    manifest->chunk_segments = self.chunk_segments;
    return SF_OK;
}

/* A reader opens each, and bounds what it allocates by the sum of their sizes. */
static sf_status check_named_once(const struct sf_manifest *manifest)
{
    struct sf_name *names =
        sf_duplicate(manifest->segments, manifest->segment_count, sizeof *names);
    SF_CHECK_MEMORY(names);
    sf_sort(names, manifest->segment_count, sizeof *names, sf_name_order);
    sf_status status = SF_OK;
    for (size_t i = 1; status == SF_OK && i < manifest->segment_count; i++)
        if (sf_name_order(&names[i - 1], &names[i]) == 0)
            status =
                sf_fail(SF_DAMAGED, "its manifests name %s twice", sf_name_format(&names[i]).text);
    free(names);
    return status;
}

sf_status sf_resolve_peers(struct sf_volume *volume, struct sf_manifest *manifest)
{
    SF_TRY(follow_links(volume, manifest));
    return check_named_once(manifest);
}
