/* `stillframe bench`: measures how fast a location saves and restores. */
#include "base/system.h"
#include "cli/cli.h"
#include "cli/load.h"
#include "volume/remote/settings.h"

#include <sys/resource.h>

#define USUAL_BYTES SF_GIB
#define LEAST_USUAL_BYTES_EACH (32 * SF_MIB)

static void report(json_t *rows, const struct load *load, const char *transport,
                   const char *problem)
{
    double bytes = (double)load->clients * (double)load->bytes_each;
    if (rows) {
        json_t *row =
            json_pack("{ss sI sI so so}", "transport", transport, "clients",
                      (json_int_t)load->clients, "bytes", (json_int_t)bytes, "route",
                      json_text(problem ? NULL : load->route.route), "problem", json_text(problem));
        json_object_set_new(row, "save_bytes_per_second",
                            problem ? json_null() : json_real(bytes / load->save_seconds));
        json_object_set_new(row, "restore_bytes_per_second",
                            problem ? json_null() : json_real(bytes / load->restore_seconds));
        json_array_append_new(rows, row);
        return;
    }
    printf("%-9s  %7zu  %9s", transport, load->clients, sf_format_bytes((uint64_t)bytes).text);
    if (problem)
        printf("  %11s  %11s  ", "-", "-");
    else
        printf("  %9s/s  %9s/s  ", sf_format_bytes((uint64_t)(bytes / load->save_seconds)).text,
               sf_format_bytes((uint64_t)(bytes / load->restore_seconds)).text);
    print_text(stdout, problem ? problem : load->route.route);
    putchar('\n');
    fflush(stdout);
}

static sf_status measure(json_t *rows, struct load load)
{
    struct sf_remote_settings settings = {.transport = SF_TRANSPORT_TCP};
    if (is_one_server(load.location))
        SF_TRY(sf_remote_settings_read(
            load.location, load.gpu ? SF_TRANSPORT_RDMA : SF_TRANSPORT_AUTO, &settings));
    for (load.transport = SF_TRANSPORT_RDMA; load.transport <= SF_TRANSPORT_TCP; load.transport++) {
        if (settings.transport != SF_TRANSPORT_AUTO && settings.transport != load.transport)
            continue;
        sf_status status = run_load(&load);
        bool optional =
            settings.transport == SF_TRANSPORT_AUTO && load.transport == SF_TRANSPORT_RDMA;
        if (status == SF_UNSUPPORTED && optional) {
            report(rows, &load, "rdma", sf_error_message());
            continue;
        }
        SF_TRY(status);
        report(rows, &load, load.route.transport, NULL);
    }
    return SF_OK;
}

static sf_status run(const struct arguments *arguments, bool *failed)
{
    *failed = false;
    sf_raise_limit(RLIMIT_NOFILE);
    struct load load = {.location = arguments->operands[0],
                        .copies = arguments->mirror.copies,
                        .clients = sf_max(arguments->clients, 1)};
    uint64_t bytes = arguments->size ? arguments->size
                                     : sf_max(USUAL_BYTES / load.clients, LEAST_USUAL_BYTES_EACH);
    load.bytes_each = sf_align_up(bytes, SF_MIB);
    if (arguments->given & OPTION_GPU)
        SF_TRY(sf_device_get((int)arguments->gpu, &load.gpu));
    json_t *rows = arguments->given & OPTION_JSON ? json_array() : NULL;
    if (!rows)
        printf("%-9s  %7s  %9s  %11s  %11s  %s\n", "TRANSPORT", "CLIENTS", "TOTAL", "SAVE",
               "RESTORE", "ROUTE");
    sf_status status = measure(rows, load);
    if (status == SF_OK && rows)
        return print_json(rows);
    json_decref(rows);
    return status;
}

const struct command bench_command = {
    .name = "bench",
    .operands = "LOCATION",
    .summary = "Measure save and restore rates, RDMA beside TCP",
    .details = "It writes files of its own, syncs them, reads them back and removes them.",
    .least_operands = 1,
    .most_operands = 1,
    .options = OPTION_CLIENTS | OPTION_SIZE | OPTION_GPU | OPTION_COPIES,
    .run_alone = run,
};
