// The direct route where kernels may wait for peers: one launch per exchange, and the host goes on.
#pragma once

#include <optional>

#include "gpu/gpu_runtime.h"
#include "kernels/kernels.h"
#include "gpu/unified.h"

namespace shmem {

class KernelChannel : public QueuedChannel {
 public:
  // Each mailbox is zeroed, with its scratch behind it. `state` is a zeroed ChannelState of this rank.
  // `one_gpu` says that all ranks are on this device.
  KernelChannel(int device, Roster roster, const std::vector<uintptr_t>& mailboxes, uintptr_t state, int ungated_blocks,
                int max_blocks, bool one_gpu, double timeout);

  // The stream must follow the channel's earlier exchanges.
  void start(const Exchange& exchange, uintptr_t stream, bool captured) override;
  bool has_succeeded() const override;

  // As the host channel's. It is a kernel on that stream.
  void revoke(uint16_t op, uint16_t flags, uintptr_t stream);

  // Once every rank has revoked, and no kernel of the channel is queued.
  void restore() { report_.revoked = 0; }

  // The places of the ranks that take part in exchanges among neighbours.
  void set_neighbours(const std::vector<int>& places);

  void wait_until(uintptr_t word, int width, bool is_signed, int comparison, uint64_t value, uintptr_t stream);

  bool has_run(int op) const { return operations_ >> op & 1; }
  void abort();

  // Whether the latest awaited exchange has failed, and its envelopes.
  std::pair<bool, std::vector<Heard>> answer() const;
  // The faults not yet taken: how many, and the number and the envelopes of the first.
  std::tuple<uint32_t, uint64_t, std::vector<Heard>> faults() const;
  // Forgets them, and silences the alarm.
  void take_faults();
  // Whether the exchange of that number has failed. Also true if one that is a multiple of kKeptFailures later has.
  bool has_failed(uint64_t number) const { return report_.failures[number % kKeptFailures] >= number; }
  uint64_t exchanges() const { return exchanges_; }
  uintptr_t alarm() const { return uintptr_t(&report_.alarm); }
  // The operation in which a kernel has been waiting for a while, and the ranks that it misses.
  std::pair<int, std::vector<int>> waiting() const;
  // If a wait gave up: whether at its deadline, in which operation, and the ranks that it was waiting for.
  std::optional<std::tuple<bool, int, std::vector<int>>> stall() const;

  int64_t tag = 0;  // for the exchanges that start from now on

 private:
  bool needs_fence() const;

  int device_, ungated_blocks_, max_blocks_;
  bool one_gpu_, early_;
  Roster roster_;
  Memory report_memory_;
  Report& report_;
  Patience patience_;
  std::vector<char*> mailboxes_;
  std::vector<Traffic> traffic_;
  uint64_t exchanges_ = 0, operations_ = 0, neighbours_ = 0;
};

}  // namespace shmem
