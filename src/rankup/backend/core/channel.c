/* Moves bytes to and from one peer, over a socket or through shared memory.
 *
 * In shared memory each direction is a ring of slots. The writer fills one, then publishes its number and
 * length in the slot's header; the reader publishes how many it has emptied. A side that is about to sleep
 * says so, and only then does the other spend a system call on the socket to wake it. The socket also shows
 * the peer's death.
 *
 * The peer can write anything into that memory at any time. So each value is loaded once, and checked before an
 * address is worked out from it.
 */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "core.h"

/* A short read of a socket takes this much off it, so that a header and a small payload cost one system call. */
enum { LINE = 64, READ_AHEAD = 8192 };
/* Of a slot. The lent parts of both rings then stay in the second cache. */
enum { MOST_LENT = 32 * 1024 };

struct Ring {
    char handshake[LINE];
    _Alignas(LINE) _Atomic uint32_t emptied;
    _Alignas(LINE) atomic_uint writer_sleeps; /* Whatever it waits for, in either ring. */
    _Alignas(2 * LINE) char slots[];          /* Each is a line with the header and the head, then the body. */
};

void channel_use_rings(Channel *channel, char *memory, size_t size, bool first) {
    Ring *halves[] = {(Ring *)memory, (Ring *)(memory + size / 2)};
    channel->outgoing = halves[!first];
    channel->incoming = halves[first];
    channel->piece = ((size / 2 - sizeof(Ring)) / RING_SLOTS - LINE) / GRAIN * GRAIN;
    channel->room = RING_SLOTS;
}

static char *body_of(const Channel *channel, Ring *ring, uint32_t number) {
    return ring->slots + number % RING_SLOTS * (LINE + channel->piece) + LINE;
}

/* The slot's number in 32 bits, the head's size in 8, and the body's in 24. */
static _Atomic uint64_t *header(char *body) { return (_Atomic uint64_t *)(body - LINE); }

static bool is_closed(Channel *channel) { return atomic_load_explicit(&channel->closed, memory_order_relaxed); }

static bool would_block(void) { return errno == EAGAIN || errno == EINTR; }

static ssize_t nothing_yet(Channel *channel) { return channel->peer_gone ? CHANNEL_CLOSED : 0; }

/* Publishing and going to sleep are both sequentially consistent, so one side always sees the other's. */
static void wake_peer(Channel *channel) {
    atomic_uint *sleeps = &channel->incoming->writer_sleeps;
    if (atomic_load(sleeps) && atomic_exchange(sleeps, 0))
        send(channel->socket, "!", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

static uint32_t unemptied(Channel *channel) { return channel->written - atomic_load(&channel->outgoing->emptied); }

static ssize_t free_slots(Channel *channel) {
    if (!channel->room) {
        uint32_t in_use = unemptied(channel);
        if (in_use > RING_SLOTS) return CHANNEL_CLOSED;
        channel->room = RING_SLOTS - (in_use > channel->lent ? in_use : channel->lent);
    }
    return channel->room ? (ssize_t)channel->room : nothing_yet(channel);
}

static ssize_t handed_back(Channel *channel) { return unemptied(channel) < channel->lent ? 1 : nothing_yet(channel); }

/* The rest of the next slot. What a peer wrote before its end is still delivered. */
static ssize_t unread(Channel *channel, char **next) {
    char *body = body_of(channel, channel->incoming, channel->read);
    uint64_t word = atomic_load(header(body));
    uint32_t number = word >> 32, head = word >> 24 & 0xff, size = word & 0xffffff;
    if (number != channel->read + 1) return nothing_yet(channel);
    if (head > HEAD_BYTES || size > channel->piece || head + size <= channel->offset) return CHANNEL_CLOSED;
    *next = body - head + channel->offset;
    return head + size - channel->offset;
}

static ssize_t receive(Channel *channel, char *into, size_t size) {
    ssize_t count = recv(channel->socket, into, size, MSG_DONTWAIT);
    return count > 0 ? count : count && would_block() ? 0 : CHANNEL_CLOSED;
}

ssize_t channel_write(Channel *channel, Bytes head, Bytes body) {
    if (is_closed(channel)) return CHANNEL_CLOSED;
    if (!channel->outgoing) {
        struct iovec parts[] = {{head.at, head.size}, {body.at, body.size}};
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
        ssize_t sent = sendmsg(channel->socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
        return sent >= 0 ? sent : would_block() ? 0 : CHANNEL_CLOSED;
    }
    ssize_t room = free_slots(channel);
    if (room <= 0) return room;
    size_t size = smaller(body.size, channel->piece);
    char *target = body_of(channel, channel->outgoing, channel->written);
    if (size) memcpy(target, body.at, size);
    if (head.size) memcpy(target - head.size, head.at, head.size); /* Last, since the reader spins on this line. */
    channel->room--;
    atomic_store(header(target), (uint64_t)++channel->written << 32 | head.size << 24 | size);
    wake_peer(channel);
    return head.size + size;
}

ssize_t channel_peek(Channel *channel, size_t least, size_t most, char **next) {
    if (is_closed(channel)) return CHANNEL_CLOSED;
    if (channel->incoming) {
        ssize_t count = unread(channel, next);
        return count <= 0 ? count : (size_t)count < least ? CHANNEL_CLOSED : (ssize_t)smaller(count, most);
    }
    size_t count = channel->landed - channel->offset;
    if (count < least) {
        memmove(channel->landing, channel->landing + channel->offset, count);
        channel->offset = 0, channel->landed = count;
        size_t wanted = smaller(most > READ_AHEAD ? most : READ_AHEAD, channel->piece);
        ssize_t more = receive(channel, channel->landing + count, wanted - count);
        if (more < 0) return more;
        channel->landed = count += more;
    }
    *next = channel->landing + channel->offset;
    return count < least ? 0 : smaller(count, most);
}

static void publish_emptied(Channel *channel) {
    atomic_store(&channel->incoming->emptied, channel->read);
    wake_peer(channel);
}

void channel_skip(Channel *channel, size_t count) {
    char *next;
    if (!channel->incoming || unread(channel, &next) > (ssize_t)count) {
        channel->offset += count;
        return;
    }
    channel->offset = 0;
    /* Half a ring at a time: a writer that lacks room has more than that to wait for. */
    if (++channel->read % (RING_SLOTS / 2) == 0) publish_emptied(channel);
}

ssize_t channel_read(Channel *channel, char *into, size_t size) {
    if (!channel->incoming && channel->landed == channel->offset && size >= READ_AHEAD && !is_closed(channel))
        return receive(channel, into, size);
    char *next;
    ssize_t count = channel_peek(channel, 1, size, &next);
    if (count <= 0) return count;
    memcpy(into, next, count);
    channel_skip(channel, count);
    return count;
}

ssize_t ring_lend(Channel *channel, Bytes head, Bytes body) {
    ssize_t count = channel_write(channel, head, (Bytes){body.at, smaller(body.size, MOST_LENT)});
    channel->lent += count > 0;
    return count;
}

void ring_hand_back(Channel *channel) {
    channel->offset = 0;
    channel->read++;
    publish_emptied(channel);
}

ssize_t ring_take_back(Channel *channel, char *into, size_t size) {
    ssize_t ready = is_closed(channel) ? CHANNEL_CLOSED : handed_back(channel);
    if (ready <= 0) return ready;
    size = smaller(size, smaller(channel->piece, MOST_LENT));
    memcpy(into, body_of(channel, channel->outgoing, channel->written - channel->lent--), size);
    return size;
}

bool ring_is_ready(Channel *channel, Need need) {
    char *next;
    return is_closed(channel) ||
           (need == TO_READ ? unread(channel, &next) : need == TO_WRITE ? free_slots(channel) : handed_back(channel));
}

bool ring_listen(Channel *channel) {
    char rings[64];
    ssize_t count = receive(channel, rings, sizeof rings);
    channel->peer_gone |= count < 0;
    return count > 0;
}

void ring_arm(Channel *channel) { atomic_store(&channel->outgoing->writer_sleeps, 1); }

short channel_events(Channel *channel, Need need) {
    if (is_closed(channel)) return 0;
    if (!channel->incoming) return need == TO_WRITE ? POLLOUT : POLLIN;
    /* The bell may have rung for another need, which the caller must then try again too. */
    if (ring_listen(channel)) return 0;
    ring_arm(channel);
    return ring_is_ready(channel, need) ? 0 : POLLIN;
}
