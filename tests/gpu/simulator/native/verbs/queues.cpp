// libibverbs: queue pairs and completion queues. An RDMA write is a write into the peer's process. Each pair
// has a file in the fabric's directory, named by its number, through which its peer finds and notifies it.
#include <fcntl.h>
#include <linux/limits.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <random>

#include "../machine.h"
#include "../runtime.h"
#include "verbs.h"

using namespace sim::verbs;
using Clock = std::chrono::steady_clock;

namespace {

// A real card retries for half a minute at NCCL's defaults. Here that takes a second.
constexpr int TIME_LAPSE = 30;

struct Endpoint {
  static constexpr size_t ARRIVALS = 512;  // twice what NCCL has under way

  std::atomic<pid_t> pid;  // 0 once the pair is gone
  bool routed, reaches_gpus;
  char link_path[PATH_MAX];
  std::atomic<uint32_t> arrived;  // writes with an immediate value, each of which completes a receive
  struct {
    uint32_t immediate, bytes;
  } arrivals[ARRIVALS];
};

std::string path_of(uint32_t number) {
  return sim::machine().directory + "/fabric/" + std::to_string(number);
}

Endpoint* map_endpoint(uint32_t number) {
  return static_cast<Endpoint*>(sim::map_shared(path_of(number), sizeof(Endpoint)));
}

// Makes the file of a number that no other pair on the fabric has.
uint32_t claim_number() {
  for (std::random_device random;;) {
    uint32_t number = random() % 0xfffff0 + 2;
    int file = open(path_of(number).c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600);
    if (file < 0 && errno == EEXIST) continue;
    if (file < 0 || ftruncate(file, sizeof(Endpoint))) sim::lacks("a fabric at " + path_of(number));
    return close(file), number;
  }
}

struct Request {
  ibv_send_wr order;
  ibv_sge local;
  std::string inlined;
  Clock::time_point due;
};

struct Pair;

struct Queue : ibv_cq {
  std::deque<ibv_wc> completions;
  std::list<Pair*> pairs;
};

struct Pair : ibv_qp {
  Endpoint& own;
  Endpoint* peer = nullptr;
  ibv_qp_attr attributes{};
  std::deque<Request> sends;
  std::deque<uint64_t> receives;
  uint32_t taken = 0;  // of the arrivals
  std::optional<Clock::time_point> retrying_since;
  bool failing = false;

  void progress() {
    for (; !sends.empty(); sends.pop_front(), retrying_since.reset()) {
      if (Clock::now() < sends.front().due) break;
      auto status = state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : attempt(sends.front());
      if (!status) break;
      complete(sends.front().order, *status);
    }
    for (; !receives.empty() && (taken != own.arrived || state == IBV_QPS_ERR); receives.pop_front()) {
      ibv_wc done{.wr_id = receives.front(), .opcode = IBV_WC_RECV_RDMA_WITH_IMM, .qp_num = qp_num};
      if (taken == own.arrived) {
        done.status = IBV_WC_WR_FLUSH_ERR;
      } else {
        auto arrival = own.arrivals[taken++ % Endpoint::ARRIVALS];
        done.imm_data = arrival.immediate, done.byte_len = arrival.bytes, done.wc_flags = IBV_WC_WITH_IMM;
      }
      static_cast<Queue*>(recv_cq)->completions.push_back(done);
    }
  }

  // When so many more bytes will have passed the slower of the two cards. Each process has a card to itself.
  Clock::time_point reserve(size_t bytes) {
    static std::map<Link*, Clock::time_point> busy_until;
    Link& here = Context::of(context).link;
    if (!peer || &here == &link_at(peer->link_path)) return {};
    uint32_t own = here.megabytes_a_second, far = link_at(peer->link_path).megabytes_a_second;
    uint32_t rate = own && far ? std::min(own, far) : own + far;
    if (!rate) return {};
    auto& until = busy_until[&here];
    return until = std::max(until, Clock::now()) + std::chrono::nanoseconds(bytes * 1000 / rate);
  }

 private:
  bool gets_through() {
    if (!peer || !peer->pid) return false;
    Link &here = Context::of(context).link, &there = link_at(peer->link_path);
    if (&here == &there) return true;
    failing = failing || (here.transfers_to_fail && here.transfers_to_fail.exchange(0));
    return !failing && own.routed && peer->routed && here.carries_traffic() && there.carries_traffic();
  }

  // Nothing while the card still retries.
  std::optional<ibv_wc_status> attempt(Request& request) {
    if (gets_through())
      if (auto status = transfer(request)) return status;
    if (!retrying_since) retrying_since = Clock::now();
    auto each_try = std::chrono::nanoseconds(4096l << attributes.timeout) / TIME_LAPSE;
    bool waits =
        !attributes.timeout || Clock::now() < *retrying_since + each_try * (attributes.retry_cnt + 1);
    return waits ? std::nullopt : std::optional(IBV_WC_RETRY_EXC_ERR);
  }

  // Nothing if the peer's process has ended.
  std::optional<ibv_wc_status> transfer(Request& request) {
    auto& [order, local, inlined, due] = request;
    if (local.length) {
      if (local.lkey == GPU_KEY && !own.reaches_gpus) return IBV_WC_LOC_PROT_ERR;
      if (order.wr.rdma.rkey == GPU_KEY && !peer->reaches_gpus) return IBV_WC_REM_OP_ERR;
      iovec here{inlined.empty() ? reinterpret_cast<char*>(local.addr) : inlined.data(), local.length};
      iovec there{reinterpret_cast<void*>(order.wr.rdma.remote_addr), local.length};
      auto move = order.opcode == IBV_WR_RDMA_READ ? process_vm_readv : process_vm_writev;
      if (ssize_t moved = move(peer->pid, &here, 1, &there, 1, 0); moved != local.length)
        return moved < 0 && errno == ESRCH ? std::nullopt : std::optional(IBV_WC_REM_ACCESS_ERR);
    }
    if (order.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
      peer->arrivals[peer->arrived % Endpoint::ARRIVALS] = {order.imm_data, local.length};
      peer->arrived++;
    }
    return IBV_WC_SUCCESS;
  }

  void complete(const ibv_send_wr& order, ibv_wc_status status) {
    if (status) state = IBV_QPS_ERR;
    if (!status && !(order.send_flags & IBV_SEND_SIGNALED)) return;
    static_cast<Queue*>(send_cq)->completions.push_back(
        {.wr_id = order.wr_id,
         .status = status,
         .opcode = order.opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE,
         .vendor_err = vendor_error(status),
         .qp_num = qp_num});
  }

  // What Mellanox cards give.
  static uint32_t vendor_error(ibv_wc_status status) {
    switch (status) {
      case IBV_WC_LOC_PROT_ERR:
        return 81;
      case IBV_WC_RETRY_EXC_ERR:
        return 129;
      case IBV_WC_REM_ACCESS_ERR:
        return 136;
      case IBV_WC_REM_OP_ERR:
        return 137;
      case IBV_WC_WR_FLUSH_ERR:
        return 249;
      default:
        return 0;
    }
  }
};

std::mutex lock;

// Linux looks for the peer's Ethernet address as soon as a pair is given its path. Returns an errno.
int resolve(const Context& context, const ibv_global_route& route) {
  ibv_gid own = context.gid(route.sgid_index);
  auto is_ipv4 = [](const ibv_gid& gid) {
    return IN6_IS_ADDR_V4MAPPED(reinterpret_cast<const in6_addr*>(&gid));
  };
  if (!own.global.interface_id) return ENODATA;
  if (!memcmp(&own, &route.dgid, sizeof own)) return 0;
  if (!route.dgid.global.interface_id || is_ipv4(own) != is_ipv4(route.dgid)) return EINVAL;
  // The peer is behind a router, where a link-local address does not lead.
  return is_ipv4(own) && context.link.up() ? 0 : ETIMEDOUT;
}

}  // namespace

int sim::verbs::post_send(ibv_qp* posted_to, ibv_send_wr* order, ibv_send_wr**) {
  std::lock_guard held(lock);
  auto pair = static_cast<Pair*>(posted_to);
  for (; order; order = order->next) {
    bool is_rdma = order->opcode == IBV_WR_RDMA_WRITE || order->opcode == IBV_WR_RDMA_WRITE_WITH_IMM ||
                   order->opcode == IBV_WR_RDMA_READ;
    if (!is_rdma || order->num_sge > 1) lacks("work requests but RDMA reads and writes of one piece");
    Request request{*order, order->num_sge ? *order->sg_list : ibv_sge{}};
    if (order->send_flags & IBV_SEND_INLINE)
      request.inlined.assign(reinterpret_cast<char*>(request.local.addr), request.local.length);
    request.due = pair->reserve(request.local.length);
    pair->sends.push_back(request);
  }
  pair->progress();
  return 0;
}

int sim::verbs::post_recv(ibv_qp* pair, ibv_recv_wr* order, ibv_recv_wr**) {
  std::lock_guard held(lock);
  for (; order; order = order->next) static_cast<Pair*>(pair)->receives.push_back(order->wr_id);
  return 0;
}

int sim::verbs::poll_cq(ibv_cq* polled, int room, ibv_wc* completions) {
  std::lock_guard held(lock);
  auto queue = static_cast<Queue*>(polled);
  for (Pair* pair : queue->pairs) pair->progress();
  int count = 0;
  for (; count < room && !queue->completions.empty(); queue->completions.pop_front())
    completions[count++] = queue->completions.front();
  return count;
}

extern "C" {

ibv_cq* ibv_create_cq(ibv_context* context, int size, void* user_data, ibv_comp_channel* channel, int) {
  return new Queue{{context, channel, user_data, 0, size}};
}

int ibv_destroy_cq(ibv_cq* destroyed) {
  std::lock_guard held(lock);
  auto queue = static_cast<Queue*>(destroyed);
  return queue->pairs.empty() ? (delete queue, 0) : EBUSY;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wish) {
  if (wish->qp_type != IBV_QPT_RC) sim::lacks("queue pairs but reliable connections");
  uint32_t number = claim_number();
  auto pair = new Pair{{domain->context, wish->qp_context, domain, wish->send_cq, wish->recv_cq, nullptr, 0,
                        number, IBV_QPS_RESET, wish->qp_type},
                       *map_endpoint(number)};
  pair->own.pid = getpid();
  pair->own.reaches_gpus = sim::machine().gpudirect == "works";
  Context::of(domain->context).link_path.copy(pair->own.link_path, PATH_MAX - 1);
  std::lock_guard held(lock);
  for (ibv_cq* queue : {pair->send_cq, pair->recv_cq}) static_cast<Queue*>(queue)->pairs.push_back(pair);
  return pair;
}

int ibv_destroy_qp(ibv_qp* destroyed) {
  std::lock_guard held(lock);
  auto pair = static_cast<Pair*>(destroyed);
  for (ibv_cq* queue : {pair->send_cq, pair->recv_cq}) static_cast<Queue*>(queue)->pairs.remove(pair);
  pair->own.pid = 0;
  unlink(path_of(pair->qp_num).c_str());
  for (Endpoint* endpoint : {&pair->own, pair->peer})
    if (endpoint) munmap(endpoint, sizeof *endpoint);
  return delete pair, 0;
}

int ibv_modify_qp(ibv_qp* modified, ibv_qp_attr* wish, int mask) {
  std::lock_guard held(lock);
  auto pair = static_cast<Pair*>(modified);
  if (mask & IBV_QP_AV) {
    const Context& context = Context::of(pair->context);
    if (int error = resolve(context, wish->ah_attr.grh)) return errno = error;
    pair->own.routed = context.is_routed(wish->ah_attr.grh.sgid_index);
    pair->attributes.ah_attr = wish->ah_attr;
  }
  if (mask & IBV_QP_DEST_QPN) pair->peer = map_endpoint(pair->attributes.dest_qp_num = wish->dest_qp_num);
  if (mask & IBV_QP_PORT) pair->attributes.port_num = wish->port_num;
  if (mask & IBV_QP_TIMEOUT) pair->attributes.timeout = wish->timeout;
  if (mask & IBV_QP_RETRY_CNT) pair->attributes.retry_cnt = wish->retry_cnt;
  if (mask & IBV_QP_STATE) pair->state = wish->qp_state;
  return 0;
}

int ibv_query_qp(ibv_qp* pair, ibv_qp_attr* attributes, int, ibv_qp_init_attr*) {
  std::lock_guard held(lock);
  *attributes = static_cast<Pair*>(pair)->attributes;
  attributes->qp_state = attributes->cur_qp_state = pair->state;
  return 0;
}

}  // extern "C"
