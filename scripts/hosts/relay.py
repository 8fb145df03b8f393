"""Makes links slow where the kernel has no netem: copies frames between pairs of tap devices.

    python relay.py MILLISECONDS NEAR:FAR...

A frame from NEAR reaches FAR that much later, and one from FAR reaches NEAR at once. So a frame that leaves through
one link and arrives through another is delayed once.
"""

import collections
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x0002, 0x1000  # from linux/if_tun.h


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI))
    return tap


def main() -> None:
    delay = float(sys.argv[1]) / 1e3
    far_ends = dict(map(open_tap, link.split(":")) for link in sys.argv[2:])
    near_ends = {far: near for near, far in far_ends.items()}
    held: collections.deque[tuple[float, int, bytes]] = collections.deque()
    print("ready", flush=True)
    while True:
        patience = max(held[0][0] - time.monotonic(), 0) if held else None
        for tap in select.select([*far_ends, *near_ends], [], [], patience)[0]:
            frame = os.read(tap, 1 << 16)
            if tap in far_ends:
                held.append((time.monotonic() + delay, far_ends[tap], frame))
            else:
                os.write(near_ends[tap], frame)
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


if __name__ == "__main__":
    main()
