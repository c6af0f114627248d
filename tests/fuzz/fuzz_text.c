/* What people type, and names. The first byte picks the parser. A location is never opened. */
#include "base/environment.h"
#include "fuzz/fuzz.h"
#include "safetensors/convert.h"
#include "server/tenants.h"
#include "store/name.h"
#include "support/wrap.h"
#include "volume/directory/typed.h"
#include "volume/mirror/mirror.h"
#include "volume/remote/settings.h"

#include <inttypes.h>
#include <math.h>

static bool is_run(const char *run)
{
    char directory[SF_MAX_RUN_BYTES + 1], back[SF_MAX_RUN_BYTES + 1];
    if (sf_run_of_directory(run, back))
        REQUIRE(sf_check_run(back, directory) == SF_OK && strcmp(directory, run) == 0);
    if (sf_check_run(run, directory) != SF_OK)
        return false;
    REQUIRE(*directory && *directory != '.' && !strchr(directory, '/'));
    REQUIRE(sf_run_of_directory(directory, back) && strcmp(back, run) == 0);
    return true;
}

static bool is_server(const char *location)
{
    struct sf_remote_settings first, second;
    if (!sf_is_remote(location) ||
        sf_remote_settings_read(location, SF_TRANSPORT_TCP, &first) != SF_OK)
        return false;
    char again[2 * SF_HOST_BYTES + SF_MAX_RUN_BYTES];
    snprintf(again, sizeof again, "sf://[%.240s]:%u/%s", first.host.name, first.host.port,
             first.run);
    OK(sf_remote_settings_read(again, SF_TRANSPORT_TCP, &second));
    REQUIRE(strncmp(first.host.name, second.host.name, 240) == 0 &&
            first.host.port == second.host.port);
    REQUIRE(is_run(first.run) && strcmp(first.run, second.run) == 0);
    return true;
}

static bool is_location(const char *location)
{
    if (!sf_is_mirror(location))
        return is_server(location);
    struct sf_locations first, second = {0};
    bool taken = sf_locations_parse(location, &first) == SF_OK;
    char *joined = taken ? sf_locations_join((const char *const *)first.all, first.count) : NULL;
    if (taken) {
        OK(sf_locations_parse(joined, &second));
        REQUIRE(first.count > 0 && first.count == second.count);
    }
    for (size_t i = 0; i < second.count; i++) {
        REQUIRE(*first.all[i] && strcmp(first.all[i], second.all[i]) == 0);
        is_server(first.all[i]);
    }
    free(joined);
    sf_locations_free(&first);
    sf_locations_free(&second);
    return taken;
}

static bool is_address(const char *text)
{
    union sf_address first, second;
    struct sf_host host;
    if (!sf_address_parse(text, 7, &first))
        return false;
    struct sf_short_text shown = sf_address_text(&first);
    OK(sf_host_parse(shown.text, strlen(shown.text), &host));
    REQUIRE(sf_address_parse(host.name, host.port, &second) && host.port == 7);
    REQUIRE(sf_address_matches(&first, &second, NULL));
    return true;
}

static void require_sound(const struct sf_key *key)
{
    OK(sf_check_tenant(key->tenant));
    REQUIRE(!key->keyless && strlen(key->identity) == strlen(key->tenant) + 17);
}

static bool is_key(const char *text)
{
    struct sf_key key;
    /* setenv() keeps every value for ever. */
    char *variable = sf_join("STILLFRAME_KEY=", text, "");
    REQUIRE(putenv(variable) == 0);
    /* A blank variable counts as unset. */
    bool taken = *sf_variable("STILLFRAME_KEY").text && sf_key_from_environment(&key) == SF_OK;
    REQUIRE(unsetenv("STILLFRAME_KEY") == 0);
    free(variable);
    if (taken)
        require_sound(&key);
    return taken;
}

static bool is_keys_file(const char *text)
{
    static int fd = -1;
    fd = fill_memfd(fd, (struct sf_decoder){.at = (const uint8_t *)text, .left = strlen(text)});
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    struct sf_tenants tenants = {0};
    bool taken = sf_tenants_load(&tenants, path) == SF_OK;
    for (size_t i = 0; taken && i < tenants.credential_count; i++) {
        const struct sf_credential *credential = &tenants.credentials[i];
        require_sound(&credential->key);
        REQUIRE(strcmp(credential->key.tenant, credential->tenant->name) == 0);
        REQUIRE(sf_tenants_find(&tenants, credential->key.identity,
                                strlen(credential->key.identity)) == &credential->key);
    }
    sf_tenants_free(&tenants);
    return taken;
}

static bool is_size(const char *text)
{
    uint64_t bytes, again;
    if (sf_parse_number(text, 0, INT64_MAX / 10, &again) && strlen(text) < 19)
        REQUIRE(sf_parse_bytes(text, &bytes) && bytes == again);
    if (!sf_parse_bytes(text, &bytes))
        return false;
    REQUIRE(bytes <= INT64_MAX);
    /* A size that a message shows can be typed back. */
    if (bytes < UINT64_C(999000000000000000)) {
        REQUIRE(sf_parse_bytes(sf_format_bytes(bytes).text, &again));
        REQUIRE(sf_max(bytes, again) - sf_min(bytes, again) <= bytes / 19);
    }
    return true;
}

static bool is_duration(const char *text)
{
    double seconds, twice;
    if (!sf_parse_duration(text, &seconds))
        return false;
    REQUIRE(isfinite(seconds) && seconds >= 0);
    /* Times with units add up, but 1:30:00 stands alone. */
    if (strchr(text, ':'))
        return true;
    char *doubled = sf_join(text, " ", text);
    REQUIRE(sf_parse_duration(doubled, &twice));
    REQUIRE(fabs(twice - 2 * seconds) <= seconds / 1e9);
    free(doubled);
    return true;
}

static bool is_name(const char *text)
{
    struct sf_name name;
    bool stripe_of_data = sf_name_is(text, SF_KIND_DATA);
    if (!sf_name_parse(text, &name))
        return stripe_of_data || sf_is_label(text);
    REQUIRE(sf_is_plain_name(text) && name.id.step >= 0 && sf_name_is(text, name.kind));
    REQUIRE(strcmp(sf_name_format(&name).text, text) == 0);
    return true;
}

/* Some names are excused if they exist. */
WRAP(int, access, const char *path, int mode)
{
    (void)mode;
    return strlen(path) % 2 == 0 ? 0 : -1;
}

static bool is_path(const char *text)
{
    if (sf_check_typed_file(text) != SF_OK)
        return false;
    REQUIRE(!sf_is_address(text) && !strpbrk(text, "\r\n"));
    return true;
}

static bool is_dtype(const char *text)
{
    const struct sf_dtype *dtype;
    if (sf_convert_parse(text, &dtype) != SF_OK)
        return false;
    REQUIRE(sf_is_convertible(dtype));
    return true;
}

#define HEX "000102030405060708090a0b0c0d0e0f"

static const struct {
    bool (*parse)(const char *text);
    const char *seeds[4];
} parsers[] = {
    {is_location, {"mirror:/a, /b\\,c,sf://h/r", "sf://a,[::1]:7/p/run/", "sf://h:1/r"}},
    {is_run, {"project/.run%1"}},
    {is_address, {"192.0.2.1", "2001:db8::ffff:192.0.2.1"}},
    {is_key, {"team:" HEX}},
    {is_keys_file, {"\xef\xbb\xbf# keys\na " HEX " quota=1.5G\r\na " HEX "10 read-only\n"}},
    {is_size, {"12", "1.5 GiB", "20kB", "3 bytes"}},
    {is_duration, {"1h 30m", "0.5s", "2 weeks 1ms"}},
    {is_path, {"/a/%C3%A9/s3/file", "/home/CORP$ann/c:d"}},
    {is_dtype, {" torch.bfloat16\n"}},
    {is_name,
     {"step-0000000001.1-1-0000000a.0.1.data_s1", "attempt-1", "label-0000000001",
      "step-0000000001.1-1-0000000a.2.3.untag"}},
};

bool fuzz(struct sf_decoder in)
{
    size_t parser = next_byte(&in) % SF_COUNT(parsers);
    char *text = text_of(in);
    bool taken = parsers[parser].parse(text);
    free(text);
    return taken;
}

static void add_for(size_t parser, const char *text)
{
    struct sf_encoder seed = {0};
    sf_put_bytes(&seed, (uint8_t[]){(uint8_t)parser}, 1);
    sf_put_bytes(&seed, text, strlen(text));
    add_seed(&seed);
}

void make_seeds(void)
{
    REQUIRE(clearenv() == 0);
    for (size_t i = 0; i < SF_COUNT(parsers); i++)
        for (size_t j = 0; j < SF_COUNT(parsers[i].seeds) && parsers[i].seeds[j]; j++)
            add_for(i, parsers[i].seeds[j]);
    for (enum sf_kind kind = SF_KIND_COMMIT; kind <= SF_KIND_COMMITTED; kind++)
        add_for(SF_COUNT(parsers) - 1, sf_name_of(kind, (struct sf_id){1, 2, 3, 4}).text);
}
