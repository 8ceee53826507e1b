/* Writes and reads the frames of one connection, and never blocks. */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "engine.h"

_Static_assert(sizeof(Header) == 48 && sizeof(Header) <= HEAD_BYTES, "frames.py has the same layout");

static void *required(void *memory) {
    if (!memory) abort();
    return memory;
}

Frame *frame_new(int connection, Header header, const void *payload, Request *request) {
    Frame *frame = required(malloc(sizeof(Frame) + (request ? 0 : header.size)));
    *frame = (Frame){.connection = connection, .header = header, .request = request};
    frame->payload = request ? (char *)payload : frame->own;
    if (request) request->frame = frame;
    else if (payload) memcpy(frame->own, payload, header.size);
    return frame;
}

static void frame_free(Frame *frame) {
    if (frame->request) frame->request->frame = NULL;
    list_remove(&frame->node);
    free(frame);
}

void frames_free(Node *frames) { FOR_EACH(Frame, frame, frames) frame_free(frame); }

void **table_place(void ***table, size_t *size, size_t index) {
    if (index >= *size) {
        size_t larger = 2 * index + 1;
        *table = required(realloc(*table, larger * sizeof(void *)));
        memset(*table + *size, 0, (larger - *size) * sizeof(void *));
        *size = larger;
    }
    return *table + index;
}

Connection *connection_at(Engine *engine, int number) {
    void **place = table_place(&engine->connections, &engine->numbers, number);
    if (!*place) {
        Connection *connection = *place = required(calloc(1, sizeof(Connection)));
        connection->number = number;
        list_init(&connection->node), list_init(&connection->outbox), list_init(&connection->pulls);
    }
    return *place;
}

bool connection_link(Engine *engine, Connection *connection, Channel *channel) {
    struct epoll_event event = {EPOLLIN, {.ptr = connection}};
    if (epoll_ctl(engine->poller, EPOLL_CTL_ADD, channel->socket, &event)) return false;
    /* The kernel gives the pid as we see it, or 0 for a process outside our pid namespace. */
    struct ucred peer = {0};
    if (channel->incoming) getsockopt(channel->socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    connection->channel = channel, connection->pid = peer.pid;
    engine->sockets += !channel->incoming;
    list_insert(&engine->linked, &connection->node);
    return true;
}

void connection_unlink(Engine *engine, Connection *connection) {
    frames_free(&connection->outbox);
    if (!connection->channel) return;
    epoll_ctl(engine->poller, EPOLL_CTL_DEL, connection->channel->socket, NULL);
    engine->sockets -= !connection->channel->incoming;
    list_remove(&connection->node);
    while (!is_empty(&connection->pulls)) list_remove(connection->pulls.after);
    free(connection->frame);
    connection->channel = NULL, connection->frame = NULL, connection->receiver = NULL;
    connection->filled = connection->pid = 0;
    connection->polled_for_room = false;
}

static bool write_piece(Connection *connection) {
    Frame *frame = (Frame *)connection->outbox.after;
    size_t of_header = smaller(frame->done, sizeof(Header)), of_payload = frame->done - of_header;
    Bytes head = {(char *)&frame->header + of_header, sizeof(Header) - of_header};
    Bytes body = {frame->payload + of_payload, frame->header.size - of_payload};
    ssize_t count = channel_write(connection->channel, head, body);
    /* The connection is lost only once the peer's last words have been read. */
    if (count < 0) frames_free(&connection->outbox);
    if (count <= 0) return false;
    if ((frame->done += count) == sizeof(Header) + frame->header.size) {
        Request *request = frame->request;
        frame_free(frame);
        if (request) message_written(request);
    }
    return true;
}

void connection_post(Connection *connection, Frame *frame) {
    list_insert(&connection->outbox, &frame->node);
    if (connection->channel && connection->outbox.after == &frame->node) write_piece(connection);
}

static bool frame_begins(Engine *engine, Connection *connection) {
    Header *header = &connection->header;
    if (header->kind <= RECEIPT) return header->kind >= OFFER && message_frame_begins(engine, connection);
    if (header->size <= MOST_PAYLOAD) connection->frame = frame_new(connection->number, *header, NULL, NULL);
    return connection->frame;
}

static ssize_t read_payload(Connection *connection) {
    size_t done = connection->filled - sizeof(Header), rest = connection->header.size - done;
    Request *receiver = connection->receiver;
    if (receiver) return channel_read(connection->channel, receiver->data + receiver->done + done, rest);
    if (connection->frame) return channel_read(connection->channel, connection->frame->own + done, rest);
    char *skipped;
    ssize_t count = channel_peek(connection->channel, 1, smaller(rest, MOST_PAYLOAD), &skipped);
    if (count > 0) channel_skip(connection->channel, count);
    return count;
}

static ssize_t read_piece(Engine *engine, Connection *connection) {
    Header *header = &connection->header;
    ssize_t count = 0;
    if (connection->filled < sizeof(Header)) {
        count =
            channel_read(connection->channel, (char *)header + connection->filled, sizeof(Header) - connection->filled);
        if (count <= 0 || (connection->filled += count) < sizeof(Header)) return count;
        if (!frame_begins(engine, connection)) return CHANNEL_CLOSED;
    }
    if (header->size) {
        ssize_t more = read_payload(connection);
        if (more <= 0) return more < 0 ? more : count;
        count += more;
        if ((connection->filled += more) - sizeof(Header) < header->size) return count;
    }
    if (header->kind > RECEIPT) list_insert(&engine->events, &connection->frame->node);
    else message_frame_ends(engine, connection);
    connection->filled = 0, connection->frame = NULL, connection->receiver = NULL;
    return count;
}

bool connection_pump(Engine *engine, Connection *connection) {
    Channel *channel = connection->channel;
    bool moved = !is_empty(&connection->outbox) && write_piece(connection);
    if (!is_empty(&connection->pulls)) message_pull(engine, connection), moved = true;
    if (!channel->incoming && !connection->readable && channel->landed == channel->offset) return moved;
    connection->readable = false;
    ssize_t count = read_piece(engine, connection);
    if (count < 0) {
        connection_unlink(engine, connection);
        list_insert(&engine->events, &frame_new(connection->number, (Header){.kind = LOST}, NULL, NULL)->node);
    }
    return moved || count;
}
