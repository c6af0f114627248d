#include "cli/cli.h"
#include "link/key.h"

static sf_status run(const struct arguments *arguments, bool *failed)
{
    const char *tenant = arguments->operands[0];
    uint8_t secret[SF_SECRET_BYTES];
    char hex[2 * sizeof secret + 1];
    *failed = false;
    SF_TRY(sf_check_tenant(tenant));
    SF_TRY(sf_random_secret(secret, sizeof secret));
    sf_to_hex(secret, sizeof secret, hex);
    if (arguments->given & OPTION_JSON)
        return print_json(json_pack("{ss ss}", "tenant", tenant, "key", hex));
    printf("%s %s\n", tenant, hex);
    return SF_OK;
}

const struct command keygen_command = {
    .name = "keygen",
    .operands = "TENANT",
    .summary = "Make a key for a server's tenant",
    .details = "Add the line to the server's --keys file, and give the client a file that holds "
               "it,\nnamed in STILLFRAME_KEY_FILE.",
    .least_operands = 1,
    .most_operands = 1,
    .run_alone = run,
};
