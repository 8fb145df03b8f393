"""The rule by which one axis of a spectrum changes its grid, for every kind and norm."""

import itertools

import numpy as np
import pytest
from resampling_reference import shared_modes, wave_spectra

from shmem.fft._planning.problem import KINDS, as_problem
from shmem.fft._planning.resampling import check_alike, rules_between

NORMS = "backward", "ortho", "forward"
SIZES = [(1, 1), (2, 1), (2, 2), (4, 4), (5, 4), (5, 5), (8, 4), (8, 5), (8, 8)]  # lengths and modes


def applied(rule, spectra, length):
    def with_terms(terms, a):
        for read, written in zip(*terms, strict=True) if terms else ():
            a = a + np.outer(written, read @ a)
        return a

    spectra, result = with_terms(rule.remove, spectra), np.zeros((length, spectra.shape[1]), complex)
    for origin, to in rule.runs:
        result[to] = rule.scale * spectra[origin]
    for index, factor in rule.ends.items():
        result[index] *= factor
    return with_terms(rule.restore, result)


@pytest.mark.parametrize(("kind", "dtype"), [("fft", "f8"), *((kind, "c16") for kind in KINDS)])
def test_shared_waves_keep_their_amplitudes_and_others_vanish(kind, dtype):
    grids = [(size, norm) for size in SIZES for norm in NORMS if kind != "dct1" or size[0] > 1]
    problems = {((n, m), norm): as_problem((n, 1), dtype, (0,), norm, (m,), (kind,)) for (n, m), norm in grids}
    for (old, old_norm), (new, new_norm) in itertools.product(grids, repeat=2):
        source, target = problems[old, old_norm], problems[new, new_norm]
        k = shared_modes(kind, old, old)
        if kind == "fft" and old[1] % 2 == 0 and old[1] < old[0]:
            k = np.append(k, [-old[1] // 2, old[1] // 2])  # whatever lies in a dropped mode's place counts as zero
        given = wave_spectra(kind, *old, old_norm, k, halved=dtype == "f8")
        expected = wave_spectra(kind, *new, new_norm, k, halved=dtype == "f8") * np.isin(
            k, shared_modes(kind, old, new)
        )
        if (old[0], old_norm) == (new[0], new_norm) and kind != "fft":  # the wall's share is cut or padded as it is
            expected = np.zeros_like(expected)
            kept = shared_modes(kind, old, new)
            expected[kept] = given[kept]
        found = applied(rules_between(source, target)[0], given, target.spectrum.shape[0])
        assert abs(found - expected).max() < 1e-12, f"{source} to {target}"


@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "kinds", "words"),
    [
        ((3, 4, 4), "f4", (1, 2), None, "dtype float32, but this plan has float64"),
        ((3, 4, 4, 1), "f8", (1, 2), None, "another number of axes"),
        ((3, 4, 4), "f8", (0, 2), None, r"axes \(0, 2\)"),
        ((3, 4, 4), "f8", (2, 1), None, r"axes \(2, 1\)"),  # which halves the other axis
        ((3, 4, 4), "f8", (1, 2), ("dct2", "fft"), "kinds .'dct2', 'fft'."),
        ((2, 4, 4), "f8", (1, 2), None, "axis 0 is not transformed.*source has 2, and this plan 3"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(shape, dtype, axes, kinds, words):
    target = as_problem((3, 6, 6), "f8", (1, 2), None, None, None)
    with pytest.raises((TypeError, ValueError), match=words):
        check_alike(as_problem(shape, dtype, axes, None, None, kinds), target)
