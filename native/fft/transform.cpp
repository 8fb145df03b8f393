#include "fft/transform.h"

#include "host/host_copy.h"

namespace shmem::fft {
namespace {

constexpr int64_t kTurnBytes = 1 << 20;  // of tiles, before the executor gets a turn
constexpr int64_t kStagedBytes = 8 << 10;

int64_t itemsize(const Lines& lines) { return (lines.is_complex ? 2 : 1) * (lines.is_single ? 4 : 8); }

// No runs unless the lines are contiguous in one direction.
Runs runs_of(const Lines& lines, int64_t count) {
  const int64_t item = itemsize(lines);
  if (lines.pitch == item) return {lines.start, count * item, lines.points, lines.step};
  return {lines.start, lines.points * item, lines.step == item ? count : 0, lines.pitch};
}

void find_lines(const Executor& e, const Side& side, const std::vector<int64_t>& index, std::vector<Lines>& found) {
  found.resize(side.pieces.size());
  const int32_t* slots = side.slots;
  for (size_t i = 0; i < found.size(); ++i) {
    const Piece& piece = side.pieces[i];
    int64_t offset = piece.base ? *reinterpret_cast<const int64_t*>(e.pointer(*piece.base)) : 0;
    for (size_t loop = 0; loop < index.size(); ++loop) offset += index[loop] * piece.strides[loop];
    char* const start = reinterpret_cast<char*>(uintptr_t(e.pointer({piece.at.array, 0})) + piece.at.offset + offset);
    found[i] = {start, piece.points, piece.step, piece.strides.back(), slots, side.is_complex, side.is_single};
    slots += piece.points * side.parts();
  }
}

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
    group_.index.assign(phases_[0].lengths.size(), 0);
    locate(executor, group_);
  }
  for (int64_t bytes = 0; group_.count && bytes < kTurnBytes; std::swap(group_, next_)) {
    bytes += phases_[group_.phase].tile_bytes * group_.count / kernels_.lanes;
    if (bytes >= kLongWork) executor.unlock();
    follow(executor, group_, next_);
    look_ahead(group_, next_);
    run(group_);
  }
  finish_streaming();
  executor.moved();
  return group_.count ? Outcome::kWaitsForDevice : Outcome::kDone;
}

// Finds the lines of a group from its phase and index.
void Transform::locate(const Executor& executor, Group& group) const {
  const Phase& phase = phases_[group.phase];
  find_lines(executor, phase.source, group.index, group.source);
  find_lines(executor, phase.result, group.index, group.result);
  const int64_t left = phase.lengths.back() - group.index.back(), most = phase.tiles * kernels_.lanes;
  group.count = smaller(most, left);
  // Streaming is fastest if no cache line is left half written. One shorter group brings the later ones in step.
  const Lines& result = group.result[0];
  if (phase.result.is_streamed && left > 2 * most && result.pitch == itemsize(result) && result.step % kCacheLine == 0)
    group.count -= uintptr_t(result.start + most * result.pitch) % kCacheLine / result.pitch % most;
}

void Transform::follow(const Executor& executor, const Group& group, Group& next) const {
  const std::vector<int64_t>& lengths = phases_[group.phase].lengths;
  next.phase = group.phase, next.index = group.index, next.count = 0;
  if ((next.index.back() += group.count) == lengths.back()) {
    next.index.back() = 0;
    if (!count_up(next.index, lengths, shared_, lengths.size() - 1)) {
      next.phase = (group.phase + 1) % phases_.size();
      if (next.phase == 0 && !count_up(next.index, lengths, 0, shared_)) return;
      next.index.resize(phases_[next.phase].lengths.size());
    }
  }
  locate(executor, next);
}

// What this group will store to, and the next will load.
void Transform::look_ahead(const Group& group, const Group& next) {
  runs_.clear();
  int64_t cache_lines = 0, points = 1;
  const auto add = [&](const Side& side, const std::vector<Lines>& pieces, int64_t count) {
    for (size_t i = 0; side.is_fetched && i < pieces.size(); ++i) {
      Runs runs = runs_of(pieces[i], count);
      const int64_t lead = runs.pitch % kCacheLine ? kCacheLine - 1 : uintptr_t(runs.start) % kCacheLine;
      runs.bytes += lead;
      cache_lines += runs.count * ((runs.bytes + kCacheLine - 1) / kCacheLine);
      if (runs.count) runs_.emplace_back() = runs;
    }
  };
  const Phase& phase = phases_[group.phase];
  add(phase.result, group.result, group.count);
  if (next.count) add(phases_[next.phase].source, next.source, next.count);
  for (const TileStep& step : phase.steps) points += step.count * step.radix;
  points *= (group.count + kernels_.lanes - 1) / kernels_.lanes;
  lookahead_ = {runs_.data(), runs_.data() + runs_.size(), 0, (16 * cache_lines + points - 1) / points};
}

void Transform::run(const Group& group) {
  const Phase& phase = phases_[group.phase];
  const int64_t lanes = kernels_.lanes, apart = phase.source.is_wide || phase.result.is_wide ? phase.tile_bytes : 0;
  if (phase.source.is_wide)
    for (const Lines& lines : group.source) kernels_.load(tiles_, apart, lines, 0, group.count, 1);
  char* tile = tiles_;
  for (int64_t first = 0; first < group.count; first += lanes, tile += apart) {
    const int64_t count = smaller(lanes, group.count - first);
    if (!phase.source.is_wide)
      for (const Lines& lines : group.source) kernels_.load(tile, 0, lines, first, count, 1);
    for (const TileStep& step : phase.steps) kernels_.compute(tile, step, lookahead_);
    if (!phase.result.is_wide)
      for (const Lines& lines : group.result) store(phase, tile, lines, first, count);
  }
  if (phase.result.is_wide)
    for (const Lines& lines : group.result) store(phase, tiles_, lines, 0, group.count);
}

// What is streamed goes through the staging memory, since only whole cache lines can bypass the cache.
void Transform::store(const Phase& phase, char* tiles, const Lines& lines, int64_t first, int64_t count) const {
  if (!phase.result.is_streamed) return kernels_.store(tiles, phase.tile_bytes, lines, first, count, phase.scale);
  const Runs runs = runs_of(lines, count);
  const bool is_across = lines.pitch == itemsize(lines);
  const int64_t most = is_across ? larger(kStagedBytes / runs.bytes, 1) : runs.count;
  Lines staged = lines;
  staged.start = staging_;
  (is_across ? staged.step : staged.pitch) = runs.bytes;
  for (int64_t done = 0; done < runs.count; done += most) {
    const int64_t rows = smaller(most, runs.count - done);
    if (is_across) staged.points = rows, staged.slots = lines.slots + done * phase.result.parts();
    kernels_.store(tiles, phase.tile_bytes, staged, 0, count, phase.scale);
    stream_rows(lines.start + first * lines.pitch + done * runs.pitch, runs.pitch, staging_, runs.bytes, rows);
  }
}

}  // namespace shmem::fft
