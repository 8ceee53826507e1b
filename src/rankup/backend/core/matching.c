/* Matches sends and receives, and takes each message through the steps that frames.py gives.
 *
 * On one host there is a second way for a large message: the receiver pulls it out of the sender's memory. That
 * is one copy where the ring takes two, but the ring has both processes copy at once. So a receiver pulls only
 * while it has sends of its own to attend to. Wherever pulling fails, the message is accepted as usual.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>

#include "engine.h"

Group *group_at(Engine *engine, uint32_t slot) { return slot < engine->slots ? engine->groups[slot] : NULL; }

Group *group_open(Engine *engine, uint32_t slot, int rank, int size) {
    Group *group = calloc(1, sizeof(Group) + size * sizeof(Peer));
    if (!group) return NULL;
    group->rank = rank, group->size = size, group->slot = slot;
    list_init(&group->sends), list_init(&group->unmatched), list_init(&group->matched), list_init(&group->offers);
    return *table_place(&engine->groups, &engine->slots, slot) = group;
}

void group_close(Engine *engine, uint32_t slot) {
    Group *group = group_at(engine, slot);
    if (!group) return;
    Node *lists[] = {&group->sends, &group->unmatched, &group->matched};
    for (int index = 0; index < 3; index++)
        FOR_EACH(Request, request, lists[index]) request_end(engine, request, REQUEST_CANCELLED);
    frames_free(&group->offers);
    free(group);
    engine->groups[slot] = NULL;
}

static Connection *connection_of(const Request *request) { return request->group->peers[request->peer].connection; }

/* From here on nothing touches the request's memory, which its owner may change or free. */
void request_end(Engine *engine, Request *request, RequestState state) {
    if (request->peer != ANY_SOURCE && connection_of(request)->receiver == request)
        connection_of(request)->receiver = NULL;
    Frame *frame = request->frame;
    if (frame) { /* It may be half written, so it must go out whole. */
        Frame *copy = frame_new(frame->connection, frame->header, frame->payload, NULL);
        copy->done = frame->done;
        list_insert(&frame->node, &copy->node);
        list_remove(&frame->node);
        free(frame);
        request->frame = NULL;
    }
    atomic_store(&request->ticket, 0);
    atomic_thread_fence(memory_order_seq_cst);
    --*(request->sending ? &engine->sends : &engine->receives);
    list_remove(&request->pull);
    list_remove(&request->node);
    list_insert(request->watched ? &engine->watched : &engine->ended, &request->node);
    atomic_store(&request->state, state);
    request_wake(request);
}

static Frame *frame_of(const Request *request, int kind, size_t size, const void *payload, Request *owner) {
    Group *group = request->group;
    int64_t number = request->sending ? request->number : request->offer;
    Header header = {
        group->peers[request->peer].slot, group->rank, kind, request->dtype, number, request->tag, size, request->size};
    return frame_new(connection_of(request)->number, header, payload, owner);
}

static void answer(Request *request, int kind) {
    connection_post(connection_of(request), frame_of(request, kind, 0, NULL, NULL));
}

static Request *send_numbered(Group *group, int peer, int64_t number) {
    FOR_EACH(Request, request, &group->sends)
        if (request->number == number && request->peer == peer) return request;
    return NULL;
}

/* In chunks, so that the frames of other groups, and news of a failure, need not wait for all of it. */
static void queue_chunk(Request *request) {
    size_t size = smaller(request->size - request->done, CHUNK);
    list_insert(&connection_of(request)->outbox,
                &frame_of(request, DATA, size, request->data + request->done, request)->node);
    request->done += size;
}

void message_written(Request *request) {
    if (request->done && request->done < request->size) queue_chunk(request);
}

static void deliver(Engine *engine, Request *request) {
    answer(request, RECEIPT);
    request_end(engine, request, REQUEST_DONE);
}

static bool matches(const Request *request, const Header *offer) {
    return request->tag == offer->tag && (request->peer == ANY_SOURCE || request->peer == (int)offer->source);
}

static bool fits(const Request *request, const Header *offer) {
    return request->dtype == offer->dtype && request->size == offer->total;
}

static Request *first_match(Group *group, const Header *offer) {
    FOR_EACH(Request, request, &group->unmatched)
        if (matches(request, offer)) return request;
    return NULL;
}

static void pair(Request *request, const Header *offer) {
    request->peer = offer->source;
    list_remove(&request->node);
    list_insert(&request->group->matched, &request->node);
    if (fits(request, offer)) request->offer = offer->number;
}

/* It frees the offer. */
static void take(Engine *engine, Request *request, Frame *offer) {
    Group *group = request->group;
    Header *header = &offer->header;
    pair(request, header);
    Connection *connection = connection_of(request);
    if (!fits(request, header)) {
        uint64_t both[] = {header->dtype, header->total, request->dtype, request->size};
        Header event = {group->slot, header->source, MISMATCH, .number = header->tag, .size = sizeof both};
        list_insert(&engine->events, &frame_new(connection->number, event, both, NULL)->node);
    } else if (request->peer == group->rank) {
        Request *send = send_numbered(group, group->rank, header->number);
        if (send) {
            if (request->size) memmove(request->data, send->data, request->size);
            request_end(engine, send, REQUEST_DONE);
            request_end(engine, request, REQUEST_DONE);
        }
    } else if (header->size == header->total) {
        if (request->size) memcpy(request->data, offer->own, request->size);
        deliver(engine, request);
    } else if (header->size && connection->pid && engine->sends) {
        memcpy(&request->remote, offer->own, sizeof(Remote));
        list_insert(&connection->pulls, &request->pull);
    } else {
        answer(request, ACCEPT);
    }
    free(offer);
}

static void on_offer(Engine *engine, Group *group, Frame *offer) {
    Request *request = first_match(group, &offer->header);
    if (request) take(engine, request, offer);
    else list_insert(&group->offers, &offer->node);
}

static void post_send(Engine *engine, Request *request) {
    Connection *connection = connection_of(request);
    if (request->peer == request->group->rank) {
        on_offer(engine, request->group, frame_of(request, OFFER, 0, NULL, NULL));
    } else if (request->size <= MOST_INLINE) {
        connection_post(connection,
                        frame_of(request, OFFER, request->size, request->data, request->size ? request : NULL));
    } else if (connection->channel && connection->channel->incoming) {
        Remote remote = {(uintptr_t)request->data, (uintptr_t)&request->ticket, ++engine->tickets};
        atomic_store(&request->ticket, remote.ticket);
        connection_post(connection, frame_of(request, OFFER, sizeof remote, &remote, NULL));
    } else {
        connection_post(connection, frame_of(request, OFFER, 0, NULL, NULL));
    }
}

static void post_recv(Engine *engine, Request *request) {
    FOR_EACH(Frame, offer, &request->group->offers) {
        if (!matches(request, &offer->header)) continue;
        list_remove(&offer->node);
        take(engine, request, offer);
        return;
    }
}

void request_post(Engine *engine, Group *group, Request *request) {
    request->group = group;
    request->number = ++group->posted;
    list_init(&request->pull);
    list_insert(request->sending ? &group->sends : &group->unmatched, &request->node);
    ++*(request->sending ? &engine->sends : &engine->receives);
    (request->sending ? post_send : post_recv)(engine, request);
    engine_notice(engine, request->peer == ANY_SOURCE ? NULL : connection_of(request));
}

/* A seccomp filter may answer the call with a kill, so none is made under one. The ticket is read last: if it
 * still holds, the send was open all the while, and the pid was the sender's. */
void message_pull(Engine *engine, Connection *connection) {
    Request *request = (Request *)((char *)connection->pulls.after - offsetof(Request, pull));
    Remote *remote = &request->remote;
    size_t size = smaller(request->size - request->done, CHUNK);
    uint64_t ticket = 0;
    struct iovec ours[] = {{request->data + request->done, size}, {&ticket, sizeof ticket}};
    struct iovec theirs[] = {{(void *)(uintptr_t)(remote->data + request->done), size},
                             {(void *)(uintptr_t)remote->ticket_at, sizeof ticket}};
    if (connection->pid && !prctl(PR_GET_SECCOMP) &&
        process_vm_readv(connection->pid, ours, 2, theirs, 2, 0) == (ssize_t)(size + sizeof ticket) &&
        ticket == remote->ticket) {
        if ((request->done += size) == request->size) deliver(engine, request);
        return;
    }
    connection->pid = request->done = 0;
    list_remove(&request->pull);
    answer(request, ACCEPT);
}

/* What comes for a group that has closed, or for a request that was cancelled, is skipped. */
bool message_frame_begins(Engine *engine, Connection *connection) {
    Header *header = &connection->header;
    Group *group = group_at(engine, header->slot);
    if (!group) return true;
    if (header->source >= (uint32_t)group->size || group->peers[header->source].connection != connection) return false;
    if (header->kind == DATA) {
        FOR_EACH(Request, request, &group->matched) {
            if (request->peer != (int)header->source || request->offer != header->number) continue;
            connection->receiver = request;
            return header->size <= request->size - request->done && is_empty(&request->pull);
        }
        return header->size <= CHUNK;
    }
    if (header->kind != OFFER) return !header->size;
    bool is_inline = header->total <= MOST_INLINE;
    if (is_inline ? header->size != header->total : header->size && header->size != sizeof(Remote)) return false;
    Request *request = is_inline ? first_match(group, header) : NULL;
    if (request && fits(request, header)) pair(connection->receiver = request, header);
    else connection->frame = frame_new(connection->number, *header, NULL, NULL);
    return true;
}

void message_frame_ends(Engine *engine, Connection *connection) {
    Header *header = &connection->header;
    Group *group = group_at(engine, header->slot);
    Request *request = connection->receiver;
    if (!group) {
        free(connection->frame);
    } else if (request) {
        if ((request->done += header->size) == request->size) deliver(engine, request);
    } else if (connection->frame) {
        on_offer(engine, group, connection->frame);
    } else if ((header->kind == ACCEPT || header->kind == RECEIPT) &&
               (request = send_numbered(group, header->source, header->number))) {
        if (header->kind == RECEIPT) request_end(engine, request, REQUEST_DONE);
        else if (!request->done && request->size > MOST_INLINE) queue_chunk(request);
    }
}
