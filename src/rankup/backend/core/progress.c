/* Who does the engine's work, and when.
 *
 * Its thread serves all connections, whatever the rank is doing. But waking it, and being woken by it, takes
 * far longer than a small message does. So a caller that waits for a message attends: it does the work itself,
 * for as long as frames move. While callers follow each other closely, the thread stands back: no peer wakes
 * it, and it looks in every few milliseconds.
 */
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "engine.h"

static const double NEXT_CALLER_SECONDS = 200e-6;
/* Once frames have moved, the peer is probably at work on a large message. */
static const double MOVING_SPIN_SECONDS = 1e-3;
/* After this a caller sleeps, where signals and deadlines reach it. */
static const double MOST_ATTENDED_SECONDS = 0.05;
enum { LONGEST_NAP_MILLISECONDS = 4, MOST_EVENTS = 64 };

bool engine_init(Engine *engine) {
    pthread_mutex_init(&engine->lock, NULL);
    list_init(&engine->linked), list_init(&engine->events), list_init(&engine->watched), list_init(&engine->ended);
    engine->tickets = (uint64_t)getpid() << 40 ^ (uint64_t)(seconds() * 1e9);
    engine->poller = epoll_create1(EPOLL_CLOEXEC);
    engine->bell = engine->poller < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return engine->bell >= 0;
}

static void close_descriptors(Engine *engine) {
    if (engine->poller >= 0) close(engine->poller);
    if (engine->bell >= 0) close(engine->bell);
    engine->poller = engine->bell = -1;
    engine->closed = true;
}

void engine_close(Engine *engine) {
    if (engine->closed) return;
    for (size_t slot = 0; slot < engine->slots; slot++) group_close(engine, slot);
    for (size_t number = 0; number < engine->numbers; number++) {
        if (engine->connections[number]) connection_unlink(engine, engine->connections[number]);
        free(engine->connections[number]);
    }
    frames_free(&engine->events);
    free(engine->groups), free(engine->connections);
    engine->slots = engine->numbers = 0;
    close_descriptors(engine);
}

void engine_disown(Engine *engine) {
    pthread_mutex_init(&engine->lock, NULL);
    atomic_store(&engine->wanted, 0);
    list_init(&engine->linked), list_init(&engine->events), list_init(&engine->watched), list_init(&engine->ended);
    engine->slots = engine->numbers = 0;
    close_descriptors(engine);
}

void engine_lock(Engine *engine) {
    if (!pthread_mutex_trylock(&engine->lock)) return;
    atomic_fetch_add(&engine->wanted, 1);
    pthread_mutex_lock(&engine->lock);
    atomic_fetch_sub(&engine->wanted, 1);
}

void engine_unlock(Engine *engine) { pthread_mutex_unlock(&engine->lock); }

/* Between two passes. A mutex is not fair, so a thread that waits for it is let in first. */
static bool pause_between(Engine *engine, Spin *spin, double limit) {
    engine_unlock(engine);
    bool again = spin_again(spin, limit);
    for (double until = spin->now + SPIN_SECONDS; atomic_load(&engine->wanted) && seconds() < until;) sched_yield();
    engine_lock(engine);
    return again;
}

void engine_ring(Engine *engine) {
    if (!engine->closed) eventfd_write(engine->bell, 1);
}

static bool has_news(const Engine *engine) { return !is_empty(&engine->events) || !is_empty(&engine->watched); }

void engine_notice(Engine *engine, Connection *connection) {
    bool has_work =
        connection && connection->channel && !(is_empty(&connection->outbox) && is_empty(&connection->pulls));
    if (has_news(engine) || (has_work && !engine->stands_back)) engine_ring(engine);
}

/* Give each connection one go, and return whether anything moved. Rings alone need no system call. */
static bool pass(Engine *engine, bool with_doorbells) {
    struct epoll_event events[MOST_EVENTS];
    int count = with_doorbells || engine->sockets ? epoll_wait(engine->poller, events, MOST_EVENTS, 0) : 0;
    for (int index = 0; index < count; index++) {
        Connection *connection = events[index].data.ptr;
        if (connection->channel->incoming) ring_listen(connection->channel);
        else connection->readable = events[index].events & ~EPOLLOUT;
    }
    bool moved = false;
    FOR_EACH(Connection, connection, &engine->linked) moved |= connection_pump(engine, connection);
    return moved;
}

/* After a pass in which nothing moved: have the poller show any work, and return whether there is none yet. */
static bool arm(Engine *engine) {
    FOR_EACH(Connection, connection, &engine->linked) {
        Channel *channel = connection->channel;
        bool writes = !is_empty(&connection->outbox);
        if (channel->incoming) {
            ring_arm(channel);
            if (ring_is_ready(channel, TO_READ) || (writes && ring_is_ready(channel, TO_WRITE))) return false;
        } else if (writes != connection->polled_for_room) {
            struct epoll_event event = {EPOLLIN | (writes ? EPOLLOUT : 0), {.ptr = connection}};
            epoll_ctl(engine->poller, EPOLL_CTL_MOD, channel->socket, &event);
            connection->polled_for_room = writes;
        }
    }
    return true;
}

/* Return whether it was woken before the time was up. */
static bool doze(Engine *engine, int milliseconds) {
    struct pollfd polled[] = {{engine->bell, POLLIN, 0}, {engine->poller, POLLIN, 0}};
    nfds_t count = engine->stands_back ? 1 : 2;
    engine_unlock(engine);
    int ready;
    /* A caller that attends does it all, and would only be held up. */
    while (!(ready = poll(polled, count, milliseconds)) && count == 1 && engine->attendants) {
        engine->listen = true;
        milliseconds = LONGEST_NAP_MILLISECONDS;
    }
    if (polled[0].revents) eventfd_read(polled[0].fd, &(eventfd_t){0});
    engine_lock(engine);
    return ready;
}

/* Until there is something for Python, or after `patience` milliseconds of sleep if that is not negative. */
void engine_serve(Engine *engine, int patience) {
    Spin spin;
    bool spinning = false;
    engine_lock(engine);
    for (int nap = 0; !engine->closed;) {
        bool moved = pass(engine, true);
        if (engine->summoned || has_news(engine)) break;
        engine->stands_back = engine->attendants || seconds() < engine->attended_until;
        if (engine->stands_back) {
            spinning = false;
            nap += nap < LONGEST_NAP_MILLISECONDS;
        } else if (moved || spinning) {
            if (moved) spin = spin_begin(true);
            spinning = pause_between(engine, &spin, SPIN_SECONDS) && engine->sends + engine->receives;
            continue;
        } else if (arm(engine)) {
            /* Whoever waits for a request releases it, and would lose the GIL to a thread that did so at once. */
            nap = 0;
        } else {
            continue;
        }
        int limit = patience >= 0 ? patience : nap ? nap : is_empty(&engine->ended) ? -1 : LONGEST_NAP_MILLISECONDS;
        if (!doze(engine, limit) && (patience >= 0 || !nap)) break;
    }
    engine->summoned = false;
    engine_unlock(engine);
}

static bool is_open(Request *request) { return atomic_load(&request->state) == REQUEST_OPEN; }

void engine_attend(Engine *engine, Request *request) {
    engine_lock(engine);
    engine->attendants++;
    if (!engine->stands_back) engine_ring(engine);
    engine->stands_back = true;
    Spin spin = spin_begin(true);
    double deadline = spin.now + MOST_ATTENDED_SECONDS, limit = SPIN_SECONDS;
    while (is_open(request) && !engine->closed && spin.now < deadline) {
        if (pass(engine, engine->listen && atomic_exchange(&engine->listen, false))) {
            if (has_news(engine)) engine_ring(engine);
            if (!is_open(request)) break;
            spin = spin_begin(true);
            if (request->size > MOST_INLINE) limit = MOVING_SPIN_SECONDS;
        }
        if (!pause_between(engine, &spin, limit)) break;
    }
    engine->attendants--;
    engine->attended_until = is_open(request) ? 0 : seconds() + NEXT_CALLER_SECONDS;
    if (is_open(request)) engine_ring(engine);
    engine_unlock(engine);
}

void request_sleep(Request *request, double limit) {
    struct timespec timeout = {limit, (limit - (time_t)limit) * 1e9};
    atomic_store(&request->has_sleeper, true);
    if (is_open(request)) syscall(SYS_futex, &request->state, FUTEX_WAIT_PRIVATE, REQUEST_OPEN, &timeout, NULL, 0);
}

void request_wake(Request *request) {
    if (atomic_load(&request->has_sleeper))
        syscall(SYS_futex, &request->state, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}
