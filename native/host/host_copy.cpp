#include "host/host_copy.h"

#include <cstring>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shmem {
namespace {

constexpr int64_t kLine = 64;
constexpr int64_t kManyPieces = 8;  // enough to pay for setting up a loop over them
constexpr int64_t kRunsInTurn = 256;
constexpr int64_t kIndexedRows = 512;

#ifdef __x86_64__
// Each copies whole cache lines to an aligned destination.
__attribute__((target("avx512f"))) void stream_avx512(char* to, const char* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) {
    __builtin_prefetch(from + i + 2048, 0, 2);
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + i), _mm512_loadu_si512(from + i));
  }
}

__attribute__((target("avx"))) void stream_avx(char* to, const char* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 32)
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i)));
}

void stream_sse2(char* to, const char* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 16)
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
}

const auto stream_lines = __builtin_cpu_supports("avx512f") ? stream_avx512
                          : __builtin_cpu_supports("avx")   ? stream_avx
                                                            : stream_sse2;

// memcpy uses `rep movsb`, which AMD's Zen 3 runs byte by byte if the destination lies a little further into its
// page than the source. That is common: a large NumPy array starts 16 bytes into a page, and ours start on one.
void copy_cached(char* to, const char* from, int64_t bytes) {
  int64_t i = 0;
  if ((uintptr_t(to) - uintptr_t(from) - 1) % 4096 < 31)
    for (; i + kLine <= bytes; i += kLine) std::memcpy(to + i, from + i, kLine);
  std::memcpy(to + i, from + i, bytes - i);
}
#else
void copy_cached(char* to, const char* from, int64_t bytes) { std::memcpy(to, from, bytes); }
void stream_lines(char* to, const char* from, int64_t bytes) { std::memcpy(to, from, bytes); }
#endif

inline void copy_run(char* to, const char* from, int64_t bytes, bool streaming) {
  // Constant sizes become single moves, which matters when every element is its own run.
  if (bytes == 4) {
    std::memcpy(to, from, 4);
  } else if (bytes == 8) {
    std::memcpy(to, from, 8);
  } else if (bytes == 16) {
    std::memcpy(to, from, 16);
  } else if (!streaming || bytes < 8 * kLine) {
    copy_cached(to, from, bytes);
  } else {
    stream_run(to, from, bytes);
  }
}

// Short pieces at equal distances, such as a face across an array's last axis. A loop this tight keeps many cache
// misses in flight. `Size` may be a constant.
template <class Size>
void copy_spaced(char* to, int64_t to_step, const char* from, int64_t from_step, int64_t count, Size size) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, size);
}

template <int64_t kBytes>
using Bytes = std::integral_constant<int64_t, kBytes>;

// Walks a region run by run, without a division per run.
class Cursor {
 public:
  explicit Cursor(const Region& region) : shape_(region.shape), at_(region.at(0)) {
    if (region.contiguous()) return;
    left_ = shape_->run - region.start % shape_->run;
    int64_t index = region.start / shape_->run;
    for (int d = 0; d < shape_->ndim; ++d) {
      index_[d] = index % shape_->extent[d];
      index /= shape_->extent[d];
    }
  }

  char* at() const { return at_; }
  int64_t left() const { return left_; }

  // How many pieces of that size lie `step` apart from here on: whole runs, or parts of the present one.
  int64_t pieces_ahead(int64_t bytes) const { return is_run(bytes) ? shape_->extent[0] - index_[0] : left_ / bytes; }
  bool has_many(int64_t bytes) const {  // without a division
    return is_run(bytes) ? shape_->extent[0] - index_[0] >= kManyPieces : left_ >= kManyPieces * bytes;
  }
  int64_t step(int64_t bytes) const { return is_run(bytes) ? shape_->stride[0] : bytes; }

  // Passes fewer than `pieces_ahead`.
  void skip(int64_t bytes, int64_t count) {
    at_ += count * step(bytes);
    if (is_run(bytes))
      index_[0] += count;
    else
      left_ -= count * bytes;
  }

  void advance(int64_t bytes) {
    int64_t jump = bytes;
    if ((left_ -= bytes) == 0) {
      left_ = shape_->run;
      jump -= shape_->run;
      for (int d = 0; d < shape_->ndim; ++d) {
        jump += shape_->stride[d];
        if (++index_[d] < shape_->extent[d]) break;
        jump -= shape_->stride[d] * shape_->extent[d];
        index_[d] = 0;
      }
    }
    at_ += jump;
  }

 private:
  bool is_run(int64_t bytes) const { return left_ == bytes && shape_->run == bytes; }

  const Shape* shape_;
  char* at_;
  int64_t left_ = INT64_MAX;
  int64_t index_[kMaxDims];
};

// Copies all but the last of the short pieces that are evenly spaced on both sides, and returns their bytes.
int64_t copy_ahead(Cursor& to, Cursor& from, int64_t bytes, int64_t left) {
  const int64_t count = smaller(left / bytes, smaller(to.pieces_ahead(bytes), from.pieces_ahead(bytes))) - 1;
  const auto copy = [&](auto size) { copy_spaced(to.at(), to.step(bytes), from.at(), from.step(bytes), count, size); };
  switch (bytes) {
    case 4: copy(Bytes<4>()); break;
    case 8: copy(Bytes<8>()); break;
    case 16: copy(Bytes<16>()); break;
    default: copy(bytes);
  }
  to.skip(bytes, count);
  from.skip(bytes, count);
  return count * bytes;
}

// The bytes of its runs, if there are many and each is part of a cache line. Otherwise 0.
int64_t short_run(const Move& move) {
  const Region& strided = move.from.contiguous() ? move.to : move.from;
  const int64_t run = strided.contiguous() ? kLine : strided.shape->run;
  return run < kLine && move.bytes > kRunsInTurn * run ? run : 0;
}

// The rows that an index lists, from packed row `first` on. `Size` may be a constant.
template <bool kPuts, class Size>
void move_listed(char* to, const char* from, int64_t first, const int64_t* index, int64_t count, int64_t pitch,
                 Size width) {
  for (int64_t k = 0; k < count; ++k) {
    const int64_t packed = (first + k) * width, spread = index[k] * pitch;
    if constexpr (std::is_integral_v<Size>)
      copy_run(to + (kPuts ? spread : packed), from + (kPuts ? packed : spread), width, false);
    else
      std::memcpy(to + (kPuts ? spread : packed), from + (kPuts ? packed : spread), width);
  }
}

template <bool kPuts>
void move_rows(char* to, const char* from, const RowChoice& rows) {
  const auto by_index = [&](int64_t first, const int64_t* index, int64_t count) {
    const auto move = [&](auto width) { move_listed<kPuts>(to, from, first, index, count, rows.pitch, width); };
    switch (rows.width) {
      case 1: return move(Bytes<1>());
      case 2: return move(Bytes<2>());
      case 4: return move(Bytes<4>());
      case 8: return move(Bytes<8>());
      case 12: return move(Bytes<12>());
      case 16: return move(Bytes<16>());
      case 24: return move(Bytes<24>());
      default: return move(rows.width);
    }
  };
  const auto [pitch, width, count, list, listed] = rows;
  if (listed < 0) return by_index(0, list, count);

  if (pitch == width && count >= kManyPieces * listed) {  // the runs between the listed rows are long
    for (int64_t skipped = 0, k = 0; k < count; ++skipped) {
      const int64_t end = skipped < listed ? list[skipped] - skipped : count;
      const int64_t packed = k * width, spread = (k + skipped) * width;
      copy_run(to + (kPuts ? spread : packed), from + (kPuts ? packed : spread), (end - k) * width, false);
      k = end;
    }
    return;
  }

  // The end of each short run would be a mispredicted branch, so a few rows at a time get an index.
  for (int64_t row = 0, skipped = 0; row < count + listed; row += kIndexedRows) {
    const int64_t first = row - skipped, length = smaller(kIndexedRows, count + listed - row);
    bool is_listed[kIndexedRows] = {};
    for (; skipped < listed && list[skipped] < row + length; ++skipped) is_listed[list[skipped] - row] = true;
    int64_t index[kIndexedRows], found = 0;
    for (int64_t i = 0; i < length; found += !is_listed[i++]) index[found] = row + i;
    by_index(first, index, found);
  }
}

}  // namespace

// Non-temporal stores escape the ordering that x86 gives to all others.
void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

void stream_run(char* to, const char* from, int64_t bytes) {
  const int64_t head = smaller(-uintptr_t(to) % kLine, bytes), body = (bytes - head) / kLine * kLine;
  if (head) std::memcpy(to, from, head);
  stream_lines(to + head, from + head, body);
  if (head + body < bytes) std::memcpy(to + head + body, from + head + body, bytes - head - body);
}

void take_rows(char* to, const char* from, const RowChoice& rows) { move_rows<false>(to, from, rows); }
void put_rows(char* to, const char* from, const RowChoice& rows) { move_rows<true>(to, from, rows); }

void host_copy(const Move& move, bool streaming) {
  if (move.bytes == 0) return;
  if (!streaming && move.to.contiguous() && move.from.contiguous())
    return copy_run(move.to.flat(), move.from.flat(), move.bytes, false);
  Cursor to(move.to), from(move.from);
  for (int64_t left = move.bytes; left;) {
    const int64_t bytes = smaller(left, smaller(to.left(), from.left()));
    if (bytes <= kLine && to.has_many(bytes) && from.has_many(bytes)) left -= copy_ahead(to, from, bytes, left);
    copy_run(to.at(), from.at(), bytes, streaming);
    to.advance(bytes);
    from.advance(bytes);
    left -= bytes;
  }
  if (streaming) finish_streaming();
}

void host_copy(const std::vector<Move>& moves) {
  int64_t most_runs = 0;
  for (const Move& move : moves) {
    if (short_run(move))
      most_runs = larger(most_runs, move.bytes / short_run(move));
    else
      host_copy(move, false);
  }
  for (int64_t first = 0; first < most_runs; first += kRunsInTurn)
    for (const Move& move : moves)
      if (const int64_t run = short_run(move), at = first * run; run && at < move.bytes)
        host_copy({move.to.from(at), move.from.from(at), smaller(kRunsInTurn * run, move.bytes - at)}, false);
}

}  // namespace shmem
