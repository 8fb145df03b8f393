"""The report for people. Its length does not grow with the job: nodes and routes that are alike are listed once."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from shmem.errors import contrast, name_ranks
from shmem.info.facts import Record

_WIDTH = 120
_LABEL = 10
_VARIANTS = 4  # kinds of node, or reasons for one route, that are spelt out
_TABLE = 16  # ranks up to which every pair is shown
_ROUTES = ("direct", "mpi", "staged")


def render(report: Record) -> str:
    """Format a report as labelled paragraphs."""
    sections: dict[str, Iterable[str]] = {
        "Versions": [", ".join(f"{name} {version}" for name, version in report["versions"].items())],
        "Settings": [" ".join(f"{name}={value}" for name, value in report["settings"].items())],
    }
    if "ranks" in report:
        ranks = report["ranks"]
        sections |= {
            "MPI": _mpi(report["mpi"]),
            "Backend": _backend(report["backend"], ranks),
            "Ranks": _nodes(ranks),
            "Routes": [*_routes(ranks), *_table(ranks)],
            "Notes": _notes(report),
        }
    if "probe" in report:
        probe = report["probe"]
        sections["Probe"] = [f"{probe['outcome']}: {probe['meaning']}", *(f"  | {line}" for line in probe["output"])]
    sections |= {"Warnings": report["warnings"], "Error": [report.get("error", "")]}

    lines = []
    for label, paragraphs in sections.items():
        wrapped = (line for paragraph in paragraphs for line in _wrap(paragraph))
        lines += [f"{'' if number else label:{_LABEL}}{line}" for number, line in enumerate(wrapped)]
    return "\n".join(lines)


def _wrap(paragraph: str) -> list[str]:
    return textwrap.wrap(
        paragraph, _WIDTH - _LABEL, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _few(lines: Sequence[str], noun: str) -> list[str]:
    rest = len(lines) - _VARIANTS
    return [*lines[:_VARIANTS], f"and {_count(rest, noun)}: see --json"] if rest > 0 else list(lines)


def _mpi(mpi: Record) -> Iterator[str]:
    yield mpi["library"] + (f", from {mpi['path']}" if mpi["path"] else "")
    for gpu, found in mpi["gpu_aware"].items():
        yield f"GPU-aware for {gpu}: {'yes' if found['answer'] else 'no'} ({found['evidence']})"


def _backend(backend: Record, ranks: Sequence[Record]) -> Iterator[str]:
    module = f"; the GPU module is built for {backend['gpu_module']}" if backend["gpu_module"] else ""
    yield f"{backend['name']} ({backend['asked_for']} was asked for){module}"
    if reasons := contrast([rank["why_no_gpu"] for rank in ranks], ": "):
        yield f"No GPU on {reasons}"


def _nodes(ranks: Sequence[Record]) -> Iterator[str]:
    nodes: dict[int, list[Record]] = {}
    for rank in ranks:
        nodes.setdefault(rank["node"], []).append(rank)
    yield f"{_count(len(ranks), 'rank')} on {_count(len(nodes), 'node')}"
    kinds: dict[str, list[list[Record]]] = {}
    for node in nodes.values():
        kinds.setdefault(_devices(node), []).append(node)
    lines = []
    for devices, alike in kinds.items():
        named = [f"{node[0]['host']} ({name_ranks(rank['rank'] for rank in node)})" for node in alike]
        if len(named) > _VARIANTS:
            named[2:-1] = [f"{len(named) - 3} more"]
        lines.append(f"{', '.join(named)}: {'each ' if len(alike) > 1 else ''}{devices}")
    yield from _few(lines, "more kind")


def _devices(node: Sequence[Record]) -> str:
    names = " and ".join(dict.fromkeys(rank["device_name"] for rank in node))
    start = f"{_count(len(node), 'rank')} on"
    if not node[0]["bus"]:
        return f"{start} the CPU ({names})"
    indices = [str(rank["device"]) for rank in node]
    shown = " ".join(indices[:_TABLE]) + (" ..." if len(indices) > _TABLE else "")
    return f"{start} {_count(len({rank['bus'] for rank in node}), 'GPU')} ({names}), device index by rank: {shown}"


def _routes(ranks: Sequence[Record]) -> Iterator[str]:
    """Say how many pairs of sender and receiver take each route, and why. A rank and itself count as a pair."""
    ways: dict[tuple[str, str | None], list[tuple[int, list[list[int]]]]] = {}
    for rank in ranks:
        for way in rank["routes"]:
            ways.setdefault((way["route"], way["reason"]), []).append((rank["rank"], way["peers"]))
    for wanted in _ROUTES:
        lines = []
        for (route, reason), senders in ways.items():
            if route == wanted:
                pairs = sum(stop - start for _, peers in senders for start, stop in peers)
                sender, peers = senders[0]
                receivers = name_ranks(peer for start, stop in peers for peer in range(start, stop))
                share = f"{pairs} of {_count(len(ranks) ** 2, 'pair')}, such as rank {sender} to {receivers}"
                lines.append((pairs, f"{route}: {share}" + (f"; {reason}" if reason else "")))
        yield from _few([line for _, line in sorted(lines, key=lambda line: -line[0])], "more reason")


def _table(ranks: Sequence[Record]) -> Iterator[str]:
    if len(ranks) > _TABLE or len({way["route"] for rank in ranks for way in rank["routes"]}) == 1:
        return
    yield "from \\ to" + "".join(f"{peer:3}" for peer in range(len(ranks))) + "   (d direct, m mpi, s staged)"
    for rank in ranks:
        row = {peer: way["route"][0] for way in rank["routes"] for run in way["peers"] for peer in range(*run)}
        yield f"{rank['rank']:9}" + "".join(f"{row[peer]:>3}" for peer in sorted(row))


def _notes(report: Record) -> Iterator[str]:
    ranks = report["ranks"]
    if len(ranks) == 1:
        yield "This is one rank. To see the routes, run this command under your launcher: mpirun -n 4 ..."
    if sliced := [rank["rank"] for rank in ranks if rank["time_slices"]]:
        yield (
            f"Time-slicing a GPU: {name_ranks(sliced)}. Their exchanges wait on the host and cannot be captured "
            "in graphs. Give each rank its own GPU, or on NVIDIA start MPS."
        )
    if far := [rank["rank"] for rank in ranks if rank["gpu_is_far"]]:
        yield (
            f"On a GPU that is far from their cores: {name_ranks(far)}. Copies and launches are slower there. "
            'Set SHMEM_DEVICE=closest, or pass device="closest" to init.'
        )
    if report["mpi"]["thread_level_warning"]:
        yield report["mpi"]["thread_level_warning"]
    if crowded := [rank["rank"] for rank in ranks if rank["crowded"]]:
        yield f"On hosts with more ranks than cores: {name_ranks(crowded)}. Their waits yield at once, which is slower."
    if not report["mpi"]["thread_multiple"]:
        yield "MPI runs without MPI_THREAD_MULTIPLE, so requests on MPI routes advance only inside shmem's calls."
    if report["atomics_obstacle"]:
        yield f"Atomics between GPUs are refused: {report['atomics_obstacle']}."
