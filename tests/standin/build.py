"""Compiles adapters.cpp, once for each state of the native sources, so that no user's build holds it."""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import nanobind

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"


def adapters():
    sources = [HERE / "adapters.cpp", NATIVE / "host/host_reduce.cpp"]
    texts = [path.read_bytes() for path in (*sources, *sorted(NATIVE.glob("*/*.h")))]
    folder = Path(tempfile.gettempdir(), f"shmem-standin-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr((texts, sys.version, nanobind.__version__)).encode()).hexdigest()}.so"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            library = Path(nanobind.source_dir())
            includes = NATIVE, nanobind.include_dir(), library.parent / "ext/robin_map/include"
            command = ["c++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-DNB_DOMAIN=shmem"]
            command += [f"-I{include}" for include in (*includes, sysconfig.get_path("include"))]
            subprocess.run([*command, *sources, library / "nb_combined.cpp", "-o", f"{path}.new"], check=True)
            os.rename(f"{path}.new", path)
    spec = importlib.util.spec_from_file_location("adapters", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
