#include "fft/transform.h"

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
    phase_ = 0;
    group_.index.assign(phases_[0].lengths().size(), 0);
    phases_[0].locate(executor, group_);
  }
  for (int64_t bytes = 0; group_.count && bytes < kTurnBytes; std::swap(group_, next_), phase_ = next_phase_) {
    bytes += phases_[phase_].bytes(group_);
    if (bytes >= kLongWork) executor.unlock();
    follow(executor);
    look_ahead();
    phases_[phase_].run(group_, lookahead_);
  }
  finish_streaming();
  executor.moved();
  return group_.count ? Outcome::kWaitsForDevice : Outcome::kDone;
}

// Finds the group after the current one. At the end it has no lines.
void Transform::follow(const Executor& executor) {
  const std::vector<int64_t>& lengths = phases_[phase_].lengths();
  next_phase_ = phase_, next_.index = group_.index, next_.count = 0;
  if ((next_.index.back() += group_.count) == lengths.back()) {
    next_.index.back() = 0;
    if (!count_up(next_.index, lengths, shared_, lengths.size() - 1)) {
      next_phase_ = (phase_ + 1) % phases_.size();
      if (next_phase_ == 0 && !count_up(next_.index, lengths, 0, shared_)) return;
      next_.index.resize(phases_[next_phase_].lengths().size());
    }
  }
  phases_[next_phase_].locate(executor, next_);
}

// The next group's memory is fetched during the butterflies of the current one.
void Transform::look_ahead() {
  runs_.clear();
  if (next_.count) phases_[next_phase_].add_fetches(next_, runs_);
  int64_t bytes = 0;
  for (const Runs& runs : runs_) bytes += runs.count * (runs.bytes + 2 * kCacheLine);  // a run's end wastes a turn
  lookahead_ = {0, 0, runs_.data(), runs_.data() + runs_.size(), bytes / (phases_[phase_].points(group_) + 1) + 1};
}

}  // namespace shmem::fft
