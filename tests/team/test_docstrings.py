"""What `help()` shows: every public name has a docstring that names its parameters, and the examples are true."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

import shmem

pytestmark = pytest.mark.any_route

# Users never call these constructors.
MADE_BY_SHMEM = {"Team", "Request", "Stream", "Event", "Mapping", "MPIFacts", "RankFacts", "RouteFacts", "WorldFacts"}
MAIN = ["init", "Team.alltoall", "Team.allreduce", "Team.put", "Layout", "Transpose", "fft.Plan"]


def is_ours(value):
    return str(getattr(getattr(value, "fget", value), "__module__", "")).startswith("shmem")


def public(module):
    """Yields the name and value of the module, its functions and classes, and their methods and properties."""
    yield module.__name__, module
    defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    for name in getattr(module, "__all__", defined):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
        elif is_ours(value) and not name.startswith("_"):
            yield f"{module.__name__}.{name}", value
            for member, inner in inspect.getmembers(value, is_ours) if inspect.isclass(value) else ():
                if not member.startswith("_") or member == "__call__":
                    yield f"{module.__name__}.{name}.{member}", getattr(inner, "fget", inner)


def docstring(value):
    """Its own: a class would inherit one from `Exception`, say."""
    own = inspect.cleandoc(value.__doc__ or "")
    constructor = vars(value).get("__init__") if inspect.isclass(value) else None
    return f"{own}\n{inspect.cleandoc(constructor.__doc__)}" if own and constructor and constructor.__doc__ else own


def parameters(value):
    if inspect.isclass(value):
        value = None if value.__name__ in MADE_BY_SHMEM else vars(value).get("__init__")
    return [name for name in inspect.signature(value).parameters if name != "self"] if callable(value) else []


def gaps(names):
    """A parameter is named by an entry under `Parameters`, or in backquotes."""
    for name, value in names.items():
        text = docstring(value)
        entries = re.findall(r"^((?:\\?\*{0,2}\w+, )*\\?\*{0,2}\w+)(?: :.*)?$", text, re.M)
        named = set(re.findall(r"\w+", " ".join(entries + re.findall(r"`([^`]+)`", text))))
        if not text:
            yield f"{name} has no docstring"
        elif missing := [parameter for parameter in parameters(value) if parameter not in named]:
            yield f"{name} does not name {', '.join(missing)}"


def with_examples(names):
    return {name: value for name, value in names.items() if ">>>" in docstring(value)}


def run_examples(name, value, world):
    scope = {"shmem": shmem, "np": np, "world": world}
    test = doctest.DocTestParser().get_doctest(docstring(value), scope, name, None, None)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    if runner.run(test, out=report.append).failed:
        pytest.fail("".join(report), pytrace=False)


NAMES = dict(public(shmem))


@pytest.fixture
def default_world(comm, tmp_path, monkeypatch):
    """A new world on the default route. Files go to a folder that all ranks share."""
    monkeypatch.chdir(comm.bcast(tmp_path))
    with shmem.init(timeout=60) as world:
        yield world


@pytest.mark.parametrize("name", with_examples(NAMES))
def test_examples(default_world, name):
    run_examples(name, NAMES[name], default_world)


def test_every_parameter_is_named():
    assert not (found := list(gaps(NAMES))), "\n".join(found)


def test_the_main_calls_have_examples():
    assert [name for name in MAIN if ">>>" not in docstring(NAMES[f"shmem.{name}"])] == []


def test_gaps_and_false_examples_are_found():
    def scale(a, factor):
        """Multiply a vector by `factor`.

        >>> 2 * 3
        5
        """

    assert list(gaps({"f": scale, "g": lambda: None})) == ["f does not name a", "g has no docstring"]
    with pytest.raises(pytest.fail.Exception, match="Got:"):
        run_examples("f", scale, None)


@pytest.mark.parametrize("adapter", ["torch", "jax", "testing"])
def test_the_adapters(default_world, adapter, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # ranks may share a GPU
    if adapter != "testing":
        pytest.importorskip(adapter)
    names = dict(public(importlib.import_module(f"shmem.{adapter}")))
    names = {name: value for name, value in names.items() if ".pytest_" not in name}  # hooks are pytest's to document
    assert not list(gaps(names))
    for name, value in with_examples(names).items():
        run_examples(name, value, default_world)
