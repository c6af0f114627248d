/* Every option of every command. */
#include "cli/options.h"

#define AT(member) offsetof(struct arguments, member)

static const struct known_option known_options[] = {
    {OPTION_STEP, NUMBER, "step", "N", "only this step", AT(selector.step), 0, INT64_MAX},
    {OPTION_TAG, TEXT, "tag", "NAME", "only the snapshot with this tag",
     .offset = AT(selector.tag)},
    {OPTION_NEW_STEP, NUMBER, "step", "N", "the new snapshot's step", AT(selector.step), 0,
     INT64_MAX},
    {OPTION_KEY, TEXT, "key", "PATH", "the entry of the state (model); '' is the whole state",
     .offset = AT(key)},
    {OPTION_SKIP_UNSUPPORTED, FLAG, "skip-unsupported",
     .help = "leave out the tensors that safetensors cannot hold"},
    {OPTION_KEEP, NUMBER, "keep", "N", "keep the newest N steps, and tagged snapshots", AT(keep), 1,
     INT64_MAX},
    {OPTION_KEEP_EVERY, NUMBER, "keep-every", "N", "with --keep, also keep multiples of N",
     AT(keep_every), 1, INT64_MAX},
    {OPTION_ABANDONED, FLAG, "abandoned",
     .help = "remove untagged snapshots that a later job left behind"},
    {OPTION_DAMAGED, FLAG, "damaged", .help = "read every snapshot, and remove the damaged ones"},
    {OPTION_ALL, FLAG, "all",
     .help = "remove the whole run, the newest snapshot too; stop its job first"},
    {OPTION_DRY_RUN, FLAG, "dry-run", .help = "say what would be done, and change nothing"},
    {OPTION_DRIVE, LIST, "drive", "DIR", "for each directory or raw drive that stores the runs",
     .offset = 0},
    {OPTION_LISTEN, TEXT, "listen", "HOST:PORT",
     "the address (127.0.0.1:7411); any but loopback needs --keys", .offset = AT(server.listen)},
    {OPTION_KEYS, TEXT, "keys", "FILE", "lines of TENANT HEX-KEY [read-only] [quota=SIZE]",
     .offset = AT(server.keys)},
    {OPTION_METRICS, TEXT, "metrics", "HOST:PORT", "serve /metrics and /healthz there",
     .offset = AT(server.metrics)},
    {OPTION_POOL, BYTES, "pool", "SIZE", "memory for transfers (1G)",
     .offset = AT(server.pool_bytes)},
    {OPTION_MAX_OPEN, NUMBER, "max-open", "N", "connections and open files, together (32768)",
     AT(server.max_open), 16, INT32_MAX},
    {OPTION_RDMA, LIST, "rdma", "ADDRESS", "for each NIC to use (those that --listen covers)",
     .offset = 0},
    {OPTION_TRAFFIC_CLASS, NUMBER, "traffic-class", "N", "for RDMA packets, such as 106",
     AT(server.traffic_class), 0, UINT8_MAX},
    {OPTION_PLAIN_DATA, FLAG, "plain-data",
     .help = "do not encrypt snapshots; GPUDirect needs this"},
    {OPTION_TIMEOUT, SECONDS, "timeout", "SECONDS", "drop a client that is silent this long (30s)",
     AT(server.timeout_seconds), 1, 3600},
    {OPTION_COPIES, NUMBER, "copies", "N", "of each snapshot, on several members (as before, or 1)",
     AT(mirror.copies), 1, SF_MAX_MEMBERS},
    {OPTION_REPLACE, FLAG, "replace",
     .help = "give up the absent members; empty ones take their place"},
    {OPTION_ACCEPT_LOSS, FLAG, "accept-loss",
     .help = "with --replace, even if snapshots go with them"},
    {OPTION_HOST, TEXT, "host", "NAME", "clients keep copies apart by this (the machine)",
     .offset = AT(server.host)},
    {OPTION_SCRUB_RATE, BYTES, "scrub-rate", "SIZE",
     "the most that the scrub reads in a second (256M)",
     .offset = AT(server.scrub_bytes_per_second)},
    {OPTION_SCRUB_EVERY, SECONDS, "scrub-every", "SECONDS", "from one scrub to the next (7d)",
     AT(server.scrub_seconds), 1, INT64_MAX},
    {OPTION_CLIENTS, NUMBER, "clients", "N", "how many at once (1)", AT(clients), 1, 4096},
    {OPTION_SIZE, BYTES, "size", "SIZE", "what each moves (1G in all, and at least 32M each)",
     .offset = AT(size)},
    {OPTION_GPU, NUMBER, "gpu", "N", "move this GPU's memory, by GPUDirect or not at all", AT(gpu),
     0, SF_MAX_DEVICES - 1},
    {OPTION_MAX_RESTARTS, NUMBER, "max-restarts", "N", "in all (no limit); 0 never restarts",
     AT(run.max_restarts), 0, INT64_MAX},
    {OPTION_MEMORY_EVERY, NUMBER, "memory-every", "N",
     "steps between snapshots in memory (as often as is cheap)", AT(run.memory_every), 1,
     INT64_MAX},
    {OPTION_NO_MEMORY, FLAG, "no-memory", .help = "keep no snapshots in memory"},
    {OPTION_HANG_AFTER, SECONDS, "hang-after", "SECONDS",
     "restart after this long between steps (learned); 0 never", AT(run.hang_seconds), 0,
     INT64_MAX},
    {OPTION_GRACE, SECONDS, "grace", "SECONDS",
     "from SIGTERM to SIGKILL, for what the job leaves behind (10s)", AT(run.grace_seconds), 0,
     86400},
    {OPTION_JSON, FLAG, "json", .help = "print JSON"},
    {OPTION_HELP, FLAG, "help", .help = "print this help"},
};

_Static_assert(SF_COUNT(known_options) <= MAX_OPTIONS, "each option is a bit of a uint64_t");

const struct known_option *next_option(const struct command *command,
                                       const struct known_option *previous)
{
    const struct known_option *option = previous ? previous + 1 : known_options;
    for (; option < known_options + SF_COUNT(known_options); option++)
        if ((command->options | OPTION_JSON | OPTION_HELP) & option->flag)
            return option;
    return NULL;
}
