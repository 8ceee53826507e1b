/* The progress engine: the frames and messages of all groups, over one connection to each peer process.
 *
 * frames.py gives the protocol, and engine.py does the same in Python. Nothing here knows of Python. Whoever
 * holds the lock may do any of the work: a caller that waits for a message, or else the engine's thread.
 */
#pragma once

#include <pthread.h>

#include "core.h"

/* A circular list. Its head is a node too, and a node that is in no list points at itself. */
typedef struct Node {
    struct Node *before, *after;
} Node;

static inline void list_init(Node *node) { node->before = node->after = node; }
static inline bool is_empty(const Node *list) { return list->after == list; }

static inline void list_remove(Node *node) {
    node->before->after = node->after, node->after->before = node->before;
    list_init(node);
}

/* Before `place`: at the end, if that is the head. */
static inline void list_insert(Node *place, Node *node) {
    *node = (Node){place->before, place};
    place->before = place->before->after = node;
}

/* Move all of `list` to `to`, which is a new head. */
static inline void list_move(Node *list, Node *to) {
    list_insert(list, to);
    list_remove(list);
}

/* For a `Type` that begins with its node. The loop may remove its present item. */
#define FOR_EACH(Type, item, list)                       \
    for (Type *item = (Type *)(list)->after, *following; \
         following = (Type *)((Node *)item)->after, (Node *)item != (list); item = following)

enum { LOST = -2, MISMATCH, OFFER = 1, ACCEPT, DATA, RECEIPT };
enum { MOST_INLINE = 64 * 1024, MOST_PAYLOAD = 65 * 1024, CHUNK = 1024 * 1024, ANY_SOURCE = -1 };

typedef struct {
    uint32_t slot, source;
    int32_t kind;
    uint32_t dtype;
    int64_t number, tag;
    uint64_t size, total; /* Of the payload, and of the message that is offered. */
} Header;

/* Where a large message lies in its sender. It is there for as long as `*ticket_at` is `ticket`. */
typedef struct {
    uint64_t data, ticket_at, ticket;
} Remote;

typedef struct Request Request;

/* One that is to be written, an offer that waits for its recv, or an event for Python. */
typedef struct {
    Node node;
    int connection;
    Header header;
    size_t done;      /* Of the header and the payload. */
    Request *request; /* The send whose memory the payload is, if it is not `own`. */
    char *payload;
    char own[];
} Frame;

typedef struct {
    Node node; /* In the engine's `linked`, while it has a channel. */
    int number;
    Channel *channel;
    pid_t pid; /* Of the peer, while its memory seems readable. */
    bool readable, polled_for_room;
    Node outbox, pulls;

    Header header; /* Of the frame that is being read. */
    size_t filled;
    /* Where its payload goes. With neither, it is skipped. */
    Request *receiver;
    Frame *frame;
} Connection;

typedef struct {
    Connection *connection;
    uint32_t slot;
} Peer;

typedef struct {
    int rank, size;
    uint32_t slot;
    int64_t posted;
    Node sends, unmatched, matched, offers;
    Peer peers[];
} Group;

typedef enum { REQUEST_OPEN, REQUEST_DONE, REQUEST_CANCELLED } RequestState;

struct Request {
    Node node; /* In a list of its group while it is open, then in one of the engine. */
    Node pull;
    atomic_uint state;
    atomic_bool has_sleeper;
    bool sending, watched;
    Group *group;
    int peer;
    uint32_t dtype;
    int64_t number, tag;
    char *data;
    size_t size, done;
    Frame *frame;            /* The one in an outbox that points into `data`. */
    _Atomic uint64_t ticket; /* Of a send. */
    int64_t offer;           /* Of a recv: the number of the send that it has matched, */
    Remote remote;           /* and where to pull that from. */
};

typedef struct {
    pthread_mutex_t lock;
    atomic_int wanted; /* How many threads wait for the lock. */
    int poller, bell;
    bool closed;
    void **groups, **connections; /* By slot and by number. */
    size_t slots, numbers;
    Node linked;
    int sockets, sends, receives; /* Linked connections that are not rings, and open requests. */
    uint64_t tickets;
    Node events;         /* For the thread to hand to Python, */
    Node watched, ended; /* like these requests. The last, anyone with the GIL may release. */

    bool summoned;    /* The thread is to return to Python. */
    bool stands_back; /* It takes naps, and so need not be told of work. True whenever a caller attends. */
    atomic_int attendants;
    atomic_bool listen; /* The next pass is to look at the doorbells too, which show a peer's end. */
    double attended_until;
} Engine;

/* connection.c */

/* With room for the payload, unless it is to be that of `request`. An engine without memory aborts. */
Frame *frame_new(int connection, Header header, const void *payload, Request *request);
void frames_free(Node *frames);
Connection *connection_at(Engine *engine, int number);
/* Make room for `index` in a table, and return its place. */
void **table_place(void ***table, size_t *size, size_t index);
bool connection_link(Engine *engine, Connection *connection, Channel *channel);
void connection_unlink(Engine *engine, Connection *connection);
/* Queue a frame, and write its start at once if it is first. */
void connection_post(Connection *connection, Frame *frame);
/* Move up to a piece each way, and return whether anything moved. */
bool connection_pump(Engine *engine, Connection *connection);

/* matching.c */

Group *group_at(Engine *engine, uint32_t slot);
Group *group_open(Engine *engine, uint32_t slot, int rank, int size);
void group_close(Engine *engine, uint32_t slot);
void request_post(Engine *engine, Group *group, Request *request);
void request_end(Engine *engine, Request *request, RequestState state);
/* For a frame of a message: say where its payload goes, and return whether it keeps to the protocol. */
bool message_frame_begins(Engine *engine, Connection *connection);
void message_frame_ends(Engine *engine, Connection *connection);
/* The send's frame is out. */
void message_written(Request *request);
void message_pull(Engine *engine, Connection *connection);

/* progress.c */

bool engine_init(Engine *engine);
void engine_close(Engine *engine);
/* In a forked child: close the descriptors, and touch nothing that another thread may have been changing. */
void engine_disown(Engine *engine);
void engine_lock(Engine *engine);
void engine_unlock(Engine *engine);
/* Wake the thread. */
void engine_ring(Engine *engine);
/* See that work which a caller leaves behind gets done. */
void engine_notice(Engine *engine, Connection *connection);
/* Call these three without the lock. */
void engine_serve(Engine *engine, int patience);
void engine_attend(Engine *engine, Request *request);
void request_sleep(Request *request, double limit);

void request_wake(Request *request);
