/* Spins before a sleep, as transport/waiting.py does. A yield is a system call, and makes the spinner late for
 * what it waits for. So it is rare, unless one has lately let another thread run.
 */
#include <sched.h>
#include <time.h>

#include "core.h"

static const double CONTENDED_SPIN_SECONDS = 30e-6, SLOW_YIELD_SECONDS = 1e-3, CONTENDED_SECONDS = 0.05;
static const double RARE_YIELD_SECONDS = 8e-6, CROWDED_YIELD_SECONDS = 0.5e-6;
static const double SWITCH_SECONDS = 2.5e-6, CROWDED_SECONDS = 1e-3;

static _Atomic double contended_until, crowded_until;

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static bool is_before(double now, _Atomic double *end) { return now < atomic_load_explicit(end, memory_order_relaxed); }

Spin spin_begin(bool may_yield) {
    double now = seconds();
    return (Spin){now, now, now, may_yield};
}

bool spin_again(Spin *spin, double limit) {
    double before = spin->now;
    bool contended = is_before(before, &contended_until);
    double between = is_before(before, &crowded_until) ? CROWDED_YIELD_SECONDS : RARE_YIELD_SECONDS;
    if (spin->may_yield && !contended && before - spin->yielded > between) {
        before = seconds();
        sched_yield();
        spin->yielded = spin->now = seconds();
        if (spin->now - before > SWITCH_SECONDS)
            atomic_store_explicit(&crowded_until, spin->now + CROWDED_SECONDS, memory_order_relaxed);
        if (spin->now - before > SLOW_YIELD_SECONDS)
            atomic_store_explicit(&contended_until, spin->now + CONTENDED_SECONDS, memory_order_relaxed);
    } else {
        spin->now = seconds();
    }
    double spun = spin->now - spin->start;
    return spun < limit && !(contended && spun > CONTENDED_SPIN_SECONDS);
}
