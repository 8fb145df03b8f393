// Point-to-point messages, through function pointers from the library that mpi4py has loaded. No MPI header is needed.
//
// A handle is an int in MPICH, and a pointer in Open MPI and the standard ABI. Either fits a register, and either
// begins at the first byte of a little-endian word, so one declaration serves all three.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace shmem {

struct MpiError {
  int code;
};

class Communicator {
 public:
  using Handle = uintptr_t;

  // `functions` are MPI_Isend, MPI_Irecv, MPI_Test and MPI_Iprobe, and `byte` is MPI_BYTE.
  Communicator(std::array<uintptr_t, 4> functions, Handle comm, Handle byte)
      : send_(reinterpret_cast<Post>(functions[0])),
        receive_(reinterpret_cast<Post>(functions[1])),
        test_(reinterpret_cast<Test>(functions[2])),
        probe_(reinterpret_cast<Probe>(functions[3])),
        comm_(comm),
        byte_(byte) {}

  // Lets MPI move the program's own messages, on which a peer may be waiting.
  void make_progress() const {
    int found;
    Status status;
    check(probe_(0, 0, comm_, &found, &status));
  }

 private:
  friend class Requests;
  using Status = std::array<int64_t, 8>;  // larger than any MPI's
  using Post = int (*)(const void*, int, Handle, int, int, Handle, Handle*);
  using Test = int (*)(Handle*, int*, Status*);
  using Probe = int (*)(int, int, Handle, int*, Status*);

  static void check(int code) {
    if (code) throw MpiError{code};
  }

  Post send_, receive_;
  Test test_;
  Probe probe_;
  Handle comm_, byte_;
};

// Sends and receives that have been posted, and are not known to be complete.
class Requests {
 public:
  void send(const Communicator& comm, const void* data, int bytes, int peer, int tag) {
    post(comm, comm.send_, data, bytes, peer, tag);
  }
  void receive(const Communicator& comm, void* data, int bytes, int peer, int tag) {
    post(comm, comm.receive_, data, bytes, peer, tag);
  }

  // Whether all are complete. It stops at the first that is not, since one test moves them all.
  bool test() {
    while (first_ < pending_.size() && is_complete(pending_[first_])) ++first_;
    if (first_ < pending_.size()) return false;
    pending_.clear();
    first_ = 0;
    return true;
  }

  // Adds the peers of those that are incomplete.
  void missing(std::vector<int>& peers) {
    for (Request& request : pending_)
      if (!is_complete(request)) peers.push_back(request.peer);
  }

 private:
  struct Request {
    Communicator::Handle handle;
    int peer, complete;
  };

  void post(const Communicator& comm, Communicator::Post function, const void* data, int bytes, int peer, int tag) {
    Request request{0, peer, 0};
    Communicator::check(function(data, bytes, comm.byte_, peer, tag, comm.comm_, &request.handle));
    pending_.push_back(request);
    test_ = comm.test_;
  }

  bool is_complete(Request& request) const {
    Communicator::Status status;
    if (!request.complete) Communicator::check(test_(&request.handle, &request.complete, &status));
    return request.complete;
  }

  Communicator::Test test_ = nullptr;
  std::vector<Request> pending_;
  size_t first_ = 0;
};

}  // namespace shmem
