/* Runs rounds of transfers, as transport/exchange.py runs one. */
#include <poll.h>
#include <string.h>

#include "core.h"

static const double BRIEF_SPIN_SECONDS = 20e-6; /* Less than it takes to wake another thread. */
enum { COPIED_BACK = 4 * GRAIN }; /* At a time, so that the copy overlaps with the next loads. */

static char *address(const Schedule *schedule, Place place) {
    return place.buffer < 0 ? (char *)place.at : schedule->buffers[place.buffer].at + place.at;
}

static Bytes rest_of(const Schedule *schedule, const Step *step) {
    return (Bytes){address(schedule, step->data) + step->done, step->size - step->done};
}

/* A short step, such as a stamp, goes out together with the start of the next. */
static ssize_t send_piece(Schedule *schedule, Step *step) {
    bool is_head =
        step->kind == STEP_SEND && step->size <= HEAD_BYTES && !step->after && step->next && !step->next->after;
    Step *body = is_head ? step->next : step;
    Bytes head = is_head ? rest_of(schedule, step) : (Bytes){0}, piece = rest_of(schedule, body);
    piece.size = smaller(piece.size, step->channel->piece);
    step->waits_for_step = body->after && body->after->done < body->done + piece.size;
    if (step->waits_for_step) return 0;
    ssize_t count = (body->kind == STEP_LEND ? ring_lend : channel_write)(step->channel, head, piece);
    if (!is_head || count <= (ssize_t)head.size) return count;
    body->done += count - head.size;
    return head.size;
}

static void combine(const Step *step, const char *own, const char *theirs, char *out, size_t size) {
    step->kernel(step->own_first ? own : theirs, step->own_first ? theirs : own, out, size);
}

static ssize_t reduce_piece(Schedule *schedule, Step *step) {
    Bytes out = rest_of(schedule, step);
    char *theirs, *own = address(schedule, step->left) + step->done;
    ssize_t count = channel_peek(step->channel, smaller(out.size, GRAIN), out.size, &theirs);
    step->waits_for_step = false;
    if (count <= 0) return count;
    size_t size = step->after ? smaller(count, step->after->done - step->done) : (size_t)count;
    if (size < out.size) size -= size % GRAIN;
    if ((step->waits_for_step = !size)) return 0;
    if (step->kind == STEP_REDUCE) {
        combine(step, own, theirs, out.at, size);
        channel_skip(step->channel, size);
        return size;
    }
    for (size_t at = 0; at < size; at += COPIED_BACK) {
        size_t part = smaller(size - at, COPIED_BACK);
        combine(step, own + at, theirs + at, out.at + at, part);
        memcpy(theirs + at, out.at + at, part);
    }
    ring_hand_back(step->channel);
    return size;
}

/* Move up to one piece without blocking, and return the number of bytes. */
static ssize_t move(Schedule *schedule, Step *step) {
    if (step->need == TO_WRITE) return send_piece(schedule, step);
    if (step->kernel) return reduce_piece(schedule, step);
    Bytes into = rest_of(schedule, step);
    if (step->need == TO_READ) return channel_read(step->channel, into.at, into.size);
    step->waits_for_step = !step->channel->lent;
    return step->waits_for_step ? 0 : ring_take_back(step->channel, into.at, into.size);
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
        while (step && step->done == step->size) step = step->next;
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
        if (step->is_first) schedule->active[schedule->active_count++] = step;
        else if (step->kind == STEP_COPY) memmove(data, left, step->size);
        else if (step->kind == STEP_COMBINE) step->kernel(left, address(schedule, step->right), data, step->size);
        else if (step->kind == STEP_COMPARE && memcmp(data, left, step->size)) schedule->state = RUN_MISMATCH;
    } while (!step->ends_round);
}

static bool any_is_ready(Schedule *schedule) {
    nfds_t sockets = 0;
    for (size_t index = 0; index < schedule->active_count; index++) {
        Step *step = schedule->active[index];
        if (step->waits_for_step) continue;
        if (!step->channel->incoming)
            schedule->polled[sockets++] =
                (struct pollfd){step->channel->socket, step->need == TO_WRITE ? POLLOUT : POLLIN, 0};
        else if (ring_is_ready(step->channel, step->need))
            return true;
    }
    return sockets && poll(schedule->polled, sockets, 0) > 0;
}

static bool spin(Schedule *schedule, bool briefly) {
    Spin spin = spin_begin(!briefly);
    while (!any_is_ready(schedule))
        if (!spin_again(&spin, briefly ? BRIEF_SPIN_SECONDS : SPIN_SECONDS)) return false;
    return true;
}

/* Return whether there may be something to do. */
static bool doze(Schedule *schedule, int patience) {
    nfds_t count = 0;
    for (size_t index = 0; index < schedule->active_count; index++) {
        Step *step = schedule->active[index];
        if (step->waits_for_step) continue;
        short events = channel_events(step->channel, step->need);
        if (!events) return true;
        schedule->polled[count++] = (struct pollfd){step->channel->socket, events, 0};
    }
    double since = seconds();
    int ready = poll(schedule->polled, count, patience);
    schedule->idle += seconds() - since;
    return ready > 0;
}

void schedule_start(Schedule *schedule) {
    schedule->state = RUN_WAITING;
    schedule->begun = schedule->active_count = 0;
    schedule->idle = 0;
    schedule->failed = NULL;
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
            has_spun = !spin(schedule, !patience);
        } else if (!patience || !doze(schedule, patience)) {
            break;
        }
    }
    return schedule->state;
}
