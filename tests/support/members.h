/* Mirrors for tests: of directories, raw drives and servers in this process. */
#pragma once

#include "server/server.h"
#include "store/run_audit.h"
#include "support/fixture.h"

enum { MEMBERS = 6 };

/* Where each member keeps its files. None exists at first. */
extern char member_paths[MEMBERS][PATH_MAX];
extern struct sf_server *servers[MEMBERS];

int members_set_up(void **state);
int members_tear_down(void **state);
#define MIRRORED(name) cmocka_unit_test_setup_teardown(name, members_set_up, members_tear_down)

/* These set `location`, to the members whose digits are given. */
void name_directories(const char *digits);
void name_servers(const char *digits);

/* On the same port each time. It has the directories `drives`, and is on the host of that name. */
void start_member_server(size_t number, const char *drives, uint64_t copies, const char *host);
void stop_member_server(size_t number);

/* Puts an empty directory in its place, and takes that away again. */
void unmount_member(size_t number);
void mount_member(size_t number);

/* Visits every file below a member's directory whose name holds `words`; returns how many. */
size_t each_file_of(size_t number, const char *words, void (*visit)(const char *path));

sf_checkpointer *open_with_copies(uint64_t copies, uint64_t keep);

/* Audits all of `location`, mending if `options.repairing`, and returns the worst. */
struct sf_verdict check_up(struct sf_volume_options options);
