#include "fft/transform.h"

#include <numeric>

#include "host/host_copy.h"

namespace shmem::fft {
namespace {

constexpr int64_t kTurnBytes = 1 << 20;  // of tiles, before the executor gets a turn

// Counts up the loops from `first` to before `end`. False once they have all wrapped around.
bool count_up(std::vector<int64_t>& index, const std::vector<int64_t>& lengths, size_t first, size_t end) {
  for (size_t loop = end; loop-- > first; index[loop] = 0)
    if (++index[loop] < lengths[loop]) return true;
  return false;
}

template <int kVectorBytes>
const Kernels& kernels_of(bool is_single) {
  return is_single ? kernels<float, kVectorBytes>() : kernels<double, kVectorBytes>();
}

}  // namespace

std::vector<int> vector_sizes() {
  std::vector<int> sizes;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) sizes.push_back(64);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sizes.push_back(32);
#endif
  sizes.push_back(16);
  return sizes;
}

const Kernels& find_kernels([[maybe_unused]] int vector_bytes, bool is_single) {
#ifdef __x86_64__
  if (vector_bytes == 64) return kernels_of<64>(is_single);
  if (vector_bytes == 32) return kernels_of<32>(is_single);
#endif
  return kernels_of<16>(is_single);
}

Outcome Transform::advance(Executor& executor, bool first) {
  if (first) {
    group_.phase = 0;
    group_.index.assign(phases_[0].lengths().size(), 0);
    phases_[0].locate(executor, group_);
  }
  for (int64_t bytes = 0; group_.count && bytes < kTurnBytes; std::swap(group_, next_)) {
    Phase& phase = phases_[group_.phase];
    bytes += phase.bytes(group_.count);
    if (bytes >= kLongWork) executor.unlock();
    follow(executor);
    look_ahead(executor);
    phase.run(group_, lookahead_);
  }
  finish_streaming();
  executor.moved();
  return group_.count ? Outcome::kWaitsForDevice : Outcome::kDone;  // having moved, it comes straight back
}

// Finds the group after the current one. At the end it has no lines.
void Transform::follow(const Executor& executor) {
  const std::vector<int64_t>& lengths = phases_[group_.phase].lengths();
  next_.phase = group_.phase, next_.index = group_.index;
  if ((next_.index.back() += group_.count) == lengths.back()) {
    next_.index.back() = 0;
    if (!count_up(next_.index, lengths, shared_, lengths.size() - 1)) return follow_phase(executor, next_);
  }
  phases_[next_.phase].locate(executor, next_);
}

// Finds the first group after the current phase's turn.
void Transform::follow_phase(const Executor& executor, Group& next) const {
  next.phase = (group_.phase + 1) % phases_.size(), next.count = 0;
  next.index.assign(group_.index.begin(), group_.index.begin() + shared_);
  next.index.resize(phases_[next.phase].lengths().size());
  if (next.phase > 0 || count_up(next.index, phases_[0].lengths(), 0, shared_))
    phases_[next.phase].locate(executor, next);
}

// A group fetches the memory of the next. A phase that needs none fetches for the next phase, all through its turn.
void Transform::look_ahead(const Executor& executor) {
  const Phase& phase = phases_[group_.phase];
  int64_t lines = group_.count;
  if (!phase.fetches()) {
    if (std::any_of(group_.index.begin() + shared_, group_.index.end(), [](int64_t i) { return i > 0; })) return;
    lines = std::accumulate(phase.lengths().begin() + shared_, phase.lengths().end(), int64_t(1), std::multiplies());
    follow_phase(executor, later_);
  }
  const Group& wanted = phase.fetches() ? next_ : later_;
  runs_.clear();
  if (wanted.count) phases_[wanted.phase].add_fetches(wanted, runs_);
  int64_t bytes = 0;
  for (const Runs& runs : runs_) bytes += runs.count * (runs.bytes + 2 * kCacheLine);  // a run's end wastes a turn
  lookahead_ = {0, 0, false, runs_.data(), runs_.data() + runs_.size(), bytes / (phase.points(lines) + 1) + 1};
}

}  // namespace shmem::fft
