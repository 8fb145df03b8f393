#include "engine/mpi_steps.h"

namespace shmem {

Messages::Messages(const Communicator& comm, std::vector<Batch> batches, std::vector<Window> windows, Position dst,
                   Position src, char* buffer, int64_t slot_bytes, bool staged)
    : comm_(comm),
      batches_(std::move(batches)),
      windows_(std::move(windows)),
      dst_(dst),
      src_(src),
      buffer_(buffer),
      slot_bytes_(slot_bytes),
      staged_(staged) {
  for (const Window& window : windows_)
    for (const auto* messages : {&window.receives, &window.sends})
      for (const Message& message : *messages) bytes_ += message.bytes;
}

// The first batch waits for the stream even if it packs nothing: earlier work may be using the arrays or the buffer.
void Messages::pack(Executor& e) {
  moves_.clear();
  for (const Piece& piece : batches_[packed_].packs)
    moves_.push_back(
        {{slot(packed_, false), nullptr, piece.offset}, {e.address(src_), &piece.shape, piece.start}, piece.bytes});
  if (!moves_.empty()) e.copy(moves_, staged_, e.stream);
  marks_[packed_ % kSlots] = packed_ && moves_.empty() ? Executor::kReached : e.mark(e.stream, moves_.empty());
  ++packed_;
}

// As many windows as are packed and may be in flight. Receives come first, so that fewer messages arrive unexpected.
void Messages::post(Executor& e) {
  const size_t first = posted_;
  for (; posted_ < windows_.size() && posted_ - completed_ < kSlots; ++posted_, e.moved()) {
    const size_t batch = windows_[posted_].batch;
    if (batch == packed_ || !e.reached(marks_[batch % kSlots])) break;
    for (const Message& m : windows_[posted_].receives)
      requests_[posted_ % kSlots].receive(comm_, (m.buffered ? slot(batch, true) : e.pointer(dst_)) + m.offset, m.bytes,
                                          m.peer, kDataTag);
  }
  for (size_t n = first; n < posted_; ++n)
    for (const Message& m : windows_[n].sends)
      requests_[n % kSlots].send(comm_, (m.buffered ? slot(windows_[n].batch, false) : e.pointer(src_)) + m.offset,
                                 m.bytes, m.peer, kDataTag);
}

// Several batches are unpacked on another stream, so that both directions of the bus are busy. A single one is left
// on the call's stream.
void Messages::unpack(Executor& e) {
  const bool is_alone = batches_.size() == 1;
  moves_.clear();
  for (const Piece& piece : batches_[unpacked_].unpacks)
    moves_.push_back(
        {{e.address(dst_), &piece.shape, piece.start}, {slot(unpacked_, true), nullptr, piece.offset}, piece.bytes});
  if (!moves_.empty()) e.copy(moves_, staged_, is_alone ? e.stream : e.side);
  marks_[unpacked_++ % kSlots] = is_alone || moves_.empty() ? Executor::kReached : e.mark(e.side, false);
}

Outcome Messages::advance(Executor& e, bool first) {
  if (bytes_ >= kLongWork) e.unlock();
  if (first) {
    packed_ = unpacked_ = freed_ = posted_ = completed_ = 0;
    pack(e);
    if (e.device) return Outcome::kWaitsForDevice;  // a kernel beside this step keeps the GPU busy while we post
  }
  post(e);
  // Steps beside this one start before the first test, in which MPI may copy for long.
  if (first) return Outcome::kWaitsForPeers;
  if (completed_ < posted_ && requests_[completed_ % kSlots].test()) {
    if (++completed_ == windows_.size() || windows_[completed_].batch > unpacked_) unpack(e);
    e.moved();
  }
  if (freed_ < unpacked_ && e.reached(marks_[freed_ % kSlots])) ++freed_, e.moved();
  if (packed_ < batches_.size() && packed_ - freed_ < kSlots) pack(e), e.moved();
  if (freed_ == batches_.size()) return Outcome::kDone;
  return completed_ < posted_ ? Outcome::kWaitsForPeers : Outcome::kWaitsForDevice;
}

void Messages::missing(Executor&, std::vector<int>& ranks) {
  for (Requests& requests : requests_) requests.missing(ranks);
}

bool Messages::is_settled() {
  return std::all_of(std::begin(requests_), std::end(requests_), [](Requests& requests) { return requests.test(); });
}

}  // namespace shmem
