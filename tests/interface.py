"""A description of the public interface, in plain data that can be stored and compared."""

import argparse
import contextlib
import functools
import importlib
import inspect
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import shmem

COMMANDS = ["shmem.demo", "shmem.check", "shmem.info", "shmem.bench"]
SPECIAL = {"__call__", "__enter__", "__exit__", "__eq__", "__hash__", "__cuda_stream__"}
# The others are made by shmem, and their constructors are private.
MADE_BY_USERS = {"Device", "Layout", "Transpose", "Halo", "Plan"}


def parameters(function):
    """The name, kind and default of each."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


@functools.cache
def modules():
    """Those from which the manual takes names. PyTorch need not be installed."""
    absent = ["torch", *(f"shmem.torch.{name}" for name in ("_autograd", "_process_group", "_symmetric"))]
    with mock.patch.dict(sys.modules, dict.fromkeys(absent, mock.MagicMock())):
        return [shmem, shmem.fft, shmem.system, importlib.import_module("shmem.torch")]


def public_names():
    """Those of `shmem.system` and `shmem.torch` come with their module's name."""
    prefixes = ["", "", "system.", "torch."]
    pairs = zip(prefixes, modules(), strict=True)
    return {prefix + name: getattr(module, name) for prefix, module in pairs for name in module.__all__}


def is_method(value):
    return inspect.isfunction(value) or inspect.ismethod(value)


def signatures():
    found = {}
    for name, value in public_names().items():
        if inspect.isfunction(value):
            found[name] = parameters(value)
        for member, function in inspect.getmembers(value, is_method) if inspect.isclass(value) else ():
            if not member.startswith("_") or member == "__call__" or (member == "__init__" and name in MADE_BY_USERS):
                found[f"{name}.{member}"] = parameters(function)
    return found


def members():
    """Of live objects, since most attributes are set when they are made."""
    with shmem.init(backend="host") as world:
        layout, device = shmem.Layout(world, (2, 2), (1, 1)), world.device
        request = world.ialltoall(np.zeros(1), np.zeros(1))
        request.wait()
        objects = [world, device, device.high, device.event(), device.map(np.zeros(1)), request, layout]
        objects += [shmem.Transpose(layout, layout, float), shmem.fft.Plan(world, (2, 2), float)]
        objects += [shmem.Halo(layout, 1, float)]
        found = {
            type(item).__name__: sorted(
                name for name in dir(item) if not name.startswith("_") or name in SPECIAL & set(vars(type(item)))
            )
            for item in objects
        }
    return found | {"WaitTimeoutError": sorted(vars(shmem.WaitTimeoutError("")))}


def error_bases():
    errors = {name: v for name, v in public_names().items() if inspect.isclass(v) and issubclass(v, Exception)}
    return {name: [base.__name__ for base in error.__mro__] for name, error in errors.items()}


def flags(command):
    """Each flag and positional argument, and each of their choices."""
    found = []

    def record(parser, *_):
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
                found.extend([name, *(f"{name} {choice}" for choice in action.choices or ())])
        raise SystemExit

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", record),
        mock.patch.object(argparse.ArgumentParser, "parse_args", record),
        mock.patch.object(sys, "argv", [command]),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module(command, run_name="__main__")
    return sorted(found)


def header():
    """The declarations in `shmem_device.h`, without their bodies and layout."""
    text = re.sub(r"//.*", "", (Path(shmem.get_include()) / "shmem_device.h").read_text())
    found = re.findall(r"__device__[^{;]*\)|enum [^}]*\}|(?:using|typedef) [^;]*;", text)
    return sorted({re.sub(r" ?([^\w ]) ?", r"\1", " ".join(item.split())) for item in found})


def describe():
    names = {module.__name__: sorted(module.__all__) for module in modules()}
    if hasattr(shmem.system, "MPI"):  # not in `__all__`, since importing it starts MPI
        names["shmem.system"].append("MPI")
    return {
        "names": names,
        "members": members(),
        "error bases": error_bases(),
        "flags": {command: flags(command) for command in COMMANDS},
        "header": {"shmem_device.h": header()},
        "signatures": signatures(),
    }
