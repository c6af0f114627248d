/* `stillframe format`: makes a blank disk a raw drive. */
#include "cli/cli.h"
#include "server/privacy.h"
#include "volume/raw/raw.h"

static sf_status run(const struct arguments *arguments, bool *failed)
{
    const char *device = arguments->operands[0];
    bool dry_run = arguments->given & OPTION_DRY_RUN;
    struct sf_raw_header header;
    *failed = false;
    SF_TRY(sf_raw_format(device, SF_RAW_EXTENT_BYTES, dry_run, &header));
    if (!dry_run)
        sf_make_drive_private(device, &(struct sf_tenants){0});
    uint64_t bytes = header.extent_count * header.extent_bytes;
    if (arguments->given & OPTION_JSON)
        return print_json(json_pack(
            "{sb sI sI sI}", "dry_run", (int)dry_run, "bytes", (json_int_t)bytes, "extent_bytes",
            (json_int_t)header.extent_bytes, "files", (json_int_t)header.slot_count));
    fputs(dry_run ? "would format " : "formatted ", stdout);
    print_text(stdout, device);
    printf(": %s, for up to %" PRIu64 " files\n", sf_format_bytes(bytes).text, header.slot_count);
    return SF_OK;
}

const struct command format_command = {
    .name = "format",
    .operands = "DEVICE",
    .summary = "Make a blank drive hold runs, with no file system",
    .details =
        "DEVICE is a block device, a file, or spdk://PCI-ADDRESS. One that is in use or holds\n"
        "anything is refused. Afterwards DEVICE/RUN is a location, and DEVICE a --drive.",
    .least_operands = 1,
    .most_operands = 1,
    .options = OPTION_DRY_RUN,
    .run_alone = run,
};
