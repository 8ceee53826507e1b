/* Spins before a sleep, as transport/waiting.py does, with two refinements that only matter at this speed.
 *
 * A yield is a system call, and makes the spinner late for what it waits for. So it is rare, unless one has
 * lately let another thread run. And one slow yield may be chance, so the time without yields begins short, and
 * grows only while slow ones follow each other closely.
 */
#include <sched.h>
#include <time.h>

#include "core.h"

static const double RARE_YIELD_SECONDS = 8e-6, CROWDED_YIELD_SECONDS = 0.5e-6;
static const double SWITCH_SECONDS = 2.5e-6, CROWDED_SECONDS = 1e-3;
static const double SLOW_YIELD_SECONDS = 1e-3, CALM_SECONDS = 1e-3, CONTENDED_SPIN_SECONDS = 30e-6;
static const double LEAST_CONTENDED_SECONDS = 0.2e-3, MOST_CONTENDED_SECONDS = 0.05;

static _Atomic double crowded_until, contended_until, contended_for;
static _Atomic double calm_for; /* Spent spinning, since the last slow yield. */

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

Spin spin_begin(bool may_yield) {
    double now = seconds();
    return (Spin){now, now, now, may_yield};
}

static double yield(double last_yielded) {
    double before = seconds();
    sched_yield();
    double now = seconds();
    if (now - before > SWITCH_SECONDS) crowded_until = now + CROWDED_SECONDS;
    if (now - before <= SLOW_YIELD_SECONDS) {
        calm_for = calm_for + (now - last_yielded);
        return now;
    }
    double longer = calm_for > CALM_SECONDS ? LEAST_CONTENDED_SECONDS : LEAST_CONTENDED_SECONDS + 4 * contended_for;
    contended_for = longer < MOST_CONTENDED_SECONDS ? longer : MOST_CONTENDED_SECONDS;
    contended_until = now + contended_for;
    calm_for = 0;
    return now;
}

bool spin_again(Spin *spin, double limit) {
    bool contended = spin->now < contended_until;
    double between = spin->now < crowded_until ? CROWDED_YIELD_SECONDS : RARE_YIELD_SECONDS;
    if (spin->may_yield && !contended && spin->now - spin->yielded > between)
        spin->now = spin->yielded = yield(spin->yielded);
    else spin->now = seconds();
    double spun = spin->now - spin->start;
    return spun < limit && !(contended && spun > CONTENDED_SPIN_SECONDS);
}
