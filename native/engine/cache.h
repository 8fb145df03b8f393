// A team's programs, by their owner and then by all that they depend on.
#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "engine/executor.h"

namespace shmem {

// An owner is an operation, or a halo, transpose or plan. Each keeps the entries that it has used most recently.
// A program can have two entries: under a key that Python makes, and under the arguments of a call.
class ProgramCache {
 public:
  struct Entry {
    nb::object program;
    nb::object held;                  // keeps the program and its memory alive
    std::shared_ptr<Program> native;  // null unless the key is a call's arguments
    nb::object result;                // the call returns a copy of it
    uint64_t used = 0;
  };

  static constexpr int64_t kFirstObject = 64;  // smaller owners are operations

  ProgramCache(size_t per_operation, size_t per_object) : per_operation_(per_operation), per_object_(per_object) {}

  Entry* find(int64_t owner, std::string_view key) {
    const auto entries = owners_.find(owner);
    if (entries == owners_.end()) return nullptr;
    const auto found = entries->second.find(key);
    if (found == entries->second.end()) return nullptr;
    found->second.used = ++clock_;
    return &found->second;
  }

  // Dropping an entry can run any Python code, so here and below the tables are brought up to date first.
  void add(int64_t owner, std::string_view key, Entry entry) {
    Entries& entries = owners_[owner];
    entry.used = ++clock_;
    std::swap(entries[std::string(key)], entry);
    if (entries.size() <= (owner < kFirstObject ? per_operation_ : per_object_)) return;
    const auto is_older = [](const auto& a, const auto& b) { return a.second.used < b.second.used; };
    entries.extract(std::min_element(entries.begin(), entries.end(), is_older));
  }

  void forget(int64_t owner) { owners_.extract(owner); }
  void clear() { Owners().swap(owners_); }

 private:
  using Entries = std::map<std::string, Entry, std::less<>>;
  using Owners = std::unordered_map<int64_t, Entries>;

  const size_t per_operation_, per_object_;
  Owners owners_;
  uint64_t clock_ = 0;
};

}  // namespace shmem
