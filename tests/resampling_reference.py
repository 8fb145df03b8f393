"""Spectra of a band-limited function, from its samples on each grid and SciPy's transforms."""

import numpy as np
import scipy.fft


def shared_modes(kind, old, new):
    """The wavenumbers that survive between two axes, each given as its length and its modes."""
    length, modes = min(old, new, key=lambda axis: axis[1])
    if kind != "fft":
        return np.arange(modes - (kind in ("dct1", "dst2") and old[1] != new[1] and modes == length))
    highest = (modes - 1) // 2
    return np.arange(-highest - (old == new == (modes, modes) and modes % 2 == 0), highest + 1)


def waves(kind, n, k):
    """A column for each wavenumber, at the kind's own points."""
    j = np.arange(n)[:, None]
    if kind == "fft":
        return np.exp(2j * np.pi * j * k / n)
    first, cells = {"dct1": (0, n - 1), "dct3": (0, n), "dst1": (1, n + 1), "dst3": (1, n)}.get(kind, (0.5, n))
    wave, shift = (np.cos, 0) if kind.startswith("dct") else (np.sin, 1)
    return wave(np.pi * (k + (0.5 if kind[3] in "34" else shift)) * (j + first) / cells)


def wave_spectra(kind, n, modes, norm, k, *, halved=False):
    """What a plan's axis makes of each column of `waves`."""
    if kind != "fft":
        return getattr(scipy.fft, kind[:3])(waves(kind, n, k), int(kind[3]), axis=0, norm=norm)[:modes]
    kept = np.arange(modes // 2 + 1) if halved else np.rint(np.fft.fftfreq(modes) * modes).astype(int)
    return scipy.fft.fft(waves(kind, n, k), axis=0, norm=norm)[kept]


def spectra(source, target, batch=(), seed=0):
    """The whole outputs of two plans for one random function that both can hold."""
    rng, lead = np.random.default_rng(seed), len(batch)
    halved = [a for a, kind in zip(source.axes, source.kinds, strict=True) if kind == "fft"][-1:]
    shape, matrices = list(source.shape), {}
    for number, (axis, kind) in enumerate(zip(source.axes, source.kinds, strict=True)):
        sizes = [(plan.shape[axis], plan.modes[number]) for plan in (source, target)]
        k, is_halved = shared_modes(kind, *sizes), source.input_dtype.kind == "f" and [axis] == halved
        shape[axis] = len(k)
        matrices[lead + axis] = [
            wave_spectra(kind, *size, plan.norm, k, halved=is_halved)
            for size, plan in zip(sizes, (source, target), strict=True)
        ]
    pair = [rng.normal(size=(*batch, *shape, 2)) @ [1, 1j * (source.output_dtype.kind == "c")]] * 2
    for axis, both in matrices.items():
        pair = [np.moveaxis(np.tensordot(m, a, (1, axis)), 0, axis) for m, a in zip(both, pair, strict=True)]
    return [(a if source.output_dtype.kind == "c" else a.real).astype(source.output_dtype) for a in pair]
