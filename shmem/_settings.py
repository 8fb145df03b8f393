"""Arguments of `init` and the SHMEM_ environment variables."""

from __future__ import annotations

import difflib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from shmem._arguments import as_int, brief

BACKENDS = ("auto", "hip", "cuda", "host")
TRANSPORTS = ("auto", "direct", "mpi", "staged")
CLOSEST = "closest"
DEFAULT_TIMEOUT = 1800.0
VARIABLES = (
    "SHMEM_BACKEND",
    "SHMEM_TRANSPORT",
    "SHMEM_DEVICE",
    "SHMEM_TIMEOUT",
    "SHMEM_GPU_AWARE_MPI",
    "SHMEM_ZERO_COPY",
    "SHMEM_PRETEND_NODES",
    "SHMEM_RANGES",
    "SHMEM_PROGRESS",
    "SHMEM_FFT_KERNELS",
    "SHMEM_FFT_VECTORS",
    "SHMEM_GPU",
    "SHMEM_GPU_TARGETS",
    "SHMEM_MPI",
    "SHMEM_VENV",
)


@dataclass(frozen=True)
class Settings:
    backend: str
    transport: str
    timeout: float
    gpu_aware_mpi: bool | None
    pretend_nodes: int
    device: int | str | None = None
    """An index, `CLOSEST`, or None for the rank within its node."""
    ranges: bool = False
    progress: bool | None = None
    """None shows it on a terminal."""


def read(backend: str | None, transport: str | None, timeout: float | None, device: object = None) -> Settings:
    """Arguments win over the environment."""
    for text in misspelt_variables():
        warnings.warn(text, stacklevel=4)
    return Settings(
        choose_backend(backend),
        choice(*_source("transport", transport, "auto"), TRANSPORTS),
        _seconds(*_source("timeout", timeout, DEFAULT_TIMEOUT)),
        switch("SHMEM_GPU_AWARE_MPI"),
        _count("SHMEM_PRETEND_NODES"),
        _device(*_source("device", device, None)),
        bool(switch("SHMEM_RANGES")),
        switch("SHMEM_PROGRESS"),
    )


def choose_backend(backend: str | None) -> str:
    return choice(*_source("backend", backend, "auto"), BACKENDS)


def fft_kernels() -> str:
    return choice("SHMEM_FFT_KERNELS", _variable("SHMEM_FFT_KERNELS") or "auto", ("auto", "generated", "library"))


def fft_vectors(instruction_sets: Sequence[str]) -> str:
    return choice("SHMEM_FFT_VECTORS", _variable("SHMEM_FFT_VECTORS") or "auto", ("auto", *instruction_sets))


def choice(name: str, value: object, allowed: Sequence[str]) -> str:
    """One of `allowed`, whatever the letter case and spaces."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of {', '.join(allowed)}, not {brief(value)}")
    word = "".join(value.split()).lower()
    if word not in allowed:
        names = filter(str.isidentifier, allowed)  # operators that look alike mean different things
        guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(word, names, 1))
        raise ValueError(f"{name}={brief(value)} is not one of {', '.join(allowed)}.{guess}")
    return word


def switch(variable: str) -> bool | None:
    """The value of a yes-or-no variable, or None if it is not set."""
    value = _variable(variable)
    if value is None:
        return None
    yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return choice(variable, value, no + yes) in yes


def misspelt_variables() -> list[str]:
    """A warning for each near miss of our names. Other SHMEM_ variables may belong to an OpenSHMEM library."""
    return [
        f"{name} is not a setting of shmem and is ignored. Did you mean {near}?"
        for name in os.environ
        if name not in VARIABLES and name.upper().startswith("SH")
        for near in difflib.get_close_matches(name.upper(), VARIABLES, 1, 0.85)
    ]


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _source(argument: str, value: object, default: object) -> tuple[str, object]:
    """The name to blame for a bad value, and the value: the argument's, the variable's or the default."""
    if value is not None:
        return argument, value
    variable = f"SHMEM_{argument.upper()}"
    return variable, _variable(variable) or default


def _seconds(name: str, value: object) -> float:
    problem = f"{name}={value!r} is not a positive number of seconds, or inf for no limit"
    try:
        seconds = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise type(error)(problem) from None
    if not seconds > 0:
        raise ValueError(problem)
    return seconds


def _device(name: str, value: object) -> int | str | None:
    if not isinstance(value, str):
        return None if value is None else as_int(value, name)
    if value.strip().lower() == CLOSEST:
        return CLOSEST
    if name == "SHMEM_DEVICE" and value.isdecimal():
        return int(value)
    kind = ValueError if name == "SHMEM_DEVICE" or not value.isdecimal() else TypeError
    raise kind(f"{name}={value!r} is neither {CLOSEST!r} nor an integer, the index of a device")


def _count(variable: str) -> int:
    value = _variable(variable) or "1"
    if not value.isdecimal() or int(value) < 1:
        raise ValueError(f"{variable}={value!r} is not a positive whole number")
    return int(value)
