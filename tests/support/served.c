#include "support/served.h"

#include "support/ports.h"

#include <dlfcn.h>
#include <sys/stat.h>

struct sf_server *server;
struct sf_server_options serving;
char drive[PATH_MAX];
struct loopback_nic *nic;

static char keys[PATH_MAX + sizeof ".keys"];
static struct sf_short_text listening;

int served_set_up(void **state)
{
    if (fixture_set_up(state) != 0)
        return 1;
    memcpy(drive, location, sizeof drive);
    mkdir(drive, 0777);
    snprintf(keys, sizeof keys, "%s.keys", drive);
    FILE *file = fopen(keys, "we");
    fputs(ALICE "\n" ALICE_READING " read-only\n" BOB " quota=64M\n", file);
    fclose(file);
    chmod(keys, 0600);
    serving = (struct sf_server_options)SF_SERVER_OPTIONS_DEFAULT;
    serving.listen = "127.0.0.1:0";
    serving.drives[serving.drive_count++] = drive;
    serving.keys = keys;
    serving.pool_bytes = 8 * SF_SLOT_BYTES;
    setenv("STILLFRAME_KEY", ALICE, 1);
    unsetenv("STILLFRAME_TRANSPORT");
    unsetenv("STILLFRAME_TIMEOUT");
    setenv("STILLFRAME_RDMA_MODULE", LOOPBACK_NIC, 0);
    setenv("STILLFRAME_RDMA_DEVICES", "none", 1);
    nic = dlsym(dlopen(LOOPBACK_NIC, RTLD_NOW), "loopback_nic");
    memset(nic, 0, sizeof *nic);
    return 0;
}

int served_tear_down(void **state)
{
    if (server) {
        EVENTUALLY(slots_in_use() == 0);
        stop_server();
    }
    release_ports();
    return fixture_tear_down(state) != 0 || nic->live_registrations != 0 || nic->live_pairs != 0;
}

void use_loopback_nics(size_t count)
{
    unsetenv("STILLFRAME_RDMA_DEVICES");
    serving.rdma[0] = "127.0.0.1";
    serving.rdma[1] = "::1";
    serving.rdma_count = count;
}

void start_server(void)
{
    if (serving.listen != listening.text) {
        listening = hold_port(serving.listen);
        serving.listen = listening.text;
        snprintf(location, sizeof location, "sf://%s/run", listening.text);
    }
    OK(sf_server_start(&serving, &server));
}

void stop_server(void)
{
    sf_server_stop(server);
    server = NULL;
}

size_t slots_in_use(void)
{
    pthread_mutex_lock(&server->slots.lock);
    size_t count = server->slots.taken + server->slots.waiting;
    pthread_mutex_unlock(&server->slots.lock);
    return count;
}

uint64_t bytes_taken(void)
{
    return server->tenants.first->moved_bytes[true][false] +
           server->tenants.first->moved_bytes[true][true];
}
