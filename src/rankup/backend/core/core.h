/* The backend's inner loops. What is declared here knows nothing of Python, and runs without the GIL. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

typedef struct {
    char *at;
    size_t size;
} Bytes;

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

/* waiting.c */

static const double SPIN_SECONDS = 200e-6;

typedef struct {
    double start, now, yielded;
    bool may_yield;
} Spin;

double seconds(void);
Spin spin_begin(bool may_yield);
/* Pause between two looks. Returns false once it is better to sleep, at the latest after `limit` seconds. */
bool spin_again(Spin *spin, double limit);

/* channel.c */

enum { RING_SLOTS = 16, SMALLEST_RING_MEMORY = 16384, HEAD_BYTES = 56 };
/* Data is reduced in multiples of this, so that no element takes another path through a kernel by chance. */
enum { GRAIN = 256 };
/* What a function that returns a count of bytes says once the peer has gone, or has broken the protocol. */
enum { CHANNEL_CLOSED = -1 };

typedef enum { TO_READ, TO_WRITE, TO_TAKE_BACK } Need;

typedef struct Ring Ring;

/* A byte stream that never blocks: a socket, or a ring each way with the socket as their doorbell. */
typedef struct {
    int socket;
    size_t piece; /* The most that a slot holds, or that is reduced at a time. */
    atomic_bool closed;
    bool peer_gone;
    size_t offset; /* Into the slot that is being read, or into `landing`. */

    Ring *outgoing, *incoming; /* NULL on a plain socket. */
    uint32_t written, read;    /* Slots. Ours are the only counts that we trust. */
    uint32_t room;             /* Slots known to be free. */
    uint32_t lent;             /* The latest slots written, whose contents are yet to be taken back. */

    char *landing; /* What has been taken off a socket, up to `landed`. */
    size_t landed;
} Channel;

void channel_use_rings(Channel *channel, char *memory, size_t size, bool first);
/* Write the start of `head` and `body` in one go. The head has at most HEAD_BYTES. */
ssize_t channel_write(Channel *channel, Bytes head, Bytes body);
ssize_t channel_read(Channel *channel, char *into, size_t size);
/* Point `next` at the next bytes where they lie, once there are `least`, and return how many, up to `most`. */
ssize_t channel_peek(Channel *channel, size_t least, size_t most, char **next);
void channel_skip(Channel *channel, size_t count);
/* Rings only. A slot that is lent, the peer overwrites where it has peeked, and hands back. */
ssize_t ring_lend(Channel *channel, Bytes head, Bytes body);
void ring_hand_back(Channel *channel);
ssize_t ring_take_back(Channel *channel, char *into, size_t size);
/* Whether the need would be met now. It makes no system call. */
bool ring_is_ready(Channel *channel, Need need);
/* Empty the doorbell, and return whether it had rung. */
bool ring_listen(Channel *channel);
/* Ask the peer to ring the doorbell. Look at the ring once more before sleeping. */
void ring_arm(Channel *channel);
/* After an attempt that moved nothing: what to poll the socket for, or 0 if there is no need to wait. */
short channel_events(Channel *channel, Need need);

/* schedule.c */

typedef enum {
    STEP_SEND,
    STEP_RECEIVE,
    STEP_CHECK,
    STEP_REDUCE,
    STEP_LEND,
    STEP_REDUCE_LENT,
    STEP_TAKE_BACK,
    /* These need no channel. */
    STEP_COPY,
    STEP_COMBINE,
    STEP_COMPARE,
} StepKind;

enum { STAMP_BYTES = 16, DIGEST_BYTES = 8, MOST_BUFFERS = 64 };

/* An offset into one of the buffers that each run brings, or, with a `buffer` of -1, an address. */
typedef struct {
    uintptr_t at;
    int buffer;
} Place;

typedef struct Step {
    StepKind kind;
    Need need;
    Channel *channel;
    Kernel *kernel;
    Place data, left, right;
    size_t size, done;
    struct Step *after;  /* It touches no offset that this one has not passed. */
    struct Step *next;   /* With the same need of the same channel. */
    bool is_first;       /* Of those. */
    bool own_first;
    bool ends_round;     /* No later step begins until this one and all before it have ended. */
    bool waits_for_step; /* Rather than for its channel. */
} Step;

typedef enum { RUN_WAITING, RUN_DONE, RUN_CLOSED, RUN_MISMATCH } RunState;

typedef struct {
    Step *steps;
    size_t count;
    Bytes *buffers;
    size_t buffer_count;
    RunState state;
    size_t begun;  /* How many steps' rounds have begun. */
    Step **active; /* The first unfinished step for each need of each channel. */
    size_t active_count;
    struct pollfd *polled;
    Step *failed;
    double idle; /* Seconds since anything moved. */
} Schedule;

/* Set the addresses of the buffers first. */
void schedule_start(Schedule *schedule);
/* Go on until the end, a failure, a signal, or `patience` milliseconds of sleep. With 0, it barely waits. */
RunState schedule_advance(Schedule *schedule, int patience);
