// The steps that call MPI: the rounds of a verdict, and the messages of an exchange.
#pragma once

#include <utility>

#include "engine/executor.h"
#include "host/host_copy.h"

namespace shmem {

// Data that travels behind a tally or an envelope.
struct Rider {
  int peer;
  Position at;
  int bytes;
};

// Bytes of an array that are packed into a buffer, or unpacked from it.
struct Piece {
  Shape shape;
  int64_t start, bytes;
  int64_t offset;  // in the buffer
};

class VerdictStep : public Step {
 public:
  bool is_verdict() const override { return true; }

 protected:
  explicit VerdictStep(std::vector<Rider> riders) : riders_(std::move(riders)) {}

  const std::vector<Payload>& payloads(Executor& e) {
    payloads_.clear();
    for (const Rider& rider : riders_) payloads_.push_back({rider.peer, e.pointer(rider.at), rider.bytes});
    return payloads_;
  }

 private:
  std::vector<Rider> riders_;
  std::vector<Payload> payloads_;
};

// One round of the team's verdict. After a disagreement the rounds go on, so that all ranks learn of it.
struct Vote : VerdictStep {
  // The first round has a `balance`.
  Vote(std::vector<Rider> riders, std::optional<uint64_t> balance)
      : VerdictStep(std::move(riders)), balance_(balance) {}

  Outcome advance(Executor& e, bool first) override {
    Verdicts& verdicts = *e.verdicts;
    if (verdicts.revoked) return Outcome::kNeedsPython;
    if (first && balance_) verdicts.open(e.signature(), std::exchange(e.flags, kContinues) & (kBad | kAsks), *balance_);
    if (first) verdicts.send(payloads(e));
    if (!verdicts.poll()) return Outcome::kWaitsForVerdict;
    return verdicts.is_concluded() && !verdicts.tally().agrees() ? Outcome::kNeedsPython : Outcome::kDone;
  }

  void missing(Executor& e, std::vector<int>& ranks) override { e.verdicts->missing(ranks); }

 private:
  std::optional<uint64_t> balance_;
};

// Trades envelopes with the neighbours, and unpacks the data of those that agree.
struct Greet : VerdictStep {
  using Arrival = std::pair<int, std::vector<Piece>>;  // by sender

  Greet(std::vector<Rider> riders, Position dst, std::vector<Arrival> arrivals)
      : VerdictStep(std::move(riders)), dst_(dst), arrivals_(std::move(arrivals)) {}

  Outcome advance(Executor& e, bool first) override {
    Verdicts& verdicts = *e.verdicts;
    if (verdicts.revoked) return Outcome::kNeedsPython;
    if (first) verdicts.greet(e.signature(), payloads(e));
    if (!verdicts.poll_neighbours()) return Outcome::kWaitsForPeers;
    e.flags = 0;
    for (const auto& [peer, pieces] : arrivals_)
      if (char* data = verdicts.data_from(peer))
        for (const Piece& piece : pieces)
          host_copy({{e.pointer(dst_), &piece.shape, piece.start}, {data, nullptr, piece.offset}, piece.bytes}, false);
    return verdicts.is_disputed() ? Outcome::kNeedsPython : Outcome::kDone;
  }

  void missing(Executor& e, std::vector<int>& ranks) override { e.verdicts->missing_neighbours(ranks); }

 private:
  Position dst_;
  std::vector<Arrival> arrivals_;
};

// Packs, posts, completes and unpacks the batches of shmem/_routes/batches.py, each in their order.
class Messages : public Step {
 public:
  static constexpr size_t kSlots = 4;  // batches in flight, and windows

  struct Message {
    int peer, bytes;
    bool buffered;
    int64_t offset;  // in the slot if it is buffered, and otherwise in the array
  };
  struct Window {
    std::vector<Message> receives, sends;
    size_t batch;
  };
  struct Batch {
    std::vector<Piece> packs, unpacks;
  };

  // `buffer` has two slots for each batch in flight: one to send from, and one to receive into.
  Messages(const Communicator& comm, std::vector<Batch> batches, std::vector<Window> windows, Position dst,
           Position src, char* buffer, int64_t slot_bytes, bool staged);

  Outcome advance(Executor& e, bool first) override;
  void missing(Executor&, std::vector<int>& ranks) override;
  bool is_settled() override;

 private:
  char* slot(size_t batch, bool incoming) const { return buffer_ + (2 * (batch % kSlots) + incoming) * slot_bytes_; }
  void pack(Executor& e);
  void post(Executor& e);
  void unpack(Executor& e);

  const Communicator comm_;
  const std::vector<Batch> batches_;
  const std::vector<Window> windows_;
  const Position dst_, src_;
  char* const buffer_;
  const int64_t slot_bytes_;
  const bool staged_;
  int64_t bytes_ = 0;
  size_t packed_ = 0, unpacked_ = 0, freed_ = 0;  // batches
  size_t posted_ = 0, completed_ = 0;             // windows
  Executor::Mark marks_[kSlots];                  // the end of a batch's packing, and later of its unpacking
  Requests requests_[kSlots];
  std::vector<Move> moves_;
};

}  // namespace shmem
