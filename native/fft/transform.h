// The step that transforms a block on the host, along one axis or along two.
#pragma once

#include "fft/phase.h"

namespace shmem::fft {

// The sizes of vector, in bytes, that this processor runs. The widest is first.
std::vector<int> vector_sizes();
const Kernels& find_kernels(int vector_bytes, bool is_single);

class Transform : public Step {
 public:
  // The phases have their first `shared` loops in common, and take turns inside those.
  Transform(std::vector<Phase> phases, size_t shared) : phases_(std::move(phases)), shared_(shared) {}

  // Returns now and then, so that the executor can advance the exchanges that were begun.
  Outcome advance(Executor& executor, bool first) override;

 private:
  void follow(const Executor& executor);
  void follow_phase(const Executor& executor, Group& next) const;
  void look_ahead(const Executor& executor);

  std::vector<Phase> phases_;
  const size_t shared_;
  Group group_, next_, later_;
  std::vector<Runs> runs_;
  Lookahead lookahead_ = {};
};

}  // namespace shmem::fft
