/* Moves bytes to and from one peer, over a socket or through shared memory.
 *
 * In shared memory each direction is a ring of slots. The writer fills one, then publishes its number and
 * length in the slot's header; the reader publishes how many it has emptied. A side that is about to sleep
 * says so, and only then does the other spend a system call on the socket to wake it. The socket also shows
 * the peer's death.
 *
 * The peer can write anything into that memory at any time. So each value is loaded once and checked, and no
 * address is ever worked out from one.
 */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "core.h"

enum { LINE = 64 };

struct Ring {
    char handshake[LINE];
    _Alignas(LINE) _Atomic uint32_t emptied;
    _Alignas(LINE) atomic_uint writer_sleeps; /* Whatever it waits for, in either ring. */
    _Alignas(2 * LINE) char slots[];          /* Each is a line for its header, then `piece` bytes. */
};

void channel_use_rings(Channel *channel, char *memory, size_t size, bool first) {
    Ring *halves[] = {(Ring *)memory, (Ring *)(memory + size / 2)};
    channel->outgoing = halves[!first];
    channel->incoming = halves[first];
    channel->piece = (size / 2 - sizeof(Ring)) / RING_SLOTS / LINE * LINE - LINE;
    channel->room = RING_SLOTS;
}

static char *slot(const Channel *channel, Ring *ring, uint32_t number) {
    return ring->slots + number % RING_SLOTS * (LINE + channel->piece);
}

static _Atomic uint64_t *header(char *slot) { return (_Atomic uint64_t *)slot; }

static bool is_closed(Channel *channel) { return atomic_load_explicit(&channel->closed, memory_order_relaxed); }

static bool would_block(void) { return errno == EAGAIN || errno == EINTR; }

/* Publishing and going to sleep are both sequentially consistent, so one side always sees the other's. */
static void wake_peer(Channel *channel) {
    atomic_uint *sleeps = &channel->incoming->writer_sleeps;
    if (atomic_load(sleeps) && atomic_exchange(sleeps, 0))
        send(channel->socket, "!", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

static ssize_t free_slots(Channel *channel) {
    if (!channel->room) {
        uint32_t in_use = channel->written - atomic_load(&channel->outgoing->emptied);
        if (in_use > RING_SLOTS) return CHANNEL_CLOSED;
        channel->room = RING_SLOTS - in_use;
    }
    return channel->room ? (ssize_t)channel->room : channel->peer_gone ? CHANNEL_CLOSED : 0;
}

/* How many bytes of the next slot are yet to be read. What a peer wrote before its end is still delivered. */
static ssize_t unread(Channel *channel) {
    uint64_t word = atomic_load(header(slot(channel, channel->incoming, channel->read)));
    uint32_t number = word >> 32, size = (uint32_t)word;
    if (number != channel->read + 1) return channel->peer_gone ? CHANNEL_CLOSED : 0;
    return size > channel->offset && size <= channel->piece ? (ssize_t)(size - channel->offset) : CHANNEL_CLOSED;
}

ssize_t channel_write(Channel *channel, const char *data, size_t size, bool more) {
    if (is_closed(channel)) return CHANNEL_CLOSED;
    if (!channel->outgoing) {
        ssize_t sent = send(channel->socket, data, size, MSG_NOSIGNAL | MSG_DONTWAIT | (more ? MSG_MORE : 0));
        return sent >= 0 ? sent : would_block() ? 0 : CHANNEL_CLOSED;
    }
    ssize_t room = free_slots(channel);
    if (room <= 0) return room;
    size = smaller(size, channel->piece);
    char *target = slot(channel, channel->outgoing, channel->written);
    memcpy(target + LINE, data, size);
    channel->room--;
    atomic_store(header(target), (uint64_t)++channel->written << 32 | size);
    wake_peer(channel);
    return size;
}

ssize_t channel_read(Channel *channel, char *into, size_t size) {
    if (is_closed(channel)) return CHANNEL_CLOSED;
    if (!channel->incoming) {
        ssize_t count = recv(channel->socket, into, size, MSG_DONTWAIT);
        return count > 0 ? count : count && would_block() ? 0 : CHANNEL_CLOSED;
    }
    ssize_t left = unread(channel);
    if (left <= 0) return left;
    size = smaller(size, left);
    memcpy(into, slot(channel, channel->incoming, channel->read) + LINE + channel->offset, size);
    channel->offset += size;
    if (size == (size_t)left) channel_release(channel);
    return size;
}

ssize_t channel_borrow(Channel *channel, size_t size, const char **piece) {
    if (is_closed(channel) || size > channel->piece) return CHANNEL_CLOSED;
    if (!channel->incoming) {
        if (channel->landed < size) {
            ssize_t count = channel_read(channel, channel->landing + channel->landed, size - channel->landed);
            if (count < 0) return count;
            channel->landed += count;
        }
        *piece = channel->landing;
        return channel->landed == size ? size : 0;
    }
    ssize_t left = unread(channel);
    *piece = slot(channel, channel->incoming, channel->read) + LINE + channel->offset;
    return left <= 0 || (size_t)left == size ? left : CHANNEL_CLOSED;
}

void channel_release(Channel *channel) {
    channel->landed = channel->offset = 0;
    if (!channel->incoming) return;
    /* Half a ring at a time: a writer that lacks room has more than that to wait for. */
    if (++channel->read % (RING_SLOTS / 2) == 0) {
        atomic_store(&channel->incoming->emptied, channel->read);
        wake_peer(channel);
    }
}

bool ring_is_ready(Channel *channel, bool writing) {
    return is_closed(channel) || (writing ? free_slots(channel) : unread(channel));
}

short channel_events(Channel *channel, bool writing) {
    if (is_closed(channel)) return 0;
    if (!channel->incoming) return writing ? POLLOUT : POLLIN;
    char rings[64];
    ssize_t count = recv(channel->socket, rings, sizeof rings, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && !would_block())) channel->peer_gone = true;
    /* The bell may have rung for the other direction, which the caller must then try again too. */
    if (count > 0) return 0;
    atomic_store(&channel->outgoing->writer_sleeps, 1);
    return ring_is_ready(channel, writing) ? 0 : POLLIN;
}
