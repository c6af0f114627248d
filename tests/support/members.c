#include "support/members.h"

#include "support/ports.h"

#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

char member_paths[MEMBERS][PATH_MAX];
struct sf_server *servers[MEMBERS];
static struct sf_short_text addresses[MEMBERS];

int members_set_up(void **state)
{
    int failed = fixture_set_up(state);
    for (size_t i = 0; i < MEMBERS; i++) {
        snprintf(member_paths[i], PATH_MAX, "%.4000s,\\ %zu", location, i);
        addresses[i] = hold_port("127.0.0.1:0");
    }
    setenv("STILLFRAME_RDMA_DEVICES", "none", 1);
    unsetenv("STILLFRAME_KEY");
    unsetenv("STILLFRAME_TIMEOUT");
    return failed;
}

int members_tear_down(void **state)
{
    for (size_t i = 0; i < MEMBERS; i++)
        if (servers[i])
            stop_member_server(i);
    release_ports();
    return fixture_tear_down(state);
}

void name_directories(const char *digits)
{
    const char *chosen[MEMBERS];
    for (size_t i = 0; digits[i]; i++)
        chosen[i] = member_paths[digits[i] - '0'];
    char *whole = sf_locations_join(chosen, strlen(digits));
    snprintf(location, sizeof location, "%s", whole);
    free(whole);
}

void name_servers(const char *digits)
{
    char *end = stpcpy(location, "sf://");
    for (const char *at = digits; *at; at++)
        end += sprintf(end, "%s%s", addresses[*at - '0'].text, at[1] ? "," : "/run");
}

void start_member_server(size_t number, const char *drives, uint64_t copies, const char *host)
{
    struct sf_server_options options = SF_SERVER_OPTIONS_DEFAULT;
    options.listen = addresses[number].text;
    options.pool_bytes = 4 * SF_SLOT_BYTES;
    options.mirror.copies = copies;
    options.host = host;
    for (; *drives; drives++)
        options.drives[options.drive_count++] = member_paths[*drives - '0'];
    OK(sf_server_start(&options, &servers[number]));
}

void stop_member_server(size_t number)
{
    sf_server_stop(servers[number]);
    servers[number] = NULL;
}

static const char *away(size_t number)
{
    static char path[PATH_MAX + sizeof ".away"];
    snprintf(path, sizeof path, "%s.away", member_paths[number]);
    return path;
}

void unmount_member(size_t number)
{
    REQUIRE(rename(member_paths[number], away(number)) == 0 &&
            mkdir(member_paths[number], 0777) == 0);
}

void mount_member(size_t number)
{
    REQUIRE(rmdir(member_paths[number]) == 0 && rename(away(number), member_paths[number]) == 0);
}

static struct {
    const char *words;
    void (*visit)(const char *path);
    size_t count;
} search;

static int visit_entry(const char *path, const struct stat *about, int kind, struct FTW *walk)
{
    (void)about;
    if (kind != FTW_F || !strstr(path + walk->base, search.words))
        return 0;
    search.count++;
    if (search.visit)
        search.visit(path);
    return 0;
}

size_t each_file_of(size_t number, const char *words, void (*visit)(const char *path))
{
    search.words = words;
    search.visit = visit;
    search.count = 0;
    nftw(member_paths[number], visit_entry, 8, FTW_PHYS);
    return search.count;
}

sf_checkpointer *open_with_copies(uint64_t copies, uint64_t keep)
{
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.copies = copies;
    options.keep = keep;
    options.start = SF_START_APPEND;
    sf_checkpointer *checkpointer;
    OK(sf_open(location, &options, &checkpointer));
    return checkpointer;
}

struct sf_verdict check_up(struct sf_volume_options options)
{
    struct sf_volume *volume;
    struct sf_run_audit run_audit;
    struct sf_verdict worst = {0};
    OK(sf_volume_open_with(location, &options, &volume));
    OK(sf_run_audit_begin(&run_audit, volume, (struct sf_audit){0}));
    OK(options.repairing ? sf_run_audit_repair(&run_audit) : sf_run_audit_all(&run_audit));
    for (size_t i = 0; i < run_audit.files.count; i++) {
        const struct sf_verdict *verdict = &run_audit.of_file[i].verdict;
        sf_verdict_add(&worst, verdict->health, verdict->repaired, verdict->finding);
    }
    sf_run_audit_end(&run_audit);
    sf_volume_close(volume);
    return worst;
}
