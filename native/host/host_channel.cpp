#include "host/host_channel.h"

#include <stdexcept>
#include <utility>

#include "host/host_copy.h"

namespace shmem {
namespace {

uint32_t acquire(const uint32_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
void release(uint32_t& word, uint32_t value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }

// Leaves out the two counters, which the sender may be writing already.
Envelope open(const Envelope& e) {
  return {e.sequence, e.op, e.flags, e.dtype, e.count, e.argument, e.balance, e.sent, e.address, 0, 0};
}

Region payload(Envelope* slot) { return {reinterpret_cast<char*>(slot + 1), nullptr, 0}; }

void copy_now(const Move& move) { host_copy(move, false); }

// Everything but the sequence number, which is released afterwards.
void address_to(Envelope& slot, const Envelope& common, const Traffic& traffic) {
  slot.op = common.op;
  slot.flags = common.flags;
  slot.dtype = common.dtype;
  slot.count = common.count;
  slot.argument = common.argument;
  slot.balance = common.balance;
  slot.sent = traffic.send_bytes;
  slot.address = traffic.address;
  slot.delivered = slot.taken = 0;
}

}  // namespace

HostChannel::HostChannel(Roster roster, const std::vector<uintptr_t>& mailboxes,
                         const std::vector<uintptr_t>& scratches, std::shared_ptr<Mover> mover, int64_t streaming_bytes,
                         uint32_t sequence)
    : roster_(std::move(roster)),
      team_(roster_.geometry),
      mover_(std::move(mover)),
      streaming_bytes_(streaming_bytes),
      peers_(team_.size),
      traffic_(team_.size),
      heard_(team_.size),
      operands_(team_.size),
      sequence_(sequence) {
  for (int j = 0; j < team_.size; ++j) {
    peers_[j].mailbox = reinterpret_cast<char*>(mailboxes.at(j));
    peers_[j].scratch = reinterpret_cast<char*>(scratches.at(j));
    peers_[j].pair_count = sequence;
  }
}

void HostChannel::set_neighbours(const std::vector<int>& places) {
  for (Peer& peer : peers_) peer.neighbour = false;
  for (int j : places) peers_.at(j).neighbour = true;
}

void HostChannel::start(const Exchange& exchange) {
  if (!idle()) throw std::logic_error("an earlier exchange of this team is unfinished");
  exchange_ = &exchange;
  envelope_ = exchange.call.envelope;
  add_tag(envelope_, tag);
  if (revoked_) {
    std::fill(heard_.begin(), heard_.end(), Envelope{});
    heard_[team_.rank] = envelope_;
    return;
  }
  reducer_ = exchange.call.reduction.dtype ? find_reducer(exchange.call.reduction) : nullptr;
  among_neighbours_ = envelope_.flags & kAmongNeighbours;
  roster_.route(exchange, traffic_.data());
  bytes_ = 0;
  for (const Traffic& t : traffic_) bytes_ += larger(t.send_bytes, t.recv_bytes);
  streaming_ = bytes_ >= streaming_bytes_ || (envelope_.flags & kStreaming);
  post();
}

void HostChannel::post() {
  phase_ = kHandshake;
  sequence_ += !among_neighbours_;
  arrived_ = 0;
  address_to(heard_[team_.rank], envelope_, traffic_[team_.rank]);
  for (int j = 0; j < team_.size; ++j) {
    if (!takes_part(j)) continue;
    peers_[j].sequence = among_neighbours_ ? peers_[j].pair_count + 1 : sequence_;
    Envelope* slot = outbox(j);
    if (traffic_[j].send_bytes <= team_.inline_bytes && !(envelope_.flags & kAsks))
      exchange_->call.pack(traffic_[j], 0, traffic_[j].send_bytes, payload(slot)).each(copy_now);
    address_to(*slot, envelope_, traffic_[j]);
    release(slot->sequence, peers_[j].sequence);
  }
}

bool HostChannel::has_posted(int j) const { return acquire(inbox(j)->sequence) == peers_[j].sequence; }

// A neighbour that has opened the team's next exchange will not come to this one, unless it has come already.
bool HostChannel::has_arrived(int j) const {
  if (!takes_part(j) || has_posted(j)) return true;
  return among_neighbours_ && acquire(team_inbox(j, sequence_ + 1)->sequence) == sequence_ + 1;
}

// Leaves the phase at kTransfer if data may flow.
Status HostChannel::shake_hands() {
  for (; arrived_ < team_.size; ++arrived_)
    if (!has_arrived(arrived_)) return kWaiting;
  if (among_neighbours_) {
    judge_neighbours();
  } else if (const Status status = judge_team(); phase_ != kTransfer) {
    return status;
  }
  for (int j = 0; j < team_.size; ++j) {
    Peer& peer = peers_[j];
    const bool other = j != team_.rank;
    peer.to_deliver = other ? team_.deliveries(traffic_[j].send_bytes, heard_[j].address) : 0;
    peer.to_take = other ? team_.deliveries(traffic_[j].recv_bytes, traffic_[j].address) : 0;
    peer.delivered = peer.taken = 0;
  }
  own_copy_due_ = !reducer_ && traffic_[team_.rank].send_bytes;
  take_payloads();
  return kDone;
}

Status HostChannel::judge_team() {
  for (int j = 0; j < team_.size; ++j)
    if (j != team_.rank) heard_[j] = open(*inbox(j));
  const Verdict verdict = judge(heard_.data(), team_.size);
  if (verdict == kCountsAsked && !(envelope_.flags & kAsks)) {
    post();  // the askers now know their counts, and come again
    return kWaiting;
  }
  phase_ = verdict == kAgreed ? kTransfer : kIdle;
  revoked_ = verdict == kRevoked;
  return verdict == kMismatch || revoked_ ? kFailed : kDone;
}

// Our own envelope stays where it is, and so stands for a revocation.
Status HostChannel::look_for_revocation() {
  if (phase_ != kHandshake || among_neighbours_) return kWaiting;
  for (int j = 0; j < team_.size; ++j) {
    if (j == team_.rank) continue;
    heard_[j] = has_posted(j) ? open(*inbox(j)) : Envelope{};
    revoked_ |= (heard_[j].flags & kRevokes) != 0;
  }
  if (revoked_) phase_ = kIdle;
  return revoked_ ? kFailed : kWaiting;
}

// Pairs that agree exchange their data whatever the others do, since each knows only of its own neighbours.
void HostChannel::judge_neighbours() {
  const bool was_disputed = disputed_;  // in an earlier exchange of this call
  for (int j = 0; j < team_.size; ++j) {
    if (j == team_.rank) continue;
    const Envelope earlier = heard_[j];
    if (!takes_part(j)) {
      heard_[j] = {};
    } else if (has_posted(j)) {
      heard_[j] = open(*inbox(j));
      ++peers_[j].pair_count;
    } else {
      heard_[j] = open(*team_inbox(j, sequence_ + 1));
      release(outbox(j)->sequence, peers_[j].sequence - 2);  // withdrawn unread
    }
    if (was_disputed && !pair_agrees(earlier, envelope_)) heard_[j] = earlier;  // it says more than a revocation
    if (pair_agrees(heard_[j], envelope_)) continue;
    traffic_[j] = {};
    disputed_ |= takes_part(j);
  }
  phase_ = kTransfer;
}

// A revocation takes the place of this rank's envelope in the team's next exchange.
void HostChannel::revoke(uint16_t op, uint16_t flags) {
  if (!idle()) throw std::logic_error("an earlier exchange of this team is unfinished");
  if (std::exchange(revoked_, true)) return;
  ++sequence_;
  for (int j = 0; j < team_.size; ++j) {
    if (j == team_.rank) continue;
    Envelope* slot = team_.slot(peers_[j].mailbox, sequence_, team_.rank, false);
    address_to(*slot, {0, op, uint16_t(flags | kRevokes), 0, 0, 0, 0, 0, 0, 0, 0}, {});
    release(slot->sequence, sequence_);
  }
}

void HostChannel::take_payloads() {
  const Call& call = exchange_->call;
  const Traffic& own = traffic_[team_.rank];
  if (!reducer_) {
    for (int j = 0; j < team_.size; ++j)
      if (j != team_.rank && traffic_[j].recv_bytes <= team_.inline_bytes)
        call.unpack(traffic_[j], 0, traffic_[j].recv_bytes, payload(inbox(j))).each(copy_now);
  } else if (own.recv_bytes && own.recv_bytes <= team_.inline_bytes) {
    for (int j = 0; j < team_.size; ++j) operands_[j] = (j == team_.rank ? call.source(own) : payload(inbox(j))).at(0);
    reducer_(call.destination(own).at(0), operands_.data(), team_.size, own.recv_bytes);
  }
}

void HostChannel::copy(const Move& move, bool to_destination) {
  if (mover_)
    batch_.push_back(move);
  else
    host_copy(move, to_destination && streaming_);  // scratch is read again at once, from the cache
}

void HostChannel::deliver(int j) {
  Peer& peer = peers_[j];
  const int64_t k = peer.delivered, bytes = traffic_[j].send_bytes;
  if (k == peer.to_deliver) return;
  if (heard_[j].address) {
    exchange_->call.store(traffic_[j], heard_[j].address).each([&](const Move& move) { copy(move, true); });
  } else if (k < 2 || k < acquire(inbox(j)->taken) + 2) {
    exchange_->call
        .pack(traffic_[j], k * team_.chunk_bytes, team_.chunk_size(bytes, k), team_.chunk(peer.scratch, team_.rank, k))
        .each([&](const Move& move) { copy(move, false); });
  } else {
    return;
  }
  ++peer.delivered;
  peer.changed = true;
}

// In place, chunk k from a peer lands on chunk k for that peer, which must have left first.
bool HostChannel::can_take(int j) const {
  const Peer& peer = peers_[j];
  return peer.taken < peer.to_take && acquire(inbox(j)->delivered) > peer.taken &&
         (peer.delivered > peer.taken || peer.delivered == peer.to_deliver);
}

void HostChannel::take(int j) {
  if (!can_take(j)) return;
  const int64_t k = peers_[j].taken++;
  if (traffic_[j].address) return;  // the peer wrote it in place, and awaits no answer
  exchange_->call
      .unpack(traffic_[j], k * team_.chunk_bytes, team_.chunk_size(traffic_[j].recv_bytes, k),
              team_.chunk(peers_[team_.rank].scratch, j, k))
      .each([&](const Move& move) { copy(move, true); });
  peers_[j].changed = true;
}

void HostChannel::reduce_chunk() {
  const int me = team_.rank;
  const Call& call = exchange_->call;
  for (int j = 0; j < team_.size; ++j)
    if (j != me && !can_take(j)) return;
  const int64_t k = peers_[me ? 0 : 1].taken, at = k * team_.chunk_bytes;
  for (int j = 0; j < team_.size; ++j) {
    operands_[j] = j == me ? call.source(traffic_[me]).at(at) : team_.chunk(peers_[me].scratch, j, k).at(0);
    if (j == me) continue;
    ++peers_[j].taken;
    peers_[j].changed = true;
  }
  reducer_(call.destination(traffic_[me]).at(at), operands_.data(), team_.size,
           team_.chunk_size(traffic_[me].recv_bytes, k));
}

bool HostChannel::publish() {
  bool any = false;
  for (int j = 0; j < team_.size; ++j) {
    if (!peers_[j].changed) continue;
    release(outbox(j)->delivered, peers_[j].delivered);
    release(outbox(j)->taken, peers_[j].taken);
    peers_[j].changed = false;
    any = true;
  }
  return any;
}

bool HostChannel::finished(int j) const {
  return peers_[j].delivered == peers_[j].to_deliver && peers_[j].taken == peers_[j].to_take;
}

Status HostChannel::step(bool& moved) {
  moved = false;
  if (idle()) return revoked_ ? kFailed : kDone;
  if (phase_ == kHandshake) {
    const Status status = shake_hands();
    if (phase_ != kTransfer) return status;
  }
  if (mover_) {
    if (!mover_->done()) return kWaiting;
    moved = publish();
  }

  // Taking comes first, so that one batch never reads and writes the same chunk.
  if (reducer_)
    reduce_chunk();
  else
    for (int j = 0; j < team_.size; ++j) take(j);
  for (int d = 1; d < team_.size; ++d) deliver((team_.rank + d) % team_.size);  // each rank starts elsewhere
  if (!mover_) moved = publish();

  // Last, so that peers learn of their data meanwhile.
  if (std::exchange(own_copy_due_, false)) {
    const bool in_turns = among_neighbours_ && !mover_;
    exchange_->call.store(traffic_[team_.rank], 0).each([&](const Move& move) {
      in_turns ? batch_.push_back(move) : copy(move, true);
    });
    if (in_turns) host_copy(batch_), batch_.clear();
  }

  if (!batch_.empty()) {
    mover_->start(batch_);
    batch_.clear();
    moved = true;
    return kWaiting;
  }
  for (int j = 0; j < team_.size; ++j)
    if (!finished(j)) return kWaiting;
  phase_ = kIdle;
  if ((envelope_.flags & kFollowed) || !std::exchange(disputed_, false)) return kDone;
  revoke(envelope_.op, 0);
  return kFailed;
}

void HostChannel::push(const Exchange& exchange) const {
  const Call& call = exchange.call;
  if (!idle() || mover_) throw std::logic_error("only an idle channel of the host backend can push");
  for (int d = 1; d <= team_.size; ++d) {
    const int j = (team_.rank + d) % team_.size;
    const bool own = j == team_.rank;
    if (exchange.traffic[j].send_bytes && !own && !heard_[j].address)
      throw std::logic_error("a peer has published no destination");
    call.store(exchange.traffic[j], own ? 0 : heard_[j].address).each([&](const Move& move) {
      host_copy(move, exchange.flags & kStreaming);
    });
  }
}

std::vector<Heard> HostChannel::heard() const {
  std::vector<Heard> entries;
  for (int j = 0; j < team_.size; ++j) entries.push_back({heard_[j], traffic_[j].recv_bytes});
  return entries;
}

std::vector<int> HostChannel::missing() const {
  std::vector<int> ranks;
  for (int j = 0; j < team_.size; ++j)
    if (phase_ == kHandshake ? !has_arrived(j) : !finished(j)) ranks.push_back(roster_.ranks[j]);
  return ranks;
}

}  // namespace shmem
