/*
 * Rounds over a tree of the ranks. The values go up to rank 0, each rank adding its own, and the
 * result comes back down. A thread does this, so a round ends while its caller is away.
 */
#include "ranks/joining.h"
#include "ranks/team.h"

struct sf_tree {
    struct sf_links links;
    struct sf_joining joining;
    pthread_t thread;
    bool has_thread;
    struct sf_monitor monitor;  /* guards the rest */
    struct sf_fragment started; /* its values are the thread's until it ends, or the tree breaks */
    uint64_t ended;             /* the latest round that has */
    struct sf_error broken;
};

/* No rank sends down before all has gone up, so full sockets cannot block each other. */
static sf_status run_round(struct sf_links *links, struct sf_fragment fragment)
{
    for (fragment.first = 0; fragment.first < fragment.count;
         fragment.first += SF_FRAGMENT_VALUES) {
        for (uint32_t i = 0; i < sf_child_count(links); i++)
            SF_TRY(sf_links_merge(links, links->children[i], &fragment));
        if (links->parent)
            SF_TRY(sf_links_send(links, links->parent, &fragment));
    }
    for (fragment.first = 0; fragment.first < fragment.count;
         fragment.first += SF_FRAGMENT_VALUES) {
        if (links->parent)
            SF_TRY(sf_links_merge(links, links->parent, &fragment));
        for (uint32_t i = 0; i < sf_child_count(links); i++)
            SF_TRY(sf_links_send(links, links->children[i], &fragment));
    }
    return SF_OK;
}

/* It watches the links between rounds too, so that a loss passes through a rank that is away. */
static sf_status run_rounds(sf_tree *tree)
{
    for (;;) {
        SF_TRY(sf_links_await(&tree->links, NULL, 0));
        sf_lock(&tree->monitor);
        while (tree->ended < tree->started.round) {
            struct sf_fragment round = tree->started;
            sf_unlock(&tree->monitor);
            SF_TRY(run_round(&tree->links, round));
            sf_lock(&tree->monitor);
            tree->ended = round.round;
            sf_notify(&tree->monitor);
        }
        sf_unlock(&tree->monitor);
    }
}

static void *serve(void *context)
{
    sf_tree *tree = context;
    sf_status status = sf_join_tree(&tree->joining, &tree->links);
    if (status == SF_OK) {
        /* Joining may have used up the bell of the first round. */
        sf_links_wake(&tree->links);
        status = run_rounds(tree);
    }
    sf_lock(&tree->monitor);
    sf_error_keep(&tree->broken, status);
    sf_notify_and_unlock(&tree->monitor);
    sf_links_hang_up(&tree->links);
    return NULL;
}

sf_status sf_tree_open(uint32_t rank, uint32_t ranks, const char *where,
                       struct sf_tree_place *place, sf_tree **tree)
{
    if (rank >= ranks || ranks > SF_MAX_RANKS || !where || !place || !tree)
        return sf_fail(SF_INVALID,
                       "the tree is not valid. Give every argument, a rank below ranks, and at "
                       "most %d ranks",
                       SF_MAX_RANKS);
    *tree = NULL;
    sf_tree *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    sf_status status = sf_links_init(&self->links, rank, ranks);
    if (status != SF_OK) {
        free(self);
        return status;
    }
    sf_monitor_init(&self->monitor);
    status = sf_joining_open(&self->joining, &self->links, where);
    if (status != SF_OK) {
        sf_tree_close(self);
        return status;
    }
    *place = (struct sf_tree_place){.parent = sf_parent_of(rank)};
    if (self->joining.listens)
        snprintf(place->address, sizeof place->address, "%s",
                 sf_address_text(&self->joining.own).text);
    *tree = self;
    return SF_OK;
}

sf_status sf_tree_connect(sf_tree *tree, const char *parent_address, const char *secret)
{
    if (!tree || tree->has_thread || !secret || (tree->links.rank > 0 && !parent_address))
        return sf_fail(SF_INVALID, "cannot connect the tree. Give every argument, and do it once");
    SF_TRY(sf_joining_aim(&tree->joining, &tree->links, parent_address, secret));
    SF_TRY(sf_thread_start(&tree->thread, "sf-tree", serve, tree));
    tree->has_thread = true;
    return SF_OK;
}

static sf_status check_connected(const sf_tree *tree)
{
    return tree && tree->has_thread
               ? SF_OK
               : sf_fail(SF_INVALID, "the tree is closed or not connected. Connect a new one");
}

static bool is_under_way(const sf_tree *tree)
{
    return tree->ended < tree->started.round && tree->broken.status == SF_OK;
}

/* A broken tree fails only the wait: after a job's last step, other ranks may have gone. */
sf_status sf_tree_start(sf_tree *tree, const int64_t *values, size_t count)
{
    SF_TRY(check_connected(tree));
    int64_t *copy = sf_duplicate(values, count, sizeof *values);
    SF_CHECK_MEMORY(copy);
    sf_lock(&tree->monitor);
    bool busy = is_under_way(tree);
    free(busy ? copy : tree->started.values);
    if (!busy)
        tree->started = (struct sf_fragment){tree->started.round + 1, copy, count, 0};
    sf_unlock(&tree->monitor);
    if (busy)
        return sf_fail(SF_INVALID, "a round is under way. Wait for it before you start another");
    sf_links_wake(&tree->links);
    return SF_OK;
}

sf_status sf_tree_wait(sf_tree *tree, int64_t *values, int timeout_ms)
{
    SF_TRY(check_connected(tree));
    double deadline = sf_now_seconds() + timeout_ms / 1000.0;
    sf_lock(&tree->monitor);
    while (is_under_way(tree) && sf_await_within(&tree->monitor, timeout_ms, deadline))
        continue;
    sf_status status = is_under_way(tree)                  ? SF_PENDING
                       : tree->ended < tree->started.round ? sf_error_raise(&tree->broken)
                                                           : SF_OK;
    if (status == SF_OK && values && tree->started.values) {
        memcpy(values, tree->started.values, tree->started.count * sizeof *values);
        /* A gather's values may be large. */
        free(tree->started.values);
        tree->started.values = NULL;
    }
    sf_unlock(&tree->monitor);
    return status;
}

void sf_tree_close(sf_tree *tree)
{
    if (!tree)
        return;
    sf_links_stop(&tree->links);
    sf_threads_join(&tree->thread, tree->has_thread);
    sf_joining_close(&tree->joining);
    sf_links_destroy(&tree->links);
    sf_monitor_destroy(&tree->monitor);
    free(tree->started.values);
    free(tree);
}
