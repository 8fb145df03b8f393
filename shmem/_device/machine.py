"""What Linux says about this host."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from pathlib import Path

SHARED_FOLDER = "/dev/shm"
PCI_FOLDER = "/sys/bus/pci/devices"


def _field(path: str, name: str) -> str:
    match = re.search(rf"^{name}\s*:?\s*(.*)$", Path(path).read_text(), re.MULTILINE)
    return match[1] if match else ""


def processor_name() -> str:
    return _field("/proc/cpuinfo", "model name")


def cores_near(bus: str) -> frozenset[int]:
    """The cores in the NUMA domain of the device with this PCI address, or none if Linux does not say."""
    folder = Path(PCI_FOLDER, bus.lower())
    if not folder.exists():
        # A partitioned MI300 reports each partition as a PCI function, but Linux knows only function 0.
        folder = Path(PCI_FOLDER, re.sub(r"\.\w$", ".0", bus.lower()))
    try:
        text = (folder / "local_cpulist").read_text()  # such as 48-63,112-127
    except OSError:
        return frozenset()
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(core for first, last in runs for core in range(int(first), int(last or first) + 1))


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory() -> int:
    """The bytes that this process can still use, within the cgroup limits that batch systems and containers set."""
    available = int(_field("/proc/meminfo", "MemAvailable").split()[0]) * 1024
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller == "":
            limit, usage, cache = "memory.max", "memory.current", "inactive_file"
        elif controller == "memory":
            limit, usage, cache = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
        else:
            continue
        for level in (Path(group), *Path(group).parents):
            folder = Path(f"/sys/fs/cgroup/{controller}{level}")
            with contextlib.suppress(OSError, ValueError):  # no limit at this level
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                available = min(available, room + int(_field(f"{folder}/memory.stat", cache)))
    return max(available, 0)


def available_shared_memory() -> int:
    """The free bytes in /dev/shm. A tmpfs without a size limit reports no blocks."""
    status = os.statvfs(SHARED_FOLDER)
    return status.f_bavail * status.f_frsize if status.f_blocks else total_memory()


def has_thread_keys(count: int) -> bool:
    """Whether `pthread_key_create` can still succeed that often."""
    libc, keys = ctypes.CDLL(None), [ctypes.c_uint() for _ in range(count)]
    made = [key for key in keys if libc.pthread_key_create(ctypes.byref(key), None) == 0]
    list(map(libc.pthread_key_delete, made))
    return len(made) == count
