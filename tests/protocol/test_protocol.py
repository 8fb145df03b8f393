"""Models of the host channel and of the exchange kernel, under every interleaving."""

import pytest
from host_model import HostRank
from interleavings import Violation
from kernel_model import KernelRank
from protocol_model import check
from scenarios import (
    AMONG_NEIGHBOURS,
    DONE,
    FOLDS,
    IN_TEAM,
    RESUME,
    REVOCATIONS,
    REVOCATIONS_BY_SIZE,
    REVOKED,
    Call,
    Script,
    away,
    halo,
)

SCENARIOS = IN_TEAM | FOLDS | AMONG_NEIGHBOURS | REVOCATIONS

# The model, its ranks and their blocks, and whether a step runs from one wait to the next release.
MACHINES = {
    "host 2": (HostRank, 2, 1, False),
    "host 3": (HostRank, 3, 1, True),
    "host 4": (HostRank, 4, 1, True),
    "kernel 2x2 unfused": (KernelRank, 2, 2, False),
    "kernel 2x2": (KernelRank, 2, 2, True),
    "kernel 2x3": (KernelRank, 2, 3, True),
    "kernel 3x1": (KernelRank, 3, 1, True),
    "kernel 3x2": (KernelRank, 3, 2, True),
    "kernel 4x1": (KernelRank, 4, 1, True),
}


def states(machine, calls, flaw=None):
    model, size, blocks, fused = MACHINES[machine]
    return check(model, Script(size, calls), blocks=blocks, flaw=flaw, fused=fused)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("scenario", IN_TEAM)
@pytest.mark.parametrize("machine", ["host 2", "host 3", "kernel 2x2", "kernel 3x1"])
def test_calls_of_the_team_are_safe_and_end(machine, scenario):
    assert states(machine, IN_TEAM[scenario]) > 50


@pytest.mark.parametrize("scenario", FOLDS)
@pytest.mark.parametrize("machine", ["kernel 2x2", "kernel 3x1"])
def test_folds_in_the_kernel_are_safe_and_end(machine, scenario):
    assert states(machine, FOLDS[scenario]) > 50


@pytest.mark.parametrize("scenario", AMONG_NEIGHBOURS)
@pytest.mark.parametrize("machine", ["host 2", "host 3", "host 4", "kernel 3x1"])
def test_calls_among_neighbours_are_safe_and_end(machine, scenario):
    assert states(machine, AMONG_NEIGHBOURS[scenario]) > 50


@pytest.mark.parametrize(
    ("machine", "scenario"),
    [(f"host {size}", name) for size, name in REVOCATIONS_BY_SIZE] + [("kernel 3x1", name) for name in REVOCATIONS],
)
def test_revocations_are_safe_and_wait_for_no_far_rank(machine, scenario):
    assert states(machine, REVOCATIONS[scenario]) > 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "calls"),
    [
        ("kernel 2x2 unfused", [Call(1, direct=(0,)), Call()]),
        ("kernel 2x2", AMONG_NEIGHBOURS["mixed"]),
        ("kernel 2x2", REVOCATIONS["disputed"]),
        ("kernel 2x2", REVOCATIONS["team call refused"]),
        ("kernel 2x2", REVOCATIONS["left early"]),
        ("kernel 2x2", REVOCATIONS["revoked after asking"]),
        ("kernel 2x2", [halo(differs=(0,), gated=(0,)), halo(), RESUME, Call()]),
        ("kernel 2x2", [halo(2, revokes=(0,)), RESUME, halo(2)]),
        ("kernel 4x1", [halo(differs=(0,)), away(2, 3), RESUME, halo()]),
        ("kernel 3x2", [Call({(0, 1): 1, (1, 2): 1}, direct=(1,))]),
        ("kernel 2x3", [Call(1, direct=(0,), asks=(1,))]),
    ],
)
def test_wider_kernels_are_safe_and_end(machine, calls):
    """These take long, so they do not run every scenario."""
    assert states(machine, calls) > 50


def test_a_revocation_spreads_by_one_neighbour_a_call():
    script = Script(4, [halo(differs=(0,)), halo(), halo()])
    assert [[step.outcome for step in steps] for steps in script.steps] == [
        [REVOKED, REVOKED, REVOKED],
        [REVOKED, REVOKED, REVOKED],
        [DONE, REVOKED, REVOKED],
        [DONE, DONE, REVOKED],
    ]
    assert [step.moved for step in script.steps[3]] == [{(1, 2), (2, 1), (2, 3), (3, 2)}, {(2, 3), (3, 2)}, set()]


def on(machines, *flaws):
    return [(machine, *flaw) for machine in machines for flaw in flaws]


FLAWS = [
    *on(
        ["host 2", "host 3", "kernel 2x2"],
        ("one slot", "inline", "race|stale envelope|deadlock"),
        ("envelope first", "inline", "race|wrong data"),
        ("numbers ordered", "inline", "race|stale envelope"),
        ("no taken wait", "bounced", "race on .'scratch|wrong data"),
        ("three chunks ahead", "bounced", "race on .'scratch|wrong data"),
        ("taken awaited too soon", "bounced", "deadlock"),
    ),
    *on(
        ["host 2", "host 3"],
        ("counters kept", "direct", "race|wrong data"),
        ("posted before ready", "direct", "race on .'dst|wrong data"),
        ("taken before sent", "in place", "wrong data"),
    ),
    *on(
        ["kernel 2x2"],
        ("block 0 speaks", "direct", "race|wrong data|deadlock"),
        ("arrivals kept", "direct", "deadlock|stale envelope|wrong data"),
        ("second round unfenced", "counts asked", "deadlock"),
        ("one arrival counter", "bounced", "race|wrong data|deadlock"),
        ("no block stays", "direct", "race on .'dst|wrong data"),
        ("failed gate passed", "gated", "race|deadlock|verdicts disagree"),
        ("counters not awaited", "direct", "race|wrong data"),
        ("counts unstamped", "direct", "deadlock"),
        ("own flag ignored", "in place", "race|wrong data|deadlock"),
        ("own flag ignored", "whole", "race|wrong data|deadlock"),
        ("no taken wait", "slices", "race on .'scratch|wrong data"),
        ("every block folds payloads", "whole", "race on .'dst|wrong data"),
        ("block 0 revokes", "disputed", "race|deadlock|verdicts disagree"),
        ("own envelope not awaited", "revoked after asking", "race|verdicts disagree|lacks this rank's own call"),
    ),
    ("kernel 2x2 unfused", "own envelope not awaited", "left early", "lacks this rank's own call"),
    *on(
        ["host 3", "kernel 3x1"],
        ("one peer judged", "failed", "verdicts disagree"),
        ("one slot", "running ahead", "race|stale envelope|deadlock"),
        ("numbers ordered", "running ahead", "race|stale envelope|deadlock"),
        ("shared slots", "mixed", "race|stale envelope|deadlock|verdicts disagree"),
        ("team slot unwatched", "halo refused", "deadlock"),
        ("no second look", "mixed", "deadlock|verdicts disagree"),
        ("not withdrawn", "halo refused", "race|out of step"),
        ("absent counted", "halo refused", "deadlock"),
        ("agreeing pairs stop", "disputed", "deadlock|wrong data"),
        ("revoked in silence", "spreading", "deadlock"),
        ("no early exit", "left early", "deadlock"),
        ("neighbours exit early", "halo refused", "race|verdicts disagree|wrong data"),
        ("revoked channel goes on", "spreading", "race|out of step|verdicts disagree"),
        ("revoked twice", "disputed", "race|deadlock|verdicts disagree"),
        ("revocation uncounted", "failing twice", "race|deadlock|verdicts disagree"),
        ("restored early", "halo refused", "race|out of step|verdicts disagree|wrong data"),
    ),
    *on(
        ["kernel 3x1"],
        ("one operand awaited", "slices", "race on .'scratch|wrong data"),
    ),
]


@pytest.mark.sampled(20)
@pytest.mark.parametrize(("machine", "flaw", "scenario", "finding"), FLAWS)
def test_a_flaw_is_found(machine, flaw, scenario, finding):
    with pytest.raises(Violation, match=finding):
        states(machine, SCENARIOS[scenario], flaw)
