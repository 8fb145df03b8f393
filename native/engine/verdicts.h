// The messages of a team's verdicts over MPI. shmem/_protocol/verdict.py chooses the rounds, and explains a failure.
//
// Every verdict of the team has the same rounds, whatever the call, so ranks that disagree still meet. In a round a
// rank hears one tally from each other part of its group, and then knows that of the whole group. Data may follow a
// tally in the same message. A rank that revokes or leaves knows the outcome, and sends all its rounds at once.
#pragma once

#include <memory>

#include "common/protocol.h"
#include "engine/mpi.h"

namespace shmem {

constexpr int kDataTag = 0, kEnvelopeTag = 1, kTallyTag = 5, kTailTag = 6;  // envelopes also use the next tag
constexpr int kHeaderBytes = 64;  // the room in front of data that rides with a verdict

// By default every MPI sends this much without waiting for the receiver. Data that two such messages can take is cut
// in two, which saves it a round trip.
constexpr int kEagerBytes = 3968;

struct Signature {
  uint64_t op, dtype;
  int64_t count, argument;
};

// What is known of a group of ranks.
struct Tally {
  uint64_t hash = 0;     // of this rank's signature
  uint64_t balance = 0;  // as in an envelope, summed
  uint16_t flags = 0;    // of all of them
  uint8_t culprit_op = 0, culprit_starved = 0;
  uint32_t culprit = UINT32_MAX;  // the lowest rank that revoked over a call that it refused
  int64_t tail = 0;               // in a message: the bytes of its data that follow in a second

  void add(const Tally& other);
  bool agrees() const { return !flags && !balance; }
  bool is_final() const { return flags & (kRevokes | kLeaves); }
};

// What a rank says to a neighbour.
struct Greeting {
  Signature signature;
  uint64_t flags;
};

// Data for a peer, with room for a header in front.
struct Payload {
  int peer;
  char* data;
  int bytes;
};

class Verdicts {
 public:
  using Round = std::pair<std::vector<int>, std::vector<int>>;  // the ranks to hear from, and those to tell

  // An inbox takes `capacity` bytes of data.
  Verdicts(const Communicator& comm, std::vector<Round> rounds, int capacity);

  // The data of the latest verdict from the n-th rank that this one hears from, counting through all rounds.
  char* inbox(int n) const { return &inboxes_[size_t(n) * (kHeaderBytes + capacity_) + kHeaderBytes]; }

  void open(const Signature& signature, uint16_t flags, uint64_t balance);
  // Begins the next round. `payloads` is empty, or has one for each rank to tell.
  void send(const std::vector<Payload>& payloads);
  // Whether the round is over. It does not wait for sends once the tally is final.
  bool poll();
  bool is_concluded() const { return heard_ == rounds_.size() || tally_.is_final(); }
  const Tally& tally() const { return tally_; }
  // Adds the ranks with which a message of this round is unfinished.
  void missing(std::vector<int>& peers);

  void set_neighbours(std::vector<int> ranks);
  // Sends each neighbour an envelope, and its payload if it has one.
  void greet(const Signature& signature, const std::vector<Payload>& payloads);
  // Whether all have answered, and those that agree have taken what was sent to them.
  bool poll_neighbours();
  // The data from a neighbour, or null if it disagrees.
  char* data_from(int peer) const;
  bool is_disputed() const { return disputed_; }
  std::vector<Greeting> greetings() const;
  void missing_neighbours(std::vector<int>& peers);
  int envelope_tag() const { return kEnvelopeTag + count % 2; }

  // Sends what the other ranks still expect of this one in the team's current verdict, or else its next.
  void withdraw(Tally tally);
  // The last envelope to each neighbour.
  void say_goodbye(const Greeting& greeting);
  // Whether all messages are complete.
  bool is_settled();

  int64_t tag = 0;     // calls agree only with those that have the same
  uint64_t count = 0;  // verdicts so far. Its parity tells a halo call that follows one from a halo call in its place
  bool mid_call = false;  // peers may be elsewhere than in the next verdict, so this rank must not join that to leave
  bool revoked = false;   // every verdict fails at once

 private:
  struct Hearing {
    Requests requests;
    int first_inbox;
    bool tails_due = false;
  };

  Tally* tally_in(int n) const { return reinterpret_cast<Tally*>(inbox(n)) - 1; }
  void post_receives();
  bool has_heard(size_t round);
  const Greeting& greeting_of(size_t n) const;
  bool neighbour_agrees(size_t n) const;

  const Communicator comm_;
  const std::vector<Round> rounds_;
  const int capacity_;
  std::unique_ptr<char[]> inboxes_, neighbour_inboxes_;
  std::vector<Hearing> hearings_;  // by round
  Requests sends_, tails_, answers_;
  std::vector<Requests> greetings_sent_;  // by neighbour
  std::vector<int> neighbours_;           // sorted
  Tally tally_, told_, last_word_;
  Greeting greeting_{}, goodbye_{};
  size_t sent_, heard_ = 0;  // rounds of the latest verdict
  bool disputed_ = false;
};

}  // namespace shmem
