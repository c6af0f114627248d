/* Opens a mirror and its folders, and holds its table of operations. */
#include "base/log.h"
#include "volume/directory/path.h"
#include "volume/mirror/group.h"
#include "volume/remote/remote.h"

static struct sf_mirror *mirror_of(struct sf_volume *volume)
{
    return (struct sf_mirror *)volume;
}

struct sf_volume *sf_group_root(struct sf_group *group, size_t member)
{
    sf_lock(&group->monitor);
    struct sf_volume *volume = group->members[member].volume;
    sf_unlock(&group->monitor);
    return volume;
}

static sf_status enter_folder(struct sf_member_folder *folder, struct sf_volume *root,
                              const char *path, enum sf_volume_mode mode)
{
    if (folder->volume && folder->root != root) {
        struct sf_member_folder *earlier = malloc(sizeof *earlier);
        SF_CHECK_MEMORY(earlier);
        *earlier = *folder;
        *folder = (struct sf_member_folder){.earlier = earlier};
    }
    if (folder->volume && (folder->durable || mode == SF_VOLUME_EXISTING))
        return SF_OK;
    struct sf_volume *opened;
    SF_TRY(root->ops->open_folder(root, path, mode, &opened));
    if (folder->volume)
        sf_volume_close(opened);
    *folder = (struct sf_member_folder){folder->volume ? folder->volume : opened, root,
                                        folder->earlier, mode != SF_VOLUME_EXISTING};
    return SF_OK;
}

sf_status sf_mirror_member(struct sf_mirror *mirror, size_t member, enum sf_volume_mode mode,
                           struct sf_volume **volume)
{
    struct sf_volume *root = *volume = sf_group_root(mirror->group, member);
    if (!root)
        return sf_fail(SF_NOT_FOUND, "%s does not exist", mirror->group->members[member].given);
    if (!mirror->folder)
        return SF_OK;
    pthread_mutex_lock(&mirror->opening);
    sf_status status = enter_folder(&mirror->folders[member], root, mirror->folder, mode);
    *volume = mirror->folders[member].volume;
    pthread_mutex_unlock(&mirror->opening);
    return status;
}

static uint64_t capacity_bytes(struct sf_volume *volume)
{
    struct sf_group *group = mirror_of(volume)->group;
    struct sf_roster roster = sf_group_roster(group);
    uint64_t bytes = 0;
    SF_EACH (member, roster.present) {
        struct sf_volume *root = sf_group_root(group, member);
        bytes += root ? root->ops->capacity_bytes(root) / roster.copies : 0;
    }
    return bytes;
}

/* One that stands for all; or NULL. */
static struct sf_volume *any_member(struct sf_group *group)
{
    SF_EACH (member, sf_group_roster(group).present)
        if (sf_group_root(group, member))
            return sf_group_root(group, member);
    return NULL;
}

static const char *describe(struct sf_volume *volume)
{
    struct sf_volume *member = any_member(mirror_of(volume)->group);
    return member ? member->ops->describe(member) : "none";
}

static void count_requests(struct sf_group *group, struct sf_stats *stats)
{
    SF_EACH (member, sf_group_roster(group).present) {
        struct sf_volume *root = sf_group_root(group, member);
        struct sf_stats own = {0};
        if (root && root->in_bucket)
            sf_volume_describe_route(root, &own);
        stats->requests += own.requests;
        stats->retried_requests += own.retried_requests;
    }
}

static void describe_route(struct sf_volume *volume, struct sf_stats *stats)
{
    struct sf_volume *member = any_member(mirror_of(volume)->group);
    struct sf_stats first = {.transport = "local"};
    if (member)
        sf_volume_describe_route(member, &first);
    struct sf_census census = sf_volume_census(volume);
    stats->transport = first.transport;
    count_requests(mirror_of(volume)->group, stats);
    snprintf(stats->route, sizeof stats->route,
             "%u cop%s on %zu member%s, %zu absent, with no GPUDirect; the first is %.400s",
             census.copies, census.copies == 1 ? "y" : "ies", census.members,
             census.members == 1 ? "" : "s", census.absent, first.route);
}

static bool answers(struct sf_volume *volume)
{
    return sf_group_require(mirror_of(volume)->group, SF_TO_WRITE, NULL) != SF_UNREACHABLE;
}

static uint32_t other_writers(struct sf_volume *volume)
{
    struct sf_group *group = mirror_of(volume)->group;
    uint32_t most = 0;
    SF_EACH (member, sf_group_roster(group).present) {
        struct sf_volume *root = sf_group_root(group, member);
        uint32_t count = root && root->ops->other_writers ? root->ops->other_writers(root) : 0;
        most = (uint32_t)sf_max(most, count);
    }
    return most;
}

static sf_status survey(struct sf_volume *volume, const char *tenant, sf_stored_visitor visit,
                        void *context)
{
    struct sf_group *group = mirror_of(volume)->group;
    struct sf_error error = {0};
    SF_EACH (member, sf_group_roster(group).present) {
        struct sf_volume *root = sf_group_root(group, member);
        sf_error_keep(&error, root->ops->survey(root, tenant, visit, context));
    }
    return sf_error_raise(&error);
}

static sf_status examine(struct sf_volume *volume, uint64_t *free_bytes)
{
    struct sf_group *group = mirror_of(volume)->group;
    struct sf_roster roster = sf_group_roster(group);
    *free_bytes = 0;
    sf_group_probe(group);
    SF_EACH (member, roster.present) {
        struct sf_volume *root = sf_group_root(group, member);
        uint64_t bytes;
        if (sf_member_confirm(&group->members[member]) && root->ops->examine(root, &bytes) == SF_OK)
            *free_bytes += bytes / roster.copies;
    }
    return sf_group_require(group, SF_TO_WRITE, NULL);
}

static void free_group(struct sf_group *group)
{
    sf_group_stop_probing(group);
    sf_group_stop_workers(group);
    for (struct sf_member *member = group->members; member < group->members + group->count;
         member++) {
        sf_volume_close(member->volume);
        pthread_mutex_destroy(&member->looking);
        pthread_cond_destroy(&member->wanted);
        free(member->given);
    }
    for (size_t i = 0; i < group->replaced_count; i++)
        sf_volume_close(group->replaced[i]);
    sf_monitor_destroy(&group->monitor);
    free(group->replaced);
    free(group->location);
    free(group);
}

static void destroy(struct sf_volume *volume)
{
    struct sf_mirror *mirror = mirror_of(volume);
    for (size_t i = 0; i < SF_MAX_MEMBERS; i++) {
        sf_volume_close(mirror->folders[i].volume);
        for (struct sf_member_folder *at = mirror->folders[i].earlier, *next; at; at = next) {
            next = at->earlier;
            sf_volume_close(at->volume);
            free(at);
        }
    }
    if (!mirror->folder)
        free_group(mirror->group);
    pthread_mutex_destroy(&mirror->opening);
    pthread_mutex_destroy(&mirror->leftovers.lock);
    sf_listing_free(&mirror->leftovers.files);
    free(mirror->folder);
    free(mirror);
}

static sf_status open_folder(struct sf_volume *volume, const char *path, enum sf_volume_mode mode,
                             struct sf_volume **folder);

static struct sf_census take_census(struct sf_volume *volume)
{
    return sf_group_census(mirror_of(volume)->group);
}

static sf_status settle(struct sf_volume *volume, const struct sf_census *census)
{
    return sf_group_settle(mirror_of(volume)->group, census->changes);
}

static const struct sf_volume_ops mirror_ops = {
    .create = sf_stripes_create,
    .open = sf_stripes_open,
    .submit = sf_stripes_submit,
    .shorten = sf_stripes_shorten,
    .seal = sf_stripes_seal,
    .close = sf_stripes_close,
    .list = sf_stripes_list,
    .remove = sf_stripes_remove,
    .remove_many = sf_stripes_remove_many,
    .look_up = sf_stripes_look_up,
    .capacity_bytes = capacity_bytes,
    .room_bytes = sf_mirror_room_bytes,
    .stamp = sf_mirror_stamp,
    .describe = describe,
    .destroy = destroy,
    .leave = sf_stripes_leave,
    .resume = sf_stripes_resume,
    .open_folder = open_folder,
    .survey = survey,
    .examine = examine,
    .audit = sf_stripes_audit,
    .census = take_census,
    .settle = settle,
    .answers = answers,
    .other_writers = other_writers,
    .describe_route = describe_route,
};

static struct sf_mirror *new_mirror(struct sf_group *group)
{
    struct sf_mirror *mirror = sf_allocate(1, sizeof *mirror);
    if (!mirror)
        return NULL;
    struct sf_roster roster = sf_group_roster(group);
    mirror->base = (struct sf_volume){
        .ops = &mirror_ops, .location = group->location, .redundant = roster.copies > 1};
    SF_EACH (member, roster.present) {
        const struct sf_volume *root = sf_group_root(group, member);
        mirror->base.redundant |= root && root->redundant;
        mirror->base.in_bucket |= root && root->in_bucket;
        mirror->base.grain_bytes = sf_max(mirror->base.grain_bytes, root ? root->grain_bytes : 0);
    }
    mirror->whole = mirror->base;
    mirror->whole.ops = &sf_copies_ops;
    mirror->group = group;
    pthread_mutex_init(&mirror->opening, NULL);
    pthread_mutex_init(&mirror->leftovers.lock, NULL);
    return mirror;
}

/* A folder exists if any member has it. */
static sf_status find_folder(struct sf_mirror *mirror, enum sf_volume_mode mode)
{
    struct sf_group *group = mirror->group;
    struct sf_roster roster;
    SF_TRY(sf_group_require(group, SF_TO_READ, &roster));
    struct sf_error failure = {0};
    bool found = false;
    SF_EACH (member, roster.present) {
        struct sf_volume *unused;
        sf_status status = sf_mirror_member(mirror, member, mode, &unused);
        found |= status == SF_OK;
        if (status != SF_OK && sf_member_confirm(&group->members[member]) && status != SF_NOT_FOUND)
            sf_error_keep(&failure, status);
    }
    SF_TRY(sf_group_require(group, SF_TO_READ, NULL));
    if (found || failure.status != SF_OK)
        return found ? SF_OK : sf_error_raise(&failure);
    return sf_fail(SF_NOT_FOUND, "no drive has %s", mirror->folder);
}

static sf_status open_folder(struct sf_volume *volume, const char *path, enum sf_volume_mode mode,
                             struct sf_volume **folder)
{
    char *copy = strdup(path);
    struct sf_mirror *mirror = copy ? new_mirror(mirror_of(volume)->group) : NULL;
    if (!mirror) {
        free(copy);
        return sf_fail_memory();
    }
    mirror->folder = copy;
    sf_status status = find_folder(mirror, mode);
    if (status == SF_OK)
        *folder = &mirror->base;
    else
        sf_volume_close(&mirror->base);
    return status;
}

/*
 * The path is made absolute, so that a member that turns up later is looked for in the same place,
 * even after a chdir().
 */
static sf_status anchor(char **location)
{
    char expanded[PATH_MAX], here[PATH_MAX];
    if (strstr(*location, ":/"))
        return SF_OK;
    SF_TRY(sf_path_expand(*location, expanded));
    for (size_t length = strlen(expanded); length > 1 && expanded[length - 1] == '/';)
        expanded[--length] = '\0';
    bool relative = expanded[0] != '/' && getcwd(here, sizeof here);
    free(*location);
    *location = sf_join(relative ? here : "", relative ? "/" : "", expanded);
    return *location ? SF_OK : sf_fail_memory();
}

static sf_status start(struct sf_group *group, const char *location, struct sf_locations *locations)
{
    SF_TRY(sf_locations_parse(location, locations));
    for (size_t i = 0; i < locations->count; i++)
        SF_TRY(anchor(&locations->all[i]));
    group->location =
        sf_is_remote(location)
            ? strdup(location)
            : sf_locations_join((const char *const *)locations->all, locations->count);
    SF_CHECK_MEMORY(group->location);
    for (; group->count < locations->count; group->count++) {
        struct sf_member *member = &group->members[group->count];
        *member = (struct sf_member){
            .group = group, .given = locations->all[group->count], .status = SF_NO_MEMORY};
        pthread_mutex_init(&member->looking, NULL);
        pthread_cond_init(&member->wanted, NULL);
    }
    locations->count = 0;
    group->turn = sf_random() % SF_MAX_MEMBERS;
    SF_TRY(sf_group_update_membership(group));
    group->opened = true;
    for (size_t i = 0; i < group->count; i++)
        if (group->members[i].status == SF_UNREACHABLE)
            group->probed_at = sf_now_seconds();
    sf_group_count(group);
    struct sf_census census = sf_group_census(group);
    if (census.members - census.absent == group->count && census.absent > 0)
        sf_warn("%s leaves out a member of its mirror, so nothing is deleted. Name them all, or "
                "give that one up with --replace",
                group->location);
    if (!census.settled && !group->options.repairing && !(group->options.mode & SF_VOLUME_SERVE))
        sf_warn("older files of %s may have fewer than %u copies, so fewer members may be absent. "
                "Run `stillframe repair`",
                group->location, census.copies);
    return SF_OK;
}

sf_status sf_mirror_open(const char *location, const struct sf_volume_options *options,
                         struct sf_volume **volume)
{
    struct sf_group *group = sf_allocate(1, sizeof *group);
    SF_CHECK_MEMORY(group);
    group->options = *options;
    sf_monitor_init(&group->monitor);
    struct sf_locations locations;
    sf_status status = start(group, location, &locations);
    sf_locations_free(&locations);
    struct sf_mirror *mirror = status == SF_OK ? new_mirror(group) : NULL;
    if (mirror) {
        *volume = &mirror->base;
        return SF_OK;
    }
    struct sf_error error = {0};
    sf_error_keep(&error, status == SF_OK ? sf_fail_memory() : status);
    free_group(group);
    return sf_never_ok(sf_error_raise(&error));
}
