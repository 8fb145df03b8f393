"""Programs written against a release keep working. `released.json` has what the manual of commit 96f8d1a shows."""

import json
from pathlib import Path

import pytest
from support import ROOT, run_job

from shmem import _settings
from shmem.bench.options import SUITES

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
DESCRIBE = "import interface, json, sys; json.dump(interface.describe(), open(sys.argv[1], 'w'))"


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    """From another process, since describing the interface starts MPI."""
    path = tmp_path_factory.mktemp("interface") / "today.json"
    status, output = run_job(None, "-c", f"import sys; sys.path.append({str(ROOT / 'tests')!r}); {DESCRIBE}", path)
    assert status == 0, output
    values = {"variables": _settings.VARIABLES, "backends": _settings.BACKENDS, "transports": _settings.TRANSPORTS}
    return json.loads(path.read_text()) | {"settings": values, "suites": {"shmem.bench": SUITES}}


@pytest.mark.parametrize("part", [part for part in RELEASED if part != "signatures"])
def test_nothing_has_gone(today, part):
    gone = {owner: set(names) - set(today[part].get(owner, ())) for owner, names in RELEASED[part].items()}
    assert not {owner: names for owner, names in gone.items() if names}


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_released_call_means_the_same(today, name):
    old, new = RELEASED["signatures"][name], today["signatures"][name]
    positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
    assert new[: len(positional)] == positional
    assert [parameter for parameter in old if parameter not in new] == []
    assert [parameter for parameter in new if parameter not in old and parameter[2] is None] == []
