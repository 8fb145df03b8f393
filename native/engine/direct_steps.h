// The steps of the direct routes. The first exchange of a call is its verdict, and fails into Python.
#pragma once

#include <utility>

#include "engine/executor.h"
#include "host/host_channel.h"

namespace shmem {

// Runs a host channel's copies on a stream.
struct StreamMover : Mover {
  explicit StreamMover(std::shared_ptr<Device> device) : device_(std::move(device)), end_(device_->new_marker()) {}

  void start(const std::vector<Move>& moves) override {
    device_->copy(moves, false, stream);
    end_->record(stream);
    running_ = true;
  }
  bool done() override { return !(running_ = running_ && !end_->done()); }

  uintptr_t stream = 0;

 private:
  std::shared_ptr<Device> device_;
  std::unique_ptr<Marker> end_;
  bool running_ = false;
};

class DirectStep : public Step {
 protected:
  DirectStep(Exchange exchange, Position dst, Position src) : exchange_(std::move(exchange)), dst_(dst), src_(src) {}

  void bind(Executor& e) {
    const Signature& s = e.signature();
    exchange_.sign(s.op, s.dtype, s.count, s.argument, e.flags);
    // A host that awaits the verdict must await the exchange that reports it.
    e.flags = kContinues | (exchange_.flags & kFollowed ? e.flags & kAwaited : 0);
    exchange_.bind(e.address(dst_), e.address(src_));
  }

  Exchange exchange_;

 private:
  Position dst_, src_;
};

struct HostExchange : DirectStep {
  // With `awaits_stream`, the handshake follows the stream's work.
  HostExchange(std::shared_ptr<HostChannel> channel, std::shared_ptr<StreamMover> mover, Exchange exchange,
               Position dst, Position src, bool awaits_stream)
      : DirectStep(std::move(exchange), dst, src),
        channel_(std::move(channel)),
        mover_(std::move(mover)),
        awaits_stream_(awaits_stream) {}

  Outcome advance(Executor& e, bool first) override {
    if (first) {
      started_ = false;
      if (awaits_stream_ && !(e.flags & kAsks)) mark_ = e.mark(e.stream, true);
    }
    if (!started_) {
      if (!e.reached(mark_)) return Outcome::kWaitsForDevice;
      if (mover_) mover_->stream = e.stream;
      e.lock();  // for the atlas
      bind(e);
      channel_->start(exchange_);
      started_ = true;
    }
    if (channel_->bytes() >= kLongWork) e.unlock();
    bool moved;
    Status status = channel_->step(moved);
    if (moved) e.moved();
    if (status == kWaiting && e.last_poll) status = channel_->look_for_revocation();
    return status == kDone ? Outcome::kDone : status == kWaiting ? Outcome::kWaitsForPeers : Outcome::kNeedsPython;
  }

  void missing(Executor&, std::vector<int>& ranks) override {
    for (int rank : channel_->missing()) ranks.push_back(rank);
  }

 private:
  std::shared_ptr<HostChannel> channel_;
  std::shared_ptr<StreamMover> mover_;
  bool awaits_stream_, started_ = false;
  Executor::Mark mark_ = Executor::kReached;
};

// Stores into the destinations of the latest exchange, with no handshake.
struct Push : DirectStep {
  Push(std::shared_ptr<HostChannel> channel, Exchange exchange, Position dst, Position src)
      : DirectStep(std::move(exchange), dst, src), channel_(std::move(channel)) {}

  Outcome advance(Executor& e, bool) override {
    bind(e);
    e.unlock();
    channel_->push(exchange_);
    return Outcome::kDone;
  }

 private:
  std::shared_ptr<HostChannel> channel_;
};

// The host goes on, unless the exchange is awaited. The kernel has its own time limit.
struct KernelExchange : DirectStep {
  KernelExchange(std::shared_ptr<QueuedChannel> channel, Exchange exchange, Position dst, Position src)
      : DirectStep(std::move(exchange), dst, src), channel_(std::move(channel)) {}

  Outcome advance(Executor& e, bool first) override {
    if (first) {
      e.lock();  // for the atlas
      bind(e);
      channel_->start(exchange_, e.stream, e.captured);
      e.queued();
      if (!(exchange_.call.envelope.flags & kAwaited)) return Outcome::kDone;
      mark_ = e.mark(e.stream, false);
    }
    if (e.reached(mark_)) return channel_->has_succeeded() ? Outcome::kDone : Outcome::kNeedsPython;
    if (!e.last_poll) return Outcome::kWaitsForDevice;
    e.forget(mark_);
    return Outcome::kNeedsPython;  // which waits on, and looks for a standoff
  }

 private:
  std::shared_ptr<QueuedChannel> channel_;
  Executor::Mark mark_ = Executor::kReached;
};

}  // namespace shmem
