// The step that transforms a block on the host, along one axis or along two.
#pragma once

#include "engine/executor.h"
#include "fft/tile.h"

namespace shmem::fft {

// The sizes of vector, in bytes, that this processor runs. The widest is first.
std::vector<int> vector_sizes();
const Kernels& find_kernels(int vector_bytes, bool is_single);

// The stretch of every line that lies in one array.
struct Piece {
  Position at;
  std::optional<Position> base;  // the word with the address that `at` counts from, if that is a peer's
  int64_t points, step;
  std::vector<int64_t> strides;  // of the phase's loops
};

// The source or the result of a phase.
struct Side {
  std::vector<Piece> pieces;
  const int32_t* slots;
  bool is_complex, is_single;
  bool is_wide;     // all tiles of a group move together, in long runs
  bool is_fetched;  // into the cache, ahead of its use
  bool is_streamed;  // around the cache

  int64_t parts() const { return is_complex ? 2 : 1; }
  int64_t itemsize() const { return parts() * (is_single ? 4 : 8); }
};

// The transform along one axis. It goes through the lines in groups of a few tiles.
struct Phase {
  Side source, result;
  std::vector<TileStep> steps;
  std::vector<int64_t> lengths;  // of its loops. The last runs across the lanes
  int64_t tile_bytes, tiles;
  double scale;
};

class Transform : public Step {
 public:
  // The phases have their first `shared` loops in common, and take turns inside those. `tiles` has room for a group of
  // any phase, and `staging` for one tile of the last.
  Transform(const Kernels& kernels, std::vector<Phase> phases, size_t shared, char* tiles, char* staging)
      : kernels_(kernels), phases_(std::move(phases)), shared_(shared), tiles_(tiles), staging_(staging) {}

  // Returns now and then, so that the executor can advance the exchanges that were begun.
  Outcome advance(Executor& executor, bool first) override;

 private:
  struct Group {
    size_t phase = 0;
    std::vector<int64_t> index;  // of its first line, in each loop
    int64_t count = 0;           // of its lines. None is the end
    std::vector<Lines> source, result;
  };

  void locate(const Executor& executor, Group& group) const;
  void follow(const Executor& executor, const Group& group, Group& next) const;
  void look_ahead(const Group& group, const Group& next);
  void run(const Group& group);
  void store(const Phase& phase, char* tiles, const Lines& lines, int64_t first, int64_t count) const;

  const Kernels& kernels_;
  const std::vector<Phase> phases_;
  const size_t shared_;
  char *const tiles_, *const staging_;
  Group group_, next_;
  std::vector<Runs> runs_;
  Lookahead lookahead_ = {};
};

}  // namespace shmem::fft
