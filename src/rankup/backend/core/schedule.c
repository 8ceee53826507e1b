/* Runs rounds of transfers, as transport/exchange.py runs one, and waits as transport/waiting.py does. */
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <time.h>

#include "core.h"

static const double SPIN_SECONDS = 200e-6, CONTENDED_SPIN_SECONDS = 30e-6;
static const double SLOW_YIELD_SECONDS = 1e-3, CONTENDED_SECONDS = 0.05;
static const double BEFORE_YIELD_SECONDS = 1e-6;

static _Atomic double contended_until;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static char *address(const Schedule *schedule, Place place) {
    return place.relative ? schedule->buffer + place.at : (char *)place.at;
}

/* Move up to one piece without blocking, and return the number of bytes. */
static ssize_t move(Schedule *schedule, Step *step) {
    Channel *channel = step->channel;
    char *data = address(schedule, step->data) + step->done;
    size_t rest = step->size - step->done, size = smaller(rest, channel->piece);
    bool held_back = step->after && step->after->done < step->done + size;
    switch (step->kind) {
    case STEP_SEND:
        step->waits_for_step = held_back;
        return held_back ? 0 : channel_write(channel, data, size, size == rest && step->next && !step->next->after);
    case STEP_REDUCE: {
        /* Take the piece off the channel even if it cannot be used yet: the peer may be stuck until then. */
        const char *piece, *own = address(schedule, step->left) + step->done;
        ssize_t count = channel_borrow(channel, size, &piece);
        step->waits_for_step = count > 0 && held_back;
        if (count <= 0 || held_back) return count < 0 ? count : 0;
        step->kernel(step->own_first ? own : piece, step->own_first ? piece : own, data, size);
        channel_release(channel);
        return size;
    }
    default:
        return channel_read(channel, data, rest);
    }
}

/* The stamp is compared as soon as it is there: if it differs, the rest may never come. */
static bool shows_mismatch(Schedule *schedule, Step *step, size_t count) {
    return step->kind == STEP_CHECK && step->done < STAMP_BYTES && step->done + count >= STAMP_BYTES &&
           memcmp(address(schedule, step->data), address(schedule, step->left), STAMP_BYTES);
}

/* Give each active step a turn, and return whether any moved. */
static bool take_turns(Schedule *schedule) {
    bool moved = false;
    size_t kept = 0;
    for (size_t index = 0; index < schedule->active_count; index++) {
        Step *step = schedule->active[index];
        ssize_t count = move(schedule, step);
        if (count < 0 || shows_mismatch(schedule, step, count)) {
            schedule->failed = step;
            schedule->state = count < 0 ? RUN_CLOSED : RUN_MISMATCH;
            return true;
        }
        moved |= count > 0;
        step->done += count;
        if (step->done == step->size) step = step->next;
        if (step) schedule->active[kept++] = step;
    }
    schedule->active_count = kept;
    return moved;
}

static void begin_round(Schedule *schedule) {
    Step *step;
    do {
        step = &schedule->steps[schedule->begun++];
        char *data = address(schedule, step->data), *left = address(schedule, step->left);
        if (step->kind == STEP_COPY) memmove(data, left, step->size);
        else if (step->kind == STEP_COMBINE) step->kernel(left, address(schedule, step->right), data, step->size);
        else if (step->is_first) schedule->active[schedule->active_count++] = step;
    } while (!step->ends_round);
}

static bool any_is_ready(Schedule *schedule) {
    nfds_t sockets = 0;
    for (size_t index = 0; index < schedule->active_count; index++) {
        Step *step = schedule->active[index];
        bool writing = step->kind == STEP_SEND;
        if (step->waits_for_step) continue;
        if (!step->channel->incoming)
            schedule->polled[sockets++] = (struct pollfd){step->channel->socket, writing ? POLLOUT : POLLIN, 0};
        else if (ring_is_ready(step->channel, writing))
            return true;
    }
    return sockets && poll(schedule->polled, sockets, 0) > 0;
}

static bool spin(Schedule *schedule) {
    double start = seconds(), now = start;
    bool contended = start < atomic_load_explicit(&contended_until, memory_order_relaxed);
    while (now - start < (contended ? CONTENDED_SPIN_SECONDS : SPIN_SECONDS)) {
        if (any_is_ready(schedule)) return true;
        if (!contended && now - start > BEFORE_YIELD_SECONDS) sched_yield();
        double before = now;
        now = seconds();
        if (now - before > SLOW_YIELD_SECONDS)
            atomic_store_explicit(&contended_until, now + CONTENDED_SECONDS, memory_order_relaxed);
    }
    return false;
}

/* Return whether there may be something to do. */
static bool doze(Schedule *schedule, int patience) {
    nfds_t count = 0;
    for (size_t index = 0; index < schedule->active_count; index++) {
        Step *step = schedule->active[index];
        if (step->waits_for_step) continue;
        short events = channel_events(step->channel, step->kind == STEP_SEND);
        if (!events) return true;
        schedule->polled[count++] = (struct pollfd){step->channel->socket, events, 0};
    }
    double since = seconds();
    int ready = poll(schedule->polled, count, patience);
    schedule->idle += seconds() - since;
    return ready > 0;
}

void schedule_start(Schedule *schedule, char *buffer) {
    schedule->buffer = buffer;
    schedule->state = RUN_WAITING;
    schedule->begun = schedule->active_count = 0;
    schedule->idle = 0;
    for (Step *step = schedule->steps; step < schedule->steps + schedule->count; step++) step->done = 0;
}

RunState schedule_advance(Schedule *schedule, int patience) {
    bool has_spun = false;
    while (schedule->state == RUN_WAITING) {
        if (!schedule->active_count) {
            if (schedule->begun == schedule->count) schedule->state = RUN_DONE;
            else begin_round(schedule);
        } else if (take_turns(schedule)) {
            schedule->idle = 0;
            has_spun = false;
        } else if (!has_spun) {
            has_spun = !spin(schedule);
        } else if (!doze(schedule, patience)) {
            break;
        }
    }
    return schedule->state;
}
