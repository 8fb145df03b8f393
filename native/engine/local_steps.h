// The steps that involve no other rank.
#pragma once

#include "engine/executor.h"
#include "host/host_copy.h"
#include "host/host_reduce.h"

namespace shmem {

// The bytes of a shape that begins at a position, from `start` on.
struct Span {
  Position at;
  Shape shape;
  int64_t start;
};

// Who touches the memory: the host, kernels, or the copy engines where those suit.
enum class Agent { kHost, kKernel, kEngines };

struct Copy : Step {
  struct Item {
    Span to, from;
    int64_t bytes;
  };

  Copy(std::vector<Item> items, Agent agent) : items_(std::move(items)), agent_(agent) {}

  Outcome advance(Executor& e, bool) override {
    const auto region = [&](const Span& span) {
      return Region{agent_ == Agent::kHost ? e.pointer(span.at) : e.address(span.at), &span.shape, span.start};
    };
    moves_.clear();
    for (const Item& item : items_) moves_.push_back({region(item.to), region(item.from), item.bytes});
    if (agent_ == Agent::kHost && e.device)
      host_copy(moves_);
    else
      e.copy(moves_, agent_ == Agent::kEngines, e.stream);
    return Outcome::kDone;
  }

 private:
  std::vector<Item> items_;
  Agent agent_;
  std::vector<Move> moves_;
};

// Folds contiguous sources in their order. The result may be one of them.
struct Fold : Step {
  Fold(Reduction reduction, Position out, std::vector<Position> sources, int64_t bytes, bool on_host)
      : reduction_(reduction),
        reducer_(on_host ? find_reducer(reduction) : nullptr),
        out_(out),
        sources_(std::move(sources)),
        bytes_(bytes) {}

  Outcome advance(Executor& e, bool) override {
    operands_.clear();
    for (Position source : sources_) operands_.push_back(reducer_ ? e.pointer(source) : e.address(source));
    if (reducer_) {
      if (bytes_ >= kLongWork) e.unlock();
      reducer_(e.pointer(out_), operands_.data(), operands_.size(), bytes_);
    } else {
      e.device->fold(reduction_, e.address(out_), operands_, bytes_, e.stream);
      e.queued();
    }
    return Outcome::kDone;
  }

 private:
  Reduction reduction_;
  Reducer reducer_;
  Position out_;
  std::vector<Position> sources_;
  int64_t bytes_;
  std::vector<const char*> operands_;
};

// Adds boxes, which lie one after the other, to their cells in host memory.
struct AddBoxes : Step {
  AddBoxes(Reduction sum, std::vector<Copy::Item> boxes) : add_(find_reducer(sum)), boxes_(std::move(boxes)) {}

  Outcome advance(Executor& e, bool) override {
    for (const auto& [to, from, bytes] : boxes_) {
      if (bytes >= kLongWork) e.unlock();
      const Region cells{e.pointer(to.at), &to.shape, 0};
      // Gathered a block at a time, so that a face across the last axis is added as fast as any other.
      for (int64_t at = 0; at < bytes; at += sizeof block_) {
        const int64_t size = smaller(sizeof block_, bytes - at);
        const char* operands[] = {block_, e.pointer(from.at) + from.start + at};
        host_copy({{block_, nullptr, 0}, cells.from(at), size}, false);
        add_(block_, operands, 2, size);
        host_copy({cells.from(at), {block_, nullptr, 0}, size}, false);
      }
    }
    return Outcome::kDone;
  }

 private:
  Reducer add_;
  std::vector<Copy::Item> boxes_;
  char block_[4096];
};

// Launches a kernel that was compiled at run time. Each argument is one or more words.
struct Launch : Step {
  using Patch = std::pair<size_t, Position>;  // the word that holds this address

  Launch(Kernel kernel, std::vector<int64_t> words, const std::vector<size_t>& starts, std::vector<Patch> patches)
      : kernel_(kernel), words_(std::move(words)), patches_(std::move(patches)) {
    for (size_t start : starts) arguments_.push_back(&words_.at(start));
  }

  Outcome advance(Executor& e, bool) override {
    for (const auto& [word, at] : patches_) words_[word] = intptr_t(e.address(at));
    Kernel kernel = kernel_;
    kernel.early &= !e.captured;
    e.device->launch(kernel, arguments_, e.stream);
    e.queued();
    return Outcome::kDone;
  }

 private:
  Kernel kernel_;
  std::vector<int64_t> words_;
  std::vector<Patch> patches_;
  std::vector<void*> arguments_;
};

// The host waits for the stream. No stream ever waits for MPI, which can stall both ranks.
struct AwaitStream : Step {
  explicit AwaitStream(bool may_be_idle) : may_be_idle_(may_be_idle) {}

  Outcome advance(Executor& e, bool first) override {
    if (first) mark_ = e.mark(e.stream, may_be_idle_);
    return e.reached(mark_) ? Outcome::kDone : Outcome::kWaitsForDevice;
  }

 private:
  bool may_be_idle_;
  Executor::Mark mark_ = Executor::kReached;
};

// Later steps run on another stream, after the work so far. None is the call's own.
struct SwitchStream : Step {
  explicit SwitchStream(std::optional<uintptr_t> stream) : stream_(stream) {}

  Outcome advance(Executor& e, bool) override {
    const uintptr_t next = stream_.value_or(e.home);
    e.block(e.mark(e.stream, false), next);
    e.stream = next;
    e.queued();
    return Outcome::kDone;
  }

 private:
  std::optional<uintptr_t> stream_;
};

// Python does this step: a call of a vendor's FFT, for one.
struct Callback : Step {
  Outcome advance(Executor& e, bool) override {
    e.queued();
    return Outcome::kCallsBack;
  }
};

// Begins a step that runs beside the following ones.
struct Begin : Step {
  explicit Begin(std::shared_ptr<Step> step) : step_(std::move(step)) {}

  Outcome advance(Executor& e, bool) override {
    e.begin(*step_);
    return Outcome::kDone;
  }

 private:
  std::shared_ptr<Step> step_;
};

// Waits until only so many of those are left.
struct Finish : Step {
  explicit Finish(size_t left) : left_(left) {}
  Outcome advance(Executor& e, bool) override { return e.finish(left_); }

 private:
  size_t left_;
};

// Steps that run side by side. They start in their order.
struct Together : Step {
  explicit Together(std::vector<std::shared_ptr<Step>> steps) : steps_(std::move(steps)) {}

  Outcome advance(Executor& e, bool first) override {
    if (first) outcomes_.assign(steps_.size(), Outcome::kWaitsForDevice);
    Outcome worst = Outcome::kDone;
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (outcomes_[i] != Outcome::kDone) outcomes_[i] = steps_[i]->advance(e, first);
      worst = std::max(worst, outcomes_[i]);
    }
    return worst;
  }
  void missing(Executor& e, std::vector<int>& ranks) override {
    for (size_t i = 0; i < steps_.size(); ++i)
      if (outcomes_[i] == Outcome::kWaitsForPeers) steps_[i]->missing(e, ranks);
  }
  bool is_settled() override {
    return std::all_of(steps_.begin(), steps_.end(), [](const auto& step) { return step->is_settled(); });
  }

 private:
  std::vector<std::shared_ptr<Step>> steps_;
  std::vector<Outcome> outcomes_;
};

}  // namespace shmem
