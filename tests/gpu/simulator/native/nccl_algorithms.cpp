#include "nccl_algorithms.h"

#include <bit>
#include <list>

namespace sim::nccl {
namespace {

// At least one, as NCCL sends even an empty message.
std::vector<Span> cut(Span span, size_t chunk) {
  std::vector<Span> chunks;
  size_t done = 0;
  do chunks.push_back({span.offset + done, std::min(chunk, span.bytes - done)});
  while ((done += chunk) < span.bytes);
  return chunks;
}

class Collective {
 public:
  Collective(const Block& block, const Share& share) : block(block), share(share), ranks(block.ranks) {}

 protected:
  const Block& block;
  const Share& share;
  const int ranks;

  // Where `rank` has that span in a buffer with a part for each rank.
  Span of_rank(int rank, Span span) const { return {rank * share.whole + span.offset, span.bytes}; }

  Bytes load(Span span) const {
    Bytes data(share.input + span.offset, share.input + span.offset + span.bytes);
    share.arithmetic.prepare(data.data(), data.size());
    return data;
  }

  void add(Bytes& data, Fifo& in) const {
    Bytes more(data.size());
    in.receive(more.data(), more.size());
    share.arithmetic.combine(data.data(), more.data(), data.size());
  }

  void store(Bytes data, Span span) const {
    share.arithmetic.finish(data.data(), data.size());
    memcpy(share.output + span.offset, data.data(), span.bytes);
  }
};

class Ring : Collective {
 public:
  using Collective::Collective;

  void run() {
    for (Span span : cut(share.span, share.chunk * (name == "AllReduce" ? ranks : 1))) {
      if (name == "AllReduce") all_reduce(span);
      if (name == "AllGather") all_gather(span);
      if (name == "ReduceScatter") reduce_scatter(span);
      if (name == "Broadcast") broadcast(span);
      if (name == "Reduce") reduce(span);
    }
  }

 private:
  const std::string& name = share.function.collective;
  const int* const ring = block.channel.at<int*>("ring.userRanks");  // beginning with this rank
  const int previous = ring[ranks - 1], next = ring[1];
  const Protocol protocol = protocol_of(share.function);
  const Framing framing = protocol == SIMPLE && name != "Broadcast" && name != "Reduce"
                              ? Framing{SIMPLE, 2, 2}
                              : Framing{protocol};
  Fifo in{block, block.connection(previous, "recv"), framing},
      out{block, block.connection(next, "send"), framing};

  // Passes partial sums round the ring, and returns the whole sum of `spans(0)`, which is this rank's own.
  // `spans(n)` belongs to the rank that is n places on.
  template <class Spans>
  Bytes sum(Spans spans) {
    Bytes data = load(spans(ranks - 1));
    for (int place = ranks - 2; place >= 0; place--) {
      out.send(data.data(), data.size());
      add(data = load(spans(place)), in);
    }
    return data;
  }

  // Passes each rank's own span of the output to all the others.
  template <class Spans>
  void spread(Spans spans) {
    for (int place = ranks; place > 1; place--) {
      Span known = spans(place % ranks), wanted = spans(place - 1);
      out.send(share.output + known.offset, known.bytes);
      in.receive(share.output + wanted.offset, wanted.bytes);
    }
  }

  void all_reduce(Span span) {
    size_t width = share.arithmetic.width(), each = (span.bytes / width + ranks - 1) / ranks * width;
    auto spans = [&](int place) {
      size_t start = std::min(ring[place] * each, span.bytes);
      return Span{span.offset + start, std::min(each, span.bytes - start)};
    };
    store(sum(spans), spans(0));
    spread(spans);
  }

  void reduce_scatter(Span span) {
    store(sum([&](int place) { return of_rank(ring[place], span); }), span);
  }

  void all_gather(Span span) {
    auto spans = [&](int place) { return of_rank(ring[place], span); };
    store(load(span), spans(0));
    spread(spans);
  }

  void broadcast(Span span) {
    if (block.rank == share.root)
      store(load(span), span);
    else
      in.receive(share.output + span.offset, span.bytes);
    if (next != share.root) out.send(share.output + span.offset, span.bytes);
  }

  void reduce(Span span) {
    Bytes data = load(span);
    if (previous != share.root) add(data, in);
    if (block.rank == share.root)
      store(data, span);
    else
      out.send(data.data(), data.size());
  }
};

// An all-reduce: sums go up, and the result comes down.
class Tree : Collective {
 public:
  using Collective::Collective;

  void run() const {
    int parent = block.channel.at<int>("tree.up");
    auto children = std::vector(&block.channel.at<int>("tree.down"), &block.channel.at<int>("tree.down") + 3);
    std::erase(children, -1);
    for (Span span : cut(share.span, share.chunk)) {
      Bytes data = load(span);
      for (int child : children) {
        Fifo in = fifo(child, "recv");
        add(data, in);
      }
      if (parent >= 0)
        fifo(parent, "send").send(data.data(), data.size());
      else
        store(data, span);
    }
    for (Span span : cut(share.span, share.chunk)) {
      if (parent >= 0) fifo(parent, "recv").receive(share.output + span.offset, span.bytes);
      for (int child : children) fifo(child, "send").send(share.output + span.offset, span.bytes);
    }
  }

 private:
  Fifo fifo(int peer, const char* direction) const {
    return {block, block.connection(peer, direction), {protocol_of(share.function)}};
  }
};

// Parallel aggregated trees, which NCCL picks for an all-gather or a reduce-scatter with one GPU on each
// host. Ranks talk to those at distances 1, 2, 4 and so on. A rank's `parts[n]` is about the rank n places
// on.
class Pat : Collective {
 public:
  using Collective::Collective;

  void run() {
    // On more ranks, the proxy threads expect the parts to be packed in another way.
    if (ranks > 4) lacks("PAT on more than 4 ranks");
    for (Span span : cut(share.span, share.chunk))
      share.function.collective == "AllGather" ? all_gather(span) : reduce_scatter(span);
  }

 private:
  std::vector<Bytes> parts = std::vector<Bytes>(ranks);

  int at(int places) const { return (block.rank + ranks + places) % ranks; }

  // The parts that cross `distance`, by message. Two share a message if they fit into a chunk.
  std::vector<std::vector<int>> messages(int distance) const {
    size_t together = ranks == 4 && 2 * share.span.bytes <= share.chunk ? 2 : 1;
    std::vector<std::vector<int>> all;
    for (int part = distance; part < ranks; part += 2 * distance) {
      if (all.empty() || all.back().size() == together) all.emplace_back();
      all.back().push_back(part);
    }
    return all;
  }

  // Sends the parts that are `shift` before the message's, and returns the like from the other side.
  Bytes swap(const std::vector<int>& message, int shift, int to, int from) const {
    Bytes data;
    for (int part : message) data.insert(data.end(), parts[part - shift].begin(), parts[part - shift].end());
    Fifo(block, block.connection(to, "send"), {SIMPLE}).send(data.data(), data.size());
    Fifo(block, block.connection(from, "recv"), {SIMPLE}).receive(data.data(), data.size());
    return data;
  }

  void all_gather(Span span) {
    parts[0] = load(span);
    for (int distance = std::bit_floor(ranks - 1u); distance; distance /= 2)
      for (auto& message : messages(distance)) {
        Bytes data = swap(message, distance, at(-distance), at(distance));
        for (auto next = data.begin(); int part : message)
          parts[part].assign(next, next + span.bytes), next += span.bytes;
      }
    for (int part = 0; part < ranks; part++) store(parts[part], of_rank(at(part), span));
  }

  void reduce_scatter(Span span) {
    for (int part = 0; part < ranks; part++) parts[part] = load(of_rank(at(part), span));
    for (int distance = 1; distance < ranks; distance *= 2)
      for (auto& message : messages(distance)) {
        Bytes data = swap(message, 0, at(distance), at(-distance));
        for (size_t index = 0; index < message.size(); index++)
          share.arithmetic.combine(parts[message[index] - distance].data(), &data[index * span.bytes],
                                   span.bytes);
      }
    store(parts[0], span);
  }
};

}  // namespace

Protocol protocol_of(const Function& function) {
  return function.protocol == "LL" ? LL : function.protocol == "LL128" ? LL128 : SIMPLE;
}

void run(const Block& block, const Share& share) {
  const std::string& algorithm = share.function.algorithm;
  if (!share.span.bytes) return;
  if (algorithm == "Ring") return Ring(block, share).run();
  if (algorithm == "Tree") return Tree(block, share).run();
  if (algorithm == "PAT") return Pat(block, share).run();
  lacks("the algorithm " + algorithm);
}

// They all go on at once.
void run(const Block& block, const std::vector<Transfer>& transfers) {
  std::list<std::jthread> threads;
  for (const Transfer& each : transfers)
    threads.push_back(spawn([&] {
      Fifo fifo(block, block.connection(each.peer, each.sends ? "send" : "recv", 1), {each.protocol});
      for (auto [offset, bytes] : cut({0, each.bytes}, each.chunk))
        each.sends ? fifo.send(each.data + offset, bytes) : fifo.receive(each.data + offset, bytes);
    }));
}

// They take turns, a chunk at a time.
void run(const Block& block, Protocol protocol, const std::vector<Relay>& relays) {
  Fifo in(block, block.connection(block.channel.at<int>("ring.prev"), "recv"), {protocol}),
      out(block, block.connection(block.channel.at<int>("ring.next"), "send"), {protocol});
  for (size_t turn = 0, moved = true; std::exchange(moved, false); turn++)
    for (const Relay& relay : relays) {
      size_t offset = turn * relay.chunk;
      if (offset >= relay.bytes) continue;
      size_t bytes = std::min(relay.chunk, relay.bytes - offset);
      if (relay.hops)
        in.receive(relay.output + offset, bytes);
      else
        memmove(relay.output + offset, relay.input + offset, bytes);
      if (relay.hops < block.ranks - 1) out.send(relay.output + offset, bytes);
      moved = true;
    }
}

}  // namespace sim::nccl
