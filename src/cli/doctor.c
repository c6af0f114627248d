/* `stillframe doctor`: checks this machine, and a location. */
#include "cli/checks.h"

#include <stdarg.h>

void find(struct findings *findings, const char *check, enum verdict verdict, const char *fix,
          const char *format, ...)
{
    static const char *const words[] = {"ok", "absent", "warn", "fail"};
    char detail[SF_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    findings->failed |= verdict == VERDICT_FAIL;
    if (verdict == VERDICT_OK)
        fix = NULL;
    if (findings->rows) {
        json_array_append_new(findings->rows,
                              json_pack("{ss ss so so}", "check", check, "verdict", words[verdict],
                                        "detail", json_text(detail), "fix", json_text(fix)));
        return;
    }
    printf("%-8s%-12s", words[verdict], check);
    print_text(stdout, detail);
    if (fix) {
        printf("\n%20sfix: ", "");
        print_text(stdout, fix);
    }
    putchar('\n');
    fflush(stdout);
}

static sf_status run(const struct arguments *arguments, bool *failed)
{
    struct findings findings = {.rows = arguments->given & OPTION_JSON ? json_array() : NULL};
    struct sf_device *gpu = check_gpu(&findings);
    check_rdma(&findings);
    check_store(&findings, arguments->operands[0] ? arguments->operands[0] : ".", gpu);
    *failed = findings.failed;
    return findings.rows ? print_json(findings.rows) : SF_OK;
}

const struct command doctor_command = {
    .name = "doctor",
    .operands = "[LOCATION]",
    .summary = "Check this machine, and the way to a location",
    .details = "Each finding comes with its fix. It exits with 1 only if saving would fail.",
    .most_operands = 1,
    .run_alone = run,
};
