#include "fft/phase.h"

#include <cstring>

#include "host/host_copy.h"

namespace shmem::fft {
namespace {

constexpr int64_t kStagedRows = 16;  // at most, as in phases.py
constexpr int64_t kRowsAhead = 8;

int64_t parts(Element element) { return element.is_complex ? 2 : 1; }
int64_t size(Element element) { return parts(element) * (element.is_single ? 4 : 8); }

void find_lines(const Executor& e, const Side& side, const std::vector<int64_t>& index, std::vector<Lines>& found) {
  found.resize(side.pieces.size());
  const int32_t* slots = side.slots;
  for (size_t i = 0; i < found.size(); ++i) {
    const Piece& piece = side.pieces[i];
    uintptr_t start = uintptr_t(e.pointer({piece.at.array, 0})) + piece.at.offset;
    if (piece.base) start += *reinterpret_cast<const uintptr_t*>(e.pointer(*piece.base));
    for (size_t loop = 0; loop < index.size(); ++loop) start += index[loop] * piece.strides[loop];
    found[i] = {reinterpret_cast<char*>(start), piece.points, piece.step, piece.strides.back(), slots, side.element};
    slots += piece.points * parts(side.element);
  }
}

void find_rows(const Side& side, const std::vector<Lines>& pieces, char** rows) {
  const int32_t* leg = side.legs;
  for (const Lines& lines : pieces) {
    char* const start = lines.start;
    for (int64_t i = 0, points = lines.points, step = lines.step; i < points; ++i) rows[*leg++] = start + i * step;
  }
}

// The ends of a streamed run may share their cache lines. Waiting for one would hold up all later stores.
void fetch_ends(const char* run, int64_t bytes) {
  if (uintptr_t(run) % kCacheLine) __builtin_prefetch(run, 1);
  if (uintptr_t(run + bytes) % kCacheLine) __builtin_prefetch(run + bytes, 1);
}

}  // namespace

Phase::Phase(const Kernels& kernels, Side source, Side result, std::vector<TileStep> steps,
             std::vector<int64_t> lengths, int64_t tile_bytes, int64_t tiles, double scale, char* memory, char* staging)
    : kernels_(kernels),
      source_{std::move(source)},
      result_{std::move(result)},
      steps_(std::move(steps)),
      lengths_(std::move(lengths)),
      tile_bytes_(tile_bytes),
      tiles_(tiles),
      scale_(scale),
      memory_(memory),
      staging_(staging) {
  prepare(source_, source_.steps ? &steps_[source_.steps - 1] : nullptr);
  prepare(result_, result_.steps ? &steps_.back() : nullptr);
}

void Phase::prepare(Access& side, const TileStep* step) {
  if (!side.has_rows) return;
  int64_t points = 0;
  for (const Piece& piece : side.pieces) points += piece.points;
  side.step = step, side.used_rows = step ? step->count * step->radix : points;
  const int64_t rows = larger(side.used_rows, *std::max_element(side.legs, side.legs + points) + 1);
  if (rows > points) side.spare.resize(tiles_ * kernels_.lanes * size(side.element));
  side.rows.assign(rows, side.spare.data());
}

void Phase::locate(const Executor& executor, Group& group) const {
  find_lines(executor, source_, group.index, group.source);
  find_lines(executor, result_, group.index, group.result);
  const int64_t left = lengths_.back() - group.index.back(), most = tiles_ * kernels_.lanes;
  group.count = smaller(most, left);
  // Streaming is fastest if no cache line is left half written. One shorter group brings the later ones in step.
  const Lines& result = group.result[0];
  if (result_.is_streamed && result_.has_rows && left > 2 * most && result.step % kCacheLine == 0)
    group.count -= uintptr_t(result.start + most * result.pitch) % kCacheLine / result.pitch;
}

void Phase::add_fetches(const Group& group, std::vector<Runs>& runs) const {
  for (const auto& [side, pieces] : {std::pair(&source_, &group.source), std::pair(&result_, &group.result)}) {
    for (size_t i = 0; side->is_fetched && i < pieces->size(); ++i) {
      const Lines& lines = (*pieces)[i];
      const int64_t item = size(lines.element);
      Runs found = {uintptr_t(lines.start), group.count * item, lines.points, lines.step, side == &result_};
      if (!side->has_rows) found.bytes = lines.points * item, found.count = group.count, found.pitch = lines.pitch;
      if (found.pitch == found.bytes) found.bytes *= std::exchange(found.count, 1);
      runs.push_back(found);
    }
  }
}

int64_t Phase::points(int64_t lines) const {
  int64_t points = 0;
  for (const TileStep& step : steps_) points += step.count * step.radix;
  return points * ((lines + kernels_.lanes - 1) / kernels_.lanes);
}

void Phase::run(const Group& group, Lookahead& lookahead) {
  if (source_.has_rows) find_rows(source_, group.source, source_.rows.data());
  if (result_.has_rows) find_rows(result_, group.result, result_.rows.data());
  const int64_t lanes = kernels_.lanes, apart = source_.is_wide || result_.is_wide ? tile_bytes_ : 0;
  if (source_.is_wide) load(group, memory_, 0, group.count, lookahead);
  char* tile = memory_;
  for (int64_t first = 0; first < group.count; first += lanes, tile += apart) {
    const int64_t count = smaller(lanes, group.count - first);
    if (!source_.is_wide) load(group, tile, first, count, lookahead);
    const bool is_full = count == lanes;  // or else no step is applied on the way
    const TileStep *begin = steps_.data(), *end = begin + steps_.size();
    kernels_.compute(tile, begin + is_full * source_.steps, end - is_full * result_.steps, lookahead);
    if (!result_.is_wide) store(group, tile, first, count, lookahead);
  }
  if (result_.is_wide) store(group, memory_, 0, group.count, lookahead);
}

// Only a side with rows can be wide, so at most one tile is left to move line by line.
void Phase::load(const Group& group, char* tiles, int64_t first, int64_t count, Lookahead& lookahead) {
  const Access& side = source_;
  const int64_t full = side.has_rows ? count / kernels_.lanes : 0, done = full * kernels_.lanes;
  const Rows rows{side.rows.data(), first * size(side.element), 0, side.used_rows, side.slots, side.step, side.element};
  if (full) kernels_.load_rows(tiles, tile_bytes_, full, rows, 1, lookahead);
  for (size_t i = 0; done < count && i < group.source.size(); ++i)
    kernels_.load_lines(tiles + full * tile_bytes_, group.source[i], first + done, count - done, 1);
}

void Phase::store(const Group& group, char* tiles, int64_t first, int64_t count, Lookahead& lookahead) {
  const Access& side = result_;
  const int64_t full = side.has_rows ? count / kernels_.lanes : 0, done = full * kernels_.lanes;
  const Rows rows{side.rows.data(), first * size(side.element), 0, side.used_rows, side.slots, side.step, side.element};
  if (full && side.is_streamed)
    stream_rows(tiles, full, rows, lookahead);
  else if (full)
    kernels_.store_rows(tiles, tile_bytes_, full, rows, scale_, lookahead);
  for (size_t row = side.used_rows; row < side.rows.size(); ++row)
    std::memset(side.rows[row] + rows.offset, 0, done * size(side.element));
  for (size_t i = 0; done < count && i < group.result.size(); ++i) {
    if (side.is_streamed && !side.has_rows)
      stream_lines(tiles, group.result[i], first, count);
    else
      kernels_.store_lines(tiles + full * tile_bytes_, group.result[i], first + done, count - done, scale_);
  }
}

// What is streamed goes through the staging memory, since only whole cache lines can bypass the cache.
void Phase::stream_rows(char* tiles, int64_t count, Rows rows, Lookahead& lookahead) {
  const int64_t bytes = count * kernels_.lanes * size(rows.element), offset = std::exchange(rows.offset, 0);
  const int64_t total = rows.count, most = rows.step ? rows.step->radix : kStagedRows / 2;
  char* staged[kStagedRows];
  for (int64_t i = 0; i < most; ++i) staged[i] = staging_ + i * (bytes + kCacheLine);
  char* const* const to = std::exchange(rows.starts, staged);
  for (; rows.first < total; rows.first += most) {
    rows.count = smaller(most, total - rows.first);
    kernels_.store_rows(tiles, tile_bytes_, count, rows, scale_, lookahead);
    for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      if (row + kRowsAhead < total) fetch_ends(to[row + kRowsAhead] + offset, bytes);
      if (to[row] != result_.spare.data()) stream_run(to[row] + offset, staged[row - rows.first], bytes);
    }
  }
}

void Phase::stream_lines(char* tile, const Lines& lines, int64_t first, int64_t count) {
  Lines staged = lines;
  staged.start = staging_, staged.pitch = lines.points * lines.step;
  const int64_t runs = lines.pitch == staged.pitch ? 1 : count, bytes = count / runs * staged.pitch;
  char* const to = lines.start + first * lines.pitch;
  for (int64_t i = 0; i < runs; ++i) fetch_ends(to + i * lines.pitch, bytes);
  kernels_.store_lines(tile, staged, 0, count, scale_);
  for (int64_t i = 0; i < runs; ++i) stream_run(to + i * lines.pitch, staging_ + i * bytes, bytes);
}

}  // namespace shmem::fft
