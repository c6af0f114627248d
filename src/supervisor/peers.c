/* One thread serves all links, and each handshake has a short-lived thread of its own. */
#include "supervisor/peers.h"

#include "base/system.h"
#include "net/tls.h"
#include "net/wire.h"

#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>

#define BEAT_SECONDS 1.0
#define FAREWELL_SECONDS 1.0
/* The hub gives up first, so that a member which was cut off never rejoins the try that it left. */
#define HUB_SILENCE_SECONDS 6.0
#define MEMBER_SILENCE_SECONDS 8.0

enum { LOOK_MS = 250, MOST_LINKS = 1 << 16, MOST_HANDSHAKES = 256 };
enum { BELL, LISTENER, FIRST_LINK };

struct link {
    struct sf_peers *peers;
    struct sf_channel channel;
    uint32_t rank;
    struct sf_facts heard, sent;
    double silence, sent_at;
    bool has_left, told_farewell;
    struct link *next;
};

struct sf_peers {
    struct sf_key key;
    uint32_t rank;
    int bell, listener;
    pthread_t thread;

    /* These are the thread's. */
    struct link *links;
    size_t link_count;
    struct pollfd *polls;
    uint64_t losses;

    struct sf_monitor monitor; /* guards the rest */
    struct sf_facts own, heard;
    struct link *newcomers;
    size_t handshakes;
    double leave_by; /* 0 until then */
    bool with_farewell;
};

static double silence_limit(const struct sf_peers *self)
{
    return self->rank == 0 ? HUB_SILENCE_SECONDS : MEMBER_SILENCE_SECONDS;
}

static sf_status send_facts(struct link *link, const struct sf_facts *facts, bool farewell)
{
    struct sf_encoder out = sf_frame_begin(SF_FRAME_FACTS);
    sf_put_u32(&out, link->peers->rank);
    sf_put_u32(&out, farewell);
    for (enum sf_fact fact = 0; fact < SF_FACTS; fact++)
        sf_put_u64(&out, facts->of[fact]);
    link->sent = *facts;
    link->sent_at = sf_now_seconds();
    link->told_farewell = farewell;
    return sf_frame_send(&link->channel, &out);
}

static sf_status receive_facts(struct link *link)
{
    struct sf_frame frame;
    struct sf_facts facts;
    SF_TRY(sf_frame_receive(&link->channel, &frame));
    uint32_t rank = sf_get_u32(&frame.in);
    bool farewell = sf_get_u32(&frame.in);
    for (enum sf_fact fact = 0; fact < SF_FACTS; fact++)
        facts.of[fact] = sf_get_u64(&frame.in);
    frame.in.failed |= frame.type != SF_FRAME_FACTS || facts.of[SF_STOP_SIGNAL] >= NSIG;
    SF_TRY(sf_frame_check(&frame));
    link->rank = rank;
    link->has_left = farewell;
    link->heard = facts;
    link->silence = 0;
    return SF_OK;
}

static void free_links(struct link *link)
{
    for (struct link *next; link; link = next) {
        next = link->next;
        sf_channel_close(&link->channel);
        free(link);
    }
}

/* ---- Newcomers at the hub ---- */

static const struct sf_key *find_key(void *context, const char *identity, size_t length)
{
    const struct sf_key *key = context;
    return length == strlen(key->identity) && memcmp(identity, key->identity, length) == 0 ? key
                                                                                           : NULL;
}

static void *greet(void *context)
{
    struct link *link = context;
    struct sf_peers *self = link->peers;
    const struct sf_key *key;
    bool known = sf_tls_accept(&link->channel, find_key, &self->key, &key) == SF_OK &&
                 receive_facts(link) == SF_OK;
    if (!known)
        free_links(link);
    sf_lock(&self->monitor);
    if (known) {
        link->next = self->newcomers;
        self->newcomers = link;
    }
    self->handshakes--;
    eventfd_write(self->bell, 1);
    sf_notify_and_unlock(&self->monitor);
    return NULL;
}

static void accept_one(struct sf_peers *self)
{
    struct link *link = sf_allocate(1, sizeof *link);
    int fd = link ? accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1;
    pthread_t thread;
    if (fd < 0) {
        free(link);
        /* With no descriptor or memory left, the listener would stay ready. */
        sf_sleep(0.01);
        return;
    }
    link->peers = self;
    sf_channel_adopt(&link->channel, fd, HUB_SILENCE_SECONDS);
    sf_lock(&self->monitor);
    bool started = sf_thread_start_small(&thread, "sf-greet", greet, link) == SF_OK;
    self->handshakes += started;
    sf_unlock(&self->monitor);
    if (started)
        pthread_detach(thread);
    else
        free_links(link);
}

/* The caller holds the lock. */
static void admit_newcomers(struct sf_peers *self)
{
    while (self->newcomers) {
        struct link *link = self->newcomers;
        size_t size = (FIRST_LINK + self->link_count + 1) * sizeof *self->polls;
        struct pollfd *polls = self->link_count < MOST_LINKS ? realloc(self->polls, size) : NULL;
        self->newcomers = link->next;
        link->next = polls ? self->links : NULL;
        if (!polls) {
            free_links(link);
            continue;
        }
        self->polls = polls;
        self->links = link;
        self->link_count++;
    }
}

/* ---- The thread ---- */

static void hear(struct sf_peers *self, struct link *link, bool stirs, double seconds)
{
    sf_status status = SF_OK;
    link->silence += seconds;
    while (stirs && status == SF_OK && !link->has_left && sf_channel_stirs(&link->channel, 0))
        status = receive_facts(link);
    if (status == SF_OK && !link->has_left && link->silence <= silence_limit(self))
        return;
    sf_channel_close(&link->channel);
    link->heard.of[SF_FINISHED] = link->heard.of[SF_ENDED] = UINT64_MAX;
    if (!link->has_left)
        self->losses =
            sf_fact_pair((sf_max(self->losses, link->heard.of[SF_LOSSES]) >> 32) + 1, link->rank);
}

static struct sf_facts hear_all(struct sf_peers *self, bool accepting)
{
    struct pollfd *polls = self->polls, *at = polls + FIRST_LINK;
    polls[BELL] = (struct pollfd){.fd = self->bell, .events = POLLIN};
    polls[LISTENER] = (struct pollfd){.fd = accepting ? self->listener : -1, .events = POLLIN};
    for (const struct link *link = self->links; link; link = link->next)
        *at++ = (struct pollfd){.fd = link->channel.open ? link->channel.socket.fd : -1,
                                .events = POLLIN};
    double since = sf_now_seconds();
    poll(polls, FIRST_LINK + self->link_count, LOOK_MS);
    /* Time does not count while this process is suspended, as the others may be too. */
    double seconds = sf_earlier(sf_now_seconds() - since, BEAT_SECONDS);
    eventfd_read(self->bell, &(eventfd_t){0});
    if (polls[LISTENER].revents)
        accept_one(self);

    struct sf_facts heard = SF_NO_FACTS;
    at = polls + FIRST_LINK;
    for (struct link *link = self->links; link; link = link->next, at++) {
        if (link->channel.open)
            hear(self, link, at->revents || sf_tls_has_pending(&link->channel), seconds);
        heard = sf_facts_merge(heard, &link->heard);
    }
    heard.of[SF_LOSSES] = sf_max(heard.of[SF_LOSSES], self->losses);
    return heard;
}

/* Returns whether any link is still open. */
static bool tell_all(struct sf_peers *self, const struct sf_facts *facts, bool farewell)
{
    bool any = false;
    for (struct link *link = self->links; link; link = link->next) {
        bool due = farewell || memcmp(&link->sent, facts, sizeof *facts) != 0 ||
                   sf_now_seconds() - link->sent_at >= BEAT_SECONDS;
        /* What the other side sent before a failure is still to be read, and may be its farewell.
         */
        if (link->channel.open && due && !link->told_farewell)
            (void)send_facts(link, facts, farewell);
        any |= link->channel.open;
    }
    return any;
}

static void *serve(void *context)
{
    struct sf_peers *self = context;
    for (struct sf_facts heard = self->heard;;) {
        sf_lock(&self->monitor);
        if (memcmp(&self->heard, &heard, sizeof heard) != 0)
            kill(getpid(), SIGCHLD);
        self->heard = heard;
        admit_newcomers(self);
        struct sf_facts told = self->rank == 0 ? sf_facts_merge(heard, &self->own) : self->own;
        double leave_by = self->leave_by;
        bool farewell = self->with_farewell, accepting = self->handshakes < MOST_HANDSHAKES;
        sf_unlock(&self->monitor);
        /* After a farewell the other side closes first, or a reset might overtake the message. */
        bool any = tell_all(self, &told, farewell);
        if (leave_by > 0 && (!farewell || !any || sf_now_seconds() > leave_by))
            return NULL;
        heard = hear_all(self, accepting);
    }
}

/* ---- For the supervisor ---- */

static sf_status join(struct sf_peers *self, const union sf_address *hub)
{
    struct link *link = self->newcomers = sf_allocate(1, sizeof *link);
    SF_CHECK_MEMORY(link);
    link->peers = self;
    SF_TRY(sf_channel_connect(&link->channel, hub, MEMBER_SILENCE_SECONDS));
    SF_TRY(sf_tls_connect(&link->channel, &self->key));
    SF_TRY(send_facts(link, &self->own, false));
    SF_TRY(receive_facts(link));
    self->heard = link->heard;
    return SF_OK;
}

static sf_status start(struct sf_peers *self, struct sf_invitation *invitation)
{
    SF_TRY(sf_key_of_secret("supervisor", invitation->secret, &self->key));
    SF_CHECK_MEMORY(self->polls = sf_allocate(FIRST_LINK, sizeof *self->polls));
    if ((self->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return sf_fail_errno(errno, "cannot make an eventfd");
    sf_status status = self->rank == 0 ? sf_listen(&invitation->hub, &self->listener)
                                       : join(self, &invitation->hub);
    if (self->rank > 0)
        SF_TRY(sf_in_context(status,
                             "cannot reach rank 0's supervisor at %s, which a firewall must allow",
                             sf_address_text(&invitation->hub).text));
    SF_TRY(status);
    return sf_thread_start(&self->thread, "sf-peers", serve, self);
}

static void free_peers(struct sf_peers *self)
{
    free_links(self->links);
    if (self->listener >= 0)
        close(self->listener);
    sf_lock(&self->monitor);
    while (self->handshakes > 0)
        sf_await(&self->monitor);
    sf_unlock(&self->monitor);
    free_links(self->newcomers);
    if (self->bell >= 0)
        close(self->bell);
    sf_monitor_destroy(&self->monitor);
    free(self->polls);
    free(self);
}

sf_status sf_peers_meet(struct sf_invitation *invitation, struct sf_peers **peers)
{
    struct sf_peers *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    *self = (struct sf_peers){
        .rank = invitation->rank, .bell = -1, .listener = -1, .heard = SF_NO_FACTS};
    sf_monitor_init(&self->monitor);
    sf_status status = start(self, invitation);
    if (status == SF_OK)
        *peers = self;
    else
        free_peers(self);
    return status;
}

void sf_peers_tell(struct sf_peers *self, const struct sf_facts *own)
{
    if (!self)
        return;
    sf_lock(&self->monitor);
    self->own = *own;
    sf_unlock(&self->monitor);
    eventfd_write(self->bell, 1);
}

struct sf_facts sf_peers_heard(struct sf_peers *self)
{
    if (!self)
        return SF_NO_FACTS;
    sf_lock(&self->monitor);
    struct sf_facts heard = self->heard;
    sf_unlock(&self->monitor);
    return heard;
}

void sf_peers_leave(struct sf_peers *self, bool with_farewell)
{
    if (!self)
        return;
    sf_lock(&self->monitor);
    self->leave_by = sf_now_seconds() + FAREWELL_SECONDS;
    self->with_farewell = with_farewell;
    sf_unlock(&self->monitor);
    eventfd_write(self->bell, 1);
    pthread_join(self->thread, NULL);
    free_peers(self);
}
