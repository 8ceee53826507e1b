// NCCL's kernels, on CPU threads. libnccl has chosen the channels, the algorithm, the protocol and each
// connection's transport. This only moves and adds the data, in as many steps as its proxy threads expect.
#include <list>
#include <stdexcept>
#include <thread>

#include "nccl_arithmetic.h"
#include "nccl_fifo.h"

namespace sim::nccl {
namespace {

struct Span {
  size_t offset, bytes;
};

size_t divide_up(size_t dividend, size_t divisor) { return (dividend + divisor - 1) / divisor; }

// Starts a thread that ends quietly if the communicator is aborted.
template <class Body>
std::jthread spawn(Body body) {
  return std::jthread([body] {
    try {
      body();
    } catch (Aborted) {
    }
  });
}

class CollectiveShare {
 public:
  CollectiveShare(const Block& block, const Share& share, Arithmetic arithmetic)
      : block(block),
        channel(block.channel),
        share(share),
        arithmetic(arithmetic),
        ranks(block.communicator.size) {}

  void run(Collective collective, Algorithm algorithm, Protocol protocol) {
    if (protocol == LL128 || algorithm > RING)
      throw std::runtime_error("the simulated GPU lacks LL128 and CollNet");
    Framing framing{protocol};
    if (algorithm == TREE) return all_reduce_on_tree(framing);
    if (protocol == SIMPLE && collective != BROADCAST && collective != REDUCE) framing = {SIMPLE, 2, 2};
    Fifo in(block, channel.peers[channel.previous].from[0], framing),
        out(block, channel.peers[channel.next].to[0], framing);
    for (auto& spans : cut(framing.chunk_bytes(block), collective == ALL_REDUCE ? ranks : 1)) {
      if (collective == ALL_REDUCE) all_reduce(in, out, spans);
      if (collective == ALL_GATHER) all_gather(in, out, spans[0]);
      if (collective == REDUCE_SCATTER) reduce_scatter(in, out, spans[0]);
      if (collective == BROADCAST) broadcast(in, out, spans[0]);
      if (collective == REDUCE) reduce(in, out, spans[0]);
    }
  }

  void scale_alone() {
    for (auto& spans : cut(SIZE_MAX >> 8, 1)) store(load(spans[0]), spans[0]);
  }

 private:
  const Block& block;
  const Channel& channel;
  const Share& share;
  const Arithmetic arithmetic;
  const int ranks;

  // This share's spans, `parts` for each round. There are as few rounds as chunks of that size allow.
  std::vector<std::vector<Span>> cut(size_t chunk_bytes, int parts) const {
    size_t width = arithmetic.width(), total = share.count * width;
    std::vector<std::vector<Span>> rounds(divide_up(total, chunk_bytes * share.shares * parts));
    for (size_t round = 0; round < rounds.size(); round++) {
      size_t bytes = divide_up(share.count, rounds.size() * share.shares * parts) * width;
      for (int part = 0; part < parts; part++) {
        size_t offset = std::min(((round * share.shares + share.index) * parts + part) * bytes, total);
        rounds[round].push_back({offset, std::min(bytes, total - offset)});
      }
    }
    return rounds;
  }

  // Where `rank` has that span in a buffer with a part for each rank.
  Span of_rank(int rank, Span span) const {
    return {rank * share.count * arithmetic.width() + span.offset, span.bytes};
  }

  Bytes load(Span span) const {
    Bytes data(share.input + span.offset, share.input + span.offset + span.bytes);
    arithmetic.prepare(data.data(), data.size());
    return data;
  }

  void add(Bytes& data, Fifo& in) const {
    Bytes more(data.size());
    in.receive(more.data(), more.size());
    arithmetic.combine(data.data(), more.data(), data.size());
  }

  void store(Bytes data, Span span) const {
    arithmetic.finish(data.data(), data.size());
    memcpy(share.output + span.offset, data.data(), span.bytes);
  }

  // Passes partial sums round the ring, and returns the whole sum of `spans(0)`, which is this rank's own.
  // `spans(n)` belongs to the rank that is n places on.
  template <class Spans>
  Bytes sum_round_the_ring(Fifo& in, Fifo& out, Spans spans) const {
    Bytes data = load(spans(ranks - 1));
    for (int place = ranks - 2; place >= 0; place--) {
      out.send(data.data(), data.size());
      add(data = load(spans(place)), in);
    }
    return data;
  }

  // Passes each rank's own span of the output to all the others.
  template <class Spans>
  void spread_round_the_ring(Fifo& in, Fifo& out, Spans spans) const {
    for (int place = ranks; place > 1; place--) {
      Span known = spans(place % ranks), wanted = spans(place - 1);
      out.send(share.output + known.offset, known.bytes);
      in.receive(share.output + wanted.offset, wanted.bytes);
    }
  }

  void all_reduce(Fifo& in, Fifo& out, const std::vector<Span>& parts) const {
    auto spans = [&](int place) { return parts[(channel.place_in_ring + place) % ranks]; };
    store(sum_round_the_ring(in, out, spans), spans(0));
    spread_round_the_ring(in, out, spans);
  }

  void reduce_scatter(Fifo& in, Fifo& out, Span span) const {
    store(sum_round_the_ring(in, out, [&](int place) { return of_rank(channel.ring[place], span); }), span);
  }

  void all_gather(Fifo& in, Fifo& out, Span span) const {
    auto spans = [&](int place) { return of_rank(channel.ring[place], span); };
    store(load(span), spans(0));
    spread_round_the_ring(in, out, spans);
  }

  void broadcast(Fifo& in, Fifo& out, Span span) const {
    if (is_root(channel.ring[0]))
      store(load(span), span);
    else
      in.receive(share.output + span.offset, span.bytes);
    if (!is_root(channel.next)) out.send(share.output + span.offset, span.bytes);
  }

  void reduce(Fifo& in, Fifo& out, Span span) const {
    Bytes data = load(span);
    if (!is_root(channel.previous)) add(data, in);
    if (is_root(channel.ring[0]))
      store(data, span);
    else
      out.send(data.data(), data.size());
  }

  void all_reduce_on_tree(Framing framing) const {
    std::vector<Peer*> children;
    for (int child : channel.children)
      if (child >= 0) children.push_back(&channel.peers[child]);
    Peer* parent = channel.parent < 0 ? nullptr : &channel.peers[channel.parent];
    auto rounds =
        cut(framing.protocol == LL ? framing.chunk_bytes(block) : share.tree_chunk * arithmetic.width(), 1);
    for (auto& spans : rounds) {
      Bytes data = load(spans[0]);
      for (Peer* child : children) {
        Fifo in(block, child->from[0], framing);
        add(data, in);
      }
      if (parent)
        Fifo(block, parent->to[0], framing).send(data.data(), data.size());
      else
        store(data, spans[0]);
    }
    for (auto& spans : rounds) {
      char* sum = share.output + spans[0].offset;
      if (parent) Fifo(block, parent->from[0], framing).receive(sum, spans[0].bytes);
      for (Peer* child : children) Fifo(block, child->to[0], framing).send(sum, spans[0].bytes);
    }
  }

  bool is_root(int rank) const { return uint32_t(rank) == share.root; }
};

void transfer(const Block& block, const Transfer& transfer) {
  Peer& peer = block.channel.peers[transfer.peer];
  bool sends = transfer.kind == Transfer::SEND;
  Fifo fifo(block, sends ? peer.to[1] : peer.from[1], {Protocol(transfer.protocol)});
  size_t chunk = transfer.chunk_bytes / (transfer.protocol == LL ? 2 : 1), offset = 0;
  do {
    size_t bytes = std::min(chunk, transfer.bytes() - offset);
    if (sends)
      fifo.send(transfer.address() + offset, bytes);
    else
      fifo.receive(transfer.address() + offset, bytes);
    offset += bytes;
  } while (offset < transfer.bytes());
}

// All of a work's transfers go on at once.
void run_transfers(const Block& block, const Work& work) {
  std::list<std::jthread> threads;
  for (const Transfer& each : work.transfers) {
    if (each.kind == Transfer::NONE || each.peer < 0) continue;
    if (each.peer != block.communicator.rank) threads.push_back(spawn([&] { transfer(block, each); }));
    // A rank's send to itself follows the matching receive.
    else if (each.kind == Transfer::SEND)
      memmove((&each)[-1].address(), each.address(), each.bytes());
  }
}

void run_shares(const Block& block, const Work& work) {
  for (const Share& share : work.shares) {
    if (!share.used) return;
    if (work.function <= TYPES) {
      CollectiveShare(block, share, {Type(work.function - 1), SCALE_THEN_SUM, share}).scale_alone();
      continue;
    }
    int rest = work.function - 1 - TYPES;
    auto take = [&](int choices) { return std::exchange(rest, rest / choices) % choices; };
    auto protocol = Protocol(take(PROTOCOLS));
    auto algorithm = Algorithm(take(ALGORITHMS));
    auto type = Type(take(TYPES));
    auto op = Operator(take(OPERATORS));
    CollectiveShare(block, share, {type, op, share}).run(Collective(rest), algorithm, protocol);
  }
}

void run_block(const Block& block, const Work* works, int first) {
  for (Work work = works[first]; !*block.communicator.aborted; work = works[work.next]) {
    if (work.last && work.acknowledged) *block.channel.works_read = work.next;
    if (work.function == 0)
      run_transfers(block, work);
    else
      run_shares(block, work);
    if (work.last) return;
  }
}

}  // namespace
}  // namespace sim::nccl

std::function<void()> sim::nccl_kernel(int gpu, void** arguments) {
  auto communicator = *static_cast<const nccl::Communicator**>(arguments[0]);
  auto channels = *static_cast<uint64_t*>(arguments[1]);
  auto works = *static_cast<const nccl::Work**>(arguments[2]);
  return [=] {
    std::list<std::jthread> blocks;
    for (uint64_t left = channels; left; left &= left - 1) {
      nccl::Block block{gpu, *communicator, communicator->channels[std::countr_zero(left)]};
      blocks.push_back(nccl::spawn([=, index = blocks.size()] { nccl::run_block(block, works, index); }));
    }
    blocks.clear();  // waits for them
    if (machine().states[gpu] == State::stopping) {
      machine().states[gpu] = State::stopped;
      await_gpu(gpu);
    }
  };
}
