"""The rules of the layers that import-linter cannot see: single names, and modules imported by a string."""

import ast

import pytest
from support import ROOT

PACKAGE = ROOT / "shmem"
COMMANDS = ["demo", "check", "info", "bench", "testing", "fluidfft", "jax", "torch", "triton"]
ARRAYS = ["fft", "halo", "layout"]


def imported(tree):
    """The dotted name of all that is imported, by a statement or by `import_module`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (part.value for part in ast.walk(node.args[0]) if isinstance(part, ast.Constant))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_imports(part, tree):
    own = f"shmem.{part}."
    names = [name.removeprefix(own) for name in imported(tree) if part in COMMANDS and name.startswith("shmem.")]
    names = [name for name in names if not name.startswith("shmem._adjoints")]  # the adapters' common part
    return [name for name in names if name.startswith("shmem.") and any(map(is_private, name.split(".")))]


def foreign_libraries(part, tree):
    allowed = {"mpi4py": ["_comm", *COMMANDS], "cupy": ["_device", "fft", "bench"], "cupyx": ["fft", "bench"]}
    return [name for name in imported(tree) if part not in allowed.get(name.partition(".")[0], [part])]


def insides_of_teams(part, tree):
    """Distributed arrays go through `_state_of`."""
    found = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and is_private(node.attr)]
    return [ast.unparse(node) for node in found if part in ARRAYS and ast.unparse(node.value).endswith("team")]


@pytest.mark.parametrize(
    ("rule", "part", "breach"),
    [
        (private_imports, "bench", "from shmem.team import _state_of"),
        (private_imports, "info", "importlib.import_module('shmem._gpu')"),
        (foreign_libraries, "layout", "importlib.import_module('cupy.cuda')"),
        (insides_of_teams, "halo", "self.layout.team._resources"),
    ],
)
def test_a_breach_is_found(rule, part, breach):
    assert rule(part, ast.parse(breach))


def test_the_package_has_no_breach():
    breaches = []
    for path in PACKAGE.rglob("*.py"):
        part, tree = path.relative_to(PACKAGE).parts[0].removesuffix(".py"), ast.parse(path.read_text())
        part = "_comm" if "_simulation" in path.parts else part  # it stands in for MPI
        for rule in (private_imports, foreign_libraries, insides_of_teams):
            breaches += [f"{path.relative_to(ROOT)}: {name}" for name in rule(part, tree)]
    assert not breaches
