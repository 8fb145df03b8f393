// The transform of a block along one axis. It goes through the lines in groups of a few tiles.
#pragma once

#include "engine/executor.h"
#include "fft/tile.h"

namespace shmem::fft {

// The stretch of every line that lies in one array.
struct Piece {
  Position at;
  std::optional<Position> base;  // the word with the address that `at` counts from, if that is a peer's
  int64_t points, step;
  std::vector<int64_t> strides;  // of the phase's loops
};

// The source or the result. shmem/fft/_local/host/phases.py describes the members.
struct Side {
  std::vector<Piece> pieces;
  Element element;
  const int32_t *slots, *legs;
  size_t steps;
  bool has_rows, is_wide, is_fetched, is_streamed;
};

struct Group {
  size_t phase = 0;
  std::vector<int64_t> index;         // of its first line, in each loop
  int64_t count = 0;                  // of its lines
  std::vector<Lines> source, result;  // by piece
};

class Phase {
 public:
  // `memory` has room for a group's tiles, and then `staging` for a tile or for 16 of the group's rows.
  Phase(const Kernels& kernels, Side source, Side result, std::vector<TileStep> steps, std::vector<int64_t> lengths,
        int64_t tile_bytes, int64_t tiles, double scale, char* memory, char* staging);
  Phase(Phase&&) = default;  // a copy would point into the original

  const std::vector<int64_t>& lengths() const { return lengths_; }  // of the loops. The last runs across the lanes
  // Finds the lines of the group that begins at its index.
  void locate(const Executor& executor, Group& group) const;
  // Adds what is to be in the cache before the group's turn.
  void add_fetches(const Group& group, std::vector<Runs>& runs) const;
  bool fetches() const { return source_.is_fetched || result_.is_fetched; }
  // For so many lines: the legs of all butterflies, and the bytes of the tiles.
  int64_t points(int64_t lines) const;
  int64_t bytes(int64_t lines) const { return tile_bytes_ * lines / kernels_.lanes; }
  void run(const Group& group, Lookahead& lookahead);

 private:
  // A side, with the addresses of the current group's rows.
  struct Access : Side {
    const TileStep* step = nullptr;
    int64_t used_rows = 0;  // any further ones are stored as zeros
    std::vector<char*> rows = {};
    std::vector<char> spare = {};  // the row of a leg that has none in memory: zeros to load, or a place to store
  };

  void prepare(Access& side, const TileStep* step);
  void load(const Group& group, char* tiles, int64_t first, int64_t count, Lookahead& lookahead);
  void store(const Group& group, char* tiles, int64_t first, int64_t count, Lookahead& lookahead);
  void stream_rows(char* tiles, int64_t count, Rows rows, Lookahead& lookahead);
  void stream_lines(char* tile, const Lines& lines, int64_t first, int64_t count);

  const Kernels& kernels_;
  Access source_, result_;
  std::vector<TileStep> steps_;
  std::vector<int64_t> lengths_;
  int64_t tile_bytes_, tiles_;
  double scale_;
  char *memory_, *staging_;
};

}  // namespace shmem::fft
