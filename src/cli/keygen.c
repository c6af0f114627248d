/* `stillframe keygen`: makes a tenant's key. */
#include "base/log.h"
#include "cli/cli.h"
#include "net/key.h"
#include "server/privacy.h"

#include <sys/stat.h>

/* The shell made the file, with the user's umask. */
static sf_status protect_output(void)
{
    struct stat about;
    bool changed = false;
    if (fstat(STDOUT_FILENO, &about) != 0 || !S_ISREG(about.st_mode))
        return SF_OK;
    sf_status status = sf_make_private(STDOUT_FILENO, "the output file", &changed);
    if (status != SF_OK) {
        sf_error_prefix("other users could read the key, so none was made");
        sf_error_append(". Write it to a file that only you can read");
    } else if (changed && about.st_size > 0) {
        sf_warn("others had access to the output file, and now only its owner has. Replace any "
                "earlier key in it that may be known");
    }
    return status;
}

static sf_status run(const struct arguments *arguments, bool *failed)
{
    const char *tenant = arguments->operands[0];
    uint8_t secret[SF_SECRET_BYTES];
    char hex[2 * sizeof secret + 1];
    *failed = false;
    SF_TRY(sf_check_tenant(tenant));
    SF_TRY(protect_output());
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
    .details =
        "Add the line to the server's --keys file, and give the client a file that holds "
        "it,\nnamed in STILLFRAME_KEY_FILE. A file that it is redirected to becomes private.",
    .least_operands = 1,
    .most_operands = 1,
    .run_alone = run,
};
