#include "engine/verdicts.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace shmem {
namespace {

// Writes the header in front of the data, and returns where the message begins.
template <class Header>
char* headed(const Payload& payload, const Header& header) {
  static_assert(sizeof header <= kHeaderBytes);
  return static_cast<char*>(std::memcpy(payload.data - sizeof header, &header, sizeof header));
}

int tail_of(int bytes) { return bytes > kEagerBytes && bytes <= 2 * kEagerBytes ? bytes - kEagerBytes : 0; }

}  // namespace

void Tally::add(const Tally& other) {
  balance += other.balance;
  flags |= other.flags | (hash != other.hash ? kDiffers : 0);
  if (other.culprit >= culprit) return;
  culprit = other.culprit;
  culprit_op = other.culprit_op;
  culprit_starved = other.culprit_starved;
}

Verdicts::Verdicts(const Communicator& comm, std::vector<Round> rounds, int capacity)
    : comm_(comm), rounds_(std::move(rounds)), capacity_(capacity), sent_(rounds_.size()) {
  int senders = 0;
  for (const Round& round : rounds_) {
    hearings_.push_back({{}, senders});
    senders += round.first.size();
  }
  inboxes_.reset(new char[senders * (kHeaderBytes + capacity)]);  // pages that no data reaches stay untouched
}

void Verdicts::open(const Signature& s, uint16_t flags, uint64_t balance) {
  mid_call = true;
  tally_ = {mix(mix(mix(mix(mix(s.op) + s.dtype) + s.count) + s.argument) + tag), balance, flags};
  sent_ = heard_ = 0;
}

// A rank that disagrees may send any amount, so every receive takes the most.
void Verdicts::post_receives() {
  for (size_t round = 0; round < rounds_.size(); ++round) {
    Hearing& hearing = hearings_[round];
    int n = hearing.first_inbox;
    for (int peer : rounds_[round].first)
      hearing.requests.receive(comm_, tally_in(n++), sizeof(Tally) + capacity_, peer, kTallyTag);
    hearing.tails_due = true;
  }
}

bool Verdicts::has_heard(size_t round) {
  Hearing& hearing = hearings_[round];
  if (!hearing.requests.test()) return false;
  if (!std::exchange(hearing.tails_due, false)) return true;
  int n = hearing.first_inbox;
  for (int peer : rounds_[round].first) {
    if (const int tail = tally_in(n)->tail)
      hearing.requests.receive(comm_, inbox(n) + kEagerBytes, tail, peer, kTailTag);
    ++n;
  }
  return hearing.requests.test();
}

void Verdicts::send(const std::vector<Payload>& payloads) {
  Tally header = told_ = tally_;
  for (const Payload& payload : payloads) {  // first, since peers may share a payload
    header.tail = tail_of(payload.bytes);
    if (payload.bytes) headed(payload, header);
  }
  const std::vector<int>& peers = rounds_[sent_].second;
  for (size_t n = 0; n < peers.size(); ++n) {
    const int bytes = payloads.empty() ? 0 : payloads[n].bytes;
    const void* message = bytes ? static_cast<void*>(payloads[n].data - sizeof told_) : &told_;
    sends_.send(comm_, message, sizeof told_ + bytes - tail_of(bytes), peers[n], kTallyTag);
    if (tail_of(bytes)) tails_.send(comm_, payloads[n].data + kEagerBytes, tail_of(bytes), peers[n], kTailTag);
  }
  if (!sent_++) post_receives();
}

bool Verdicts::poll() {
  if (heard_ < sent_) {
    if (!has_heard(heard_)) return false;
    for (size_t n = 0; n < rounds_[heard_].first.size(); ++n) tally_.add(*tally_in(hearings_[heard_].first_inbox + n));
    ++heard_;
  }
  if (tally_.is_final()) return true;
  // A rank that has withdrawn does not ask for its tails, and only the last round shows that none has.
  const bool is_last = heard_ == rounds_.size();
  if (!sends_.test() || (is_last && !tails_.test())) return false;
  count += is_last;
  return true;
}

void Verdicts::missing(std::vector<int>& peers) {
  if (heard_ < sent_) hearings_[heard_].requests.missing(peers);
  sends_.missing(peers);
  tails_.missing(peers);
}

void Verdicts::withdraw(Tally tally) {
  if (sent_ < rounds_.size()) {
    tally.add(tally_);
  } else if (!std::exchange(mid_call, true)) {
    sent_ = 0;
    post_receives();
  } else {
    return;
  }
  last_word_ = tally;
  for (; sent_ < rounds_.size(); ++sent_)
    for (int peer : rounds_[sent_].second) sends_.send(comm_, &last_word_, sizeof last_word_, peer, kTallyTag);
}

void Verdicts::set_neighbours(std::vector<int> ranks) {
  if (ranks == neighbours_) return;
  neighbours_ = std::move(ranks);
  greetings_sent_.resize(neighbours_.size());
  neighbour_inboxes_.reset(new char[neighbours_.size() * (kHeaderBytes + capacity_)]);
}

const Greeting& Verdicts::greeting_of(size_t n) const {
  return reinterpret_cast<const Greeting*>(&neighbour_inboxes_[n * (kHeaderBytes + capacity_)] + kHeaderBytes)[-1];
}

bool Verdicts::neighbour_agrees(size_t n) const { return !std::memcmp(&greeting_of(n), &greeting_, sizeof greeting_); }

// `payloads` are sorted by peer.
void Verdicts::greet(const Signature& signature, const std::vector<Payload>& payloads) {
  greeting_ = {signature, tag ? uint64_t(kTagged) : 0};
  greeting_.signature.argument ^= tag;
  auto payload = payloads.begin();
  for (size_t n = 0; n < neighbours_.size(); ++n) {
    const int peer = neighbours_[n];
    const bool rides = payload != payloads.end() && payload->peer == peer;
    const void* message = rides ? static_cast<void*>(headed(*payload, greeting_)) : &greeting_;
    greetings_sent_[n].send(comm_, message, sizeof greeting_ + (rides ? payload++->bytes : 0), peer, envelope_tag());
  }
  for (size_t n = 0; n < neighbours_.size(); ++n)
    answers_.receive(comm_, const_cast<Greeting*>(&greeting_of(n)), sizeof greeting_ + capacity_, neighbours_[n],
                     envelope_tag());
}

// A neighbour that disagrees may not take our message until the team is restored.
bool Verdicts::poll_neighbours() {
  if (!answers_.test()) return false;
  disputed_ = false;
  for (size_t n = 0; n < neighbours_.size(); ++n) {
    if (!neighbour_agrees(n))
      disputed_ = true;
    else if (!greetings_sent_[n].test())
      return false;
  }
  return true;
}

char* Verdicts::data_from(int peer) const {
  const size_t n = std::lower_bound(neighbours_.begin(), neighbours_.end(), peer) - neighbours_.begin();
  return neighbour_agrees(n) ? reinterpret_cast<char*>(const_cast<Greeting*>(&greeting_of(n) + 1)) : nullptr;
}

std::vector<Greeting> Verdicts::greetings() const {
  std::vector<Greeting> heard;
  for (size_t n = 0; n < neighbours_.size(); ++n) heard.push_back(greeting_of(n));
  return heard;
}

void Verdicts::missing_neighbours(std::vector<int>& peers) {
  answers_.missing(peers);
  if (!peers.empty()) return;
  for (size_t n = 0; n < neighbours_.size(); ++n)
    if (neighbour_agrees(n)) greetings_sent_[n].missing(peers);
}

void Verdicts::say_goodbye(const Greeting& greeting) {
  goodbye_ = greeting;
  for (int peer : neighbours_) sends_.send(comm_, &goodbye_, sizeof goodbye_, peer, envelope_tag());
}

bool Verdicts::is_settled() {
  bool settled = sends_.test() && tails_.test() && answers_.test();
  for (size_t round = 0; round < rounds_.size(); ++round) settled &= has_heard(round);  // peers may await any of them
  for (Requests& requests : greetings_sent_) settled &= requests.test();
  return settled;
}

}  // namespace shmem
