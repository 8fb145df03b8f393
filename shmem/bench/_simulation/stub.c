// The MPI functions that native code calls, for stub.py. Each completes at once. Peers repeat this rank's latest
// header, of a kind in native/engine/verdicts.h, and the users' data does not move.

#include <stdint.h>
#include <string.h>

enum { kDataTag = 0, kTallyTag = 5, kTailTag = 6, kTallyBytes = 32, kGreetingBytes = 40, kBalance = 1, kGreetingFlags = 4 };

int64_t messages;
int64_t imbalance;  // between what the ranks send and what they expect
void (*on_goodbye)(uintptr_t comm, const void* greeting, int bytes, int peer, int tag);
static uint64_t header[kGreetingBytes / 8];

int isend(const void* data, int bytes, uintptr_t type, int peer, int tag, uintptr_t comm, void* request) {
  ++messages;
  if (tag == kDataTag || tag == kTailTag) return 0;
  memcpy(header, data, tag == kTallyTag ? kTallyBytes : kGreetingBytes);
  if (tag == kTallyTag)
    header[kBalance] = imbalance - header[kBalance];
  else if (header[kGreetingFlags])
    on_goodbye(comm, data, bytes, peer, tag);
  return 0;
}

int irecv(void* data, int bytes, uintptr_t type, int peer, int tag, uintptr_t comm, void* request) {
  ++messages;
  if (tag == kDataTag || tag == kTailTag) return 0;
  memcpy(data, header, tag == kTallyTag ? kTallyBytes : kGreetingBytes);
  if (tag == kTallyTag) header[kBalance] = 0;
  return 0;
}

int test(void* request, int* complete, void* status) {
  *complete = 1;
  return 0;
}
