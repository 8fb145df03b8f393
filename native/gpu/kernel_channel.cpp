#include "gpu/kernel_channel.h"

#include "kernels/device_copy.h"

namespace shmem {
namespace {

constexpr int kUngatedTiles = 4;  // per block: beyond that, a gate costs less than a narrow grid loses

uint32_t acquire(const uint32_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }

// A wide kernel that bounces waits for its peers' wide kernels. Were a third one admitted, each rank
// could fill its device with two whose partners find no room.
// So wide launch n follows launch n - 2;
// all ranks issue them in one order, which makes that safe.
class WideLaunches {
 public:
  static WideLaunches& on(int device) {
    static auto* all = new std::map<int, WideLaunches>;  // outlives the runtime, so never destroyed
    return all->try_emplace(device, device).first->second;
  }
  explicit WideLaunches(int device) : finished_{Event(device), Event(device)} {}

  void before(const void* channel, uintptr_t stream) {
    if (channel == channels_[latest_]) return;  // a channel's launches follow each other anyway
    latest_ ^= 1;
    if (channel != channels_[latest_]) finished_[latest_].block(stream);
    channels_[latest_] = channel;
  }
  void after(uintptr_t stream) { finished_[latest_].record(stream); }

 private:
  Event finished_[2];
  const void* channels_[2] = {};
  int latest_ = 0;
};

// Chooses one of the kernel's short cuts, if any fits.
void choose_path(ExchangeLaunch& launch, const std::vector<Traffic>& traffic) {
  const Call& call = launch.call;
  if (call.boxes || call.src_shape.ndim || call.dst_shape.ndim ||
      (call.envelope.flags & (kBad | kRevokes | kAwaited | kAmongNeighbours)))
    return;
  const auto is_small = [&](int64_t bytes) { return bytes <= launch.team.inline_bytes; };
  bool all_small = true, all_large = !call.reduction.dtype && (uintptr_t(call.src) | uintptr_t(call.dst)) % 16 == 0;
  int64_t longest = 0, total = 0;
  launch.uniform = !launch.counted;
  for (const Traffic& t : traffic) {
    all_small &= is_small(t.send_bytes) && is_small(t.recv_bytes);
    all_large &= (t.send_start | t.send_bytes | t.recv_start | t.recv_bytes) % 16 == 0 &&
                 !(t.send_bytes && is_small(t.send_bytes)) && (!t.recv_bytes || (!is_small(t.recv_bytes) && t.address));
    launch.uniform &= t.send_bytes == traffic[0].send_bytes && t.recv_bytes == t.send_bytes;
    longest = larger(longest, t.send_bytes);
    total += t.send_bytes;
  }
  // The tiles of `copy_blocks` go round all peers, so too many of them must not be empty.
  all_large &= 4 * total >= longest * launch.team.size;
  launch.path = all_small ? kSmall : all_large ? kLarge : kGeneral;
  launch.flat_words = longest / 16;
}

}  // namespace

KernelChannel::KernelChannel(int device, Roster roster, const std::vector<uintptr_t>& mailboxes, uintptr_t state,
                             int ungated_blocks, int max_blocks, bool one_gpu, double timeout)
    : device_(device),
      ungated_blocks_(ungated_blocks),
      max_blocks_(max_blocks),
      one_gpu_(one_gpu),
      roster_(std::move(roster)),
      report_memory_(device, Memory::kPinned, sizeof(Report)),
      report_(*new (reinterpret_cast<void*>(report_memory_.address())) Report{}),
      patience_{reinterpret_cast<ChannelState*>(state), &report_, timeout < 1e9 ? uint64_t(timeout * 1e9) : UINT64_MAX},
      traffic_(roster_.geometry.size) {
  if (roster_.geometry.size > kMaxKernelRanks) throw std::invalid_argument("too many ranks for one kernel");
  for (uintptr_t mailbox : mailboxes) mailboxes_.push_back(reinterpret_cast<char*>(mailbox));
  OnDevice on(device);
  early_ = can_launch_early();
}

// An envelope vouches for a payload, for earlier puts, or that earlier kernels are done with the destination.
// On one GPU the end of those kernels has seen to the last.
bool KernelChannel::needs_fence() const {
  bool sends = false;
  for (const Traffic& t : traffic_) {
    if (t.send_bytes && t.send_bytes <= roster_.geometry.inline_bytes) return true;
    sends |= t.send_bytes != 0;
  }
  return !sends || !one_gpu_;
}

void KernelChannel::start(const Exchange& exchange, uintptr_t stream, bool captured) {
  ExchangeLaunch common{
      exchange.call, roster_.geometry,           patience_, neighbours_, 0, 0, kAlone, true, exchange.counted, false,
      kGeneral,      captured ? 0 : ++exchanges_};
  add_tag(common.call.envelope, tag);
  roster_.route(exchange, traffic_.data());
  // A halo's many boxes are faster as tiles. Behind an envelope, one block would pack them one after another.
  if (common.call.envelope.flags & kOfHalo) common.team.inline_bytes = 0;
  choose_path(common, traffic_);
  common.fenced = needs_fence();
  while ((2 << common.lane_bits) * common.team.size <= kThreads) ++common.lane_bits;
  int64_t tiles = 0;
  for (const Traffic& t : traffic_)
    if (const int64_t bytes = larger(t.send_bytes, t.address ? 0 : t.recv_bytes); bytes > common.team.inline_bytes)
      tiles += pieces(bytes, kTileBytes);
  if (tiles) tiles += larger(exchange.box_count / 2 - common.team.size, 0);  // each box begins a tile
  if (common.call.envelope.flags & kAsks) tiles = 0;
  const bool gated = tiles > kUngatedTiles * ungated_blocks_;
  const int widest = common.path == kLarge && exchange.flat_blocks ? exchange.flat_blocks : max_blocks_;
  const int blocks = std::clamp<int64_t>(tiles, 1, gated ? widest : ungated_blocks_);

  OnDevice on(device_);
  WideLaunches* wide = gated && !captured ? &WideLaunches::on(device_) : nullptr;
  const bool early = early_ && !captured;
  if (wide) wide->before(this, stream);
  if (gated) {
    common.role = kGate;
    launch_exchange(common, traffic_.data(), mailboxes_.data(), 1, early, stream);
    common.role = kBehindGate;
  }
  launch_exchange(common, traffic_.data(), mailboxes_.data(), blocks, early, stream);
  if (wide) wide->after(stream);
  if (!captured) operations_ |= uint64_t(1) << common.call.envelope.op;
}

bool KernelChannel::has_succeeded() const { return !acquire(report_.stalled) && !report_.answer_failed; }

void KernelChannel::revoke(uint16_t op, uint16_t flags, uintptr_t stream) {
  Exchange nothing;
  nothing.traffic.resize(traffic_.size());
  nothing.sign(op, 0, 0, 0, flags | kRevokes);
  const uint64_t operations = operations_;
  start(nothing, stream, false);
  operations_ = operations;
}

void KernelChannel::set_neighbours(const std::vector<int>& places) {
  neighbours_ = 0;
  for (int j : places) neighbours_ |= uint64_t(1) << j;
}

void KernelChannel::wait_until(uintptr_t word, int width, bool is_signed, int comparison, uint64_t value,
                               uintptr_t stream) {
  OnDevice on(device_);
  launch_wait(patience_, word, width, is_signed, comparison, value, stream);
}

void KernelChannel::abort() { __atomic_store_n(&report_.abort, 1, __ATOMIC_RELEASE); }

std::pair<bool, std::vector<Heard>> KernelChannel::answer() const {
  return {report_.answer_failed != 0, {report_.answer, report_.answer + traffic_.size()}};
}

std::tuple<uint32_t, uint64_t, std::vector<Heard>> KernelChannel::faults() const {
  const uint32_t fresh = acquire(report_.faults) - report_.faults_taken;
  if (!fresh) return {};
  return {fresh, report_.fault_number, {report_.fault, report_.fault + traffic_.size()}};
}

void KernelChannel::take_faults() {
  __atomic_store_n(&report_.alarm, 0, __ATOMIC_SEQ_CST);
  __atomic_store_n(&report_.faults_taken, acquire(report_.faults), __ATOMIC_RELEASE);
}

std::pair<int, std::vector<int>> KernelChannel::waiting() const {
  std::pair<int, std::vector<int>> found;
  for (int j = 0; j < roster_.geometry.size; ++j) {
    const int op = __atomic_load_n(&report_.missing[j], __ATOMIC_RELAXED);
    if (!op || j == roster_.geometry.rank) continue;
    found.first = op;
    found.second.push_back(roster_.ranks[j]);
  }
  return found;
}

std::optional<std::tuple<bool, int, std::vector<int>>> KernelChannel::stall() const {
  if (!acquire(report_.stalled)) return {};
  return std::tuple(report_.late != 0, int(report_.stalled_op), waiting().second);
}

}  // namespace shmem
