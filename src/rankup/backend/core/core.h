/* The backend's inner loops. What is declared here knows nothing of Python, and runs without the GIL. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* kernels.c */

/* `out` may be `left` or `right`, and none need be aligned. `size` is in bytes. */
typedef void Kernel(const char *left, const char *right, char *out, size_t size);

typedef struct {
    const char *op, *dtype;
    size_t item_size;
    Kernel *run;
} KernelEntry;

typedef struct {
    const char *name;
    const KernelEntry *kernels; /* The last has no `op`. */
} InstructionSet;

enum { MOST_INSTRUCTION_SETS = 3 };

/* Those that this processor has, best first. Returns their number. */
int instruction_sets(InstructionSet found[MOST_INSTRUCTION_SETS]);

/* channel.c */

enum { RING_SLOTS = 16, SMALLEST_RING_MEMORY = 8192 };
/* What a function that returns a count of bytes says once the peer has gone, or has broken the protocol. */
enum { CHANNEL_CLOSED = -1 };

typedef struct Ring Ring;

/* A byte stream that never blocks: a socket, or a ring each way with the socket as their doorbell. */
typedef struct {
    int socket;
    size_t piece; /* The most that one call writes, and the unit of a reduction. */
    atomic_bool closed;
    bool peer_gone;

    Ring *outgoing, *incoming; /* NULL on a plain socket. */
    uint32_t written, read;    /* Slots. Ours are the only counts that we trust. */
    uint32_t room;             /* Slots known to be free. */
    size_t offset;             /* Into the slot that is being read. */

    char *landing; /* Where a socket's piece collects. */
    size_t landed;
} Channel;

void channel_use_rings(Channel *channel, char *memory, size_t size, bool first);
/* With `more`, another write follows at once, and the peer may learn of both together. */
ssize_t channel_write(Channel *channel, const char *data, size_t size, bool more);
ssize_t channel_read(Channel *channel, char *into, size_t size);
/* Point `piece` at the next `size` bytes once all are there, and return `size`. Valid until the release. */
ssize_t channel_borrow(Channel *channel, size_t size, const char **piece);
void channel_release(Channel *channel);
/* Whether a write or read of a ring would now do something. It makes no system call. */
bool ring_is_ready(Channel *channel, bool writing);
/* What to poll the socket for before the next write or read; 0 if there is no need to wait. */
short channel_events(Channel *channel, bool writing);

/* schedule.c */

typedef enum { STEP_SEND, STEP_RECEIVE, STEP_CHECK, STEP_REDUCE, STEP_COPY, STEP_COMBINE } StepKind;

enum { STAMP_BYTES = 16, DIGEST_BYTES = 8 };

/* Memory that stays where it is, or an offset into the buffer that each run brings. */
typedef struct {
    uintptr_t at;
    bool relative;
} Place;

typedef struct Step {
    StepKind kind;
    Channel *channel; /* NULL for a copy or a combination. */
    Kernel *kernel;
    Place data, left, right;
    bool own_first;
    size_t size, done;
    struct Step *after;  /* It touches no offset that this one has not passed. */
    struct Step *next;   /* In the same direction of the same channel. */
    bool is_first;       /* In that direction. */
    bool ends_round;     /* No later step begins until this one and all before it have ended. */
    bool waits_for_step; /* Rather than for its channel. */
} Step;

typedef enum { RUN_WAITING, RUN_DONE, RUN_CLOSED, RUN_MISMATCH } RunState;

typedef struct {
    Step *steps;
    size_t count;
    char *buffer;
    RunState state;
    size_t begun;  /* How many steps' rounds have begun. */
    Step **active; /* The first unfinished step of each direction of each channel. */
    size_t active_count;
    struct pollfd *polled;
    Step *failed;
    double idle; /* Seconds since anything moved. */
} Schedule;

void schedule_start(Schedule *schedule, char *buffer);
/* Go on until the end, a failure, a signal, or `patience` milliseconds of sleep. */
RunState schedule_advance(Schedule *schedule, int patience);
