"""The manual: its programs print what it shows, its links resolve, and it covers the interface."""

import inspect
import re

import pytest
from support import ROOT, run_job

import shmem
from shmem import _settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ["reference", "fft", "layouts", "simulation", "system"]
FRAMEWORKS = ["triton", "torch", "jax", "fluidsim"]
RANKS = 4  # what the outputs in the manual assume

# A launcher mixes its own warnings into the output, so each program's output goes to a file.
RUNNER = """
import contextlib, os, runpy, shmem, sys
os.chdir(os.path.dirname(sys.argv[1]))
programs, sys.argv[1:] = [*map(os.path.basename, sys.argv[1:])], []  # fluidsim looks for "pytest" in the arguments
for program in programs:
    with open(program + ".out", "a") as output, contextlib.redirect_stdout(output):
        runpy.run_path(program)
"""


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def needed_by(program):
    return next((name for name in FRAMEWORKS if re.search(rf"^(import|from) {name}\b", program, re.M)), "shmem")


def each_page_s_programs():
    """A `python` block is a whole program, and a `text` block right after it is its output. Fragments are `py`."""
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", page.read_text(), re.S | re.M)
        for needs in (*FRAMEWORKS, "shmem"):
            if chosen := [block for block in blocks if needed_by(block[0]) == needs]:
                marks = [] if page.name in ("README.md", "tutorial.md") else [pytest.mark.slow]
                yield pytest.param(chosen, needs, id=f"{page.name}-{needs}", marks=marks)


def test_the_programs_are_found():
    assert {"README.md-shmem", "tutorial.md-shmem"} <= {case.id for case in each_page_s_programs()}


@pytest.mark.parametrize(("blocks", "needs"), list(each_page_s_programs()))
def test_programs_print_what_the_page_shows(blocks, needs, tmp_path):
    pytest.importorskip(needs)
    programs = [tmp_path / f"block_{number}.py" for number in range(len(blocks))]
    for program, (code, _) in zip(programs, blocks, strict=True):
        program.write_text(code)
    status, output = run_job(RANKS, "-c", RUNNER, *programs)
    assert status == 0, output
    assert [program.with_suffix(".py.out").read_text() for program in programs] == [shown for _, shown in blocks]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_the_reference_names_the_whole_interface():
    pages = "".join(prose(page) for page in PAGES if page.stem in REFERENCE)
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", pages))))
    names = {*shmem.__all__, *shmem.fft.__all__, *shmem.system.__all__, *_settings.VARIABLES}
    for value in [shmem.fft.Plan, *(getattr(shmem, name) for name in shmem.__all__)]:
        for base in value.__mro__ if inspect.isclass(value) else ():
            names |= {name for name in vars(base) if base.__module__.startswith("shmem") and not name.startswith("_")}
    assert not (missing := names - documented), ", ".join(sorted(missing))
