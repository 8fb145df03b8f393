"""A pytest plugin under which FFT plans on an NVIDIA GPU make the choices that they make on AMD.

PYTHONPATH=tests mpirun -n 3 python -m pytest -p hip_choices --with-mpi tests/team/test_fft*.py
"""

import types

import pytest

from shmem.fft._local import runtime


@pytest.fixture(scope="session", autouse=True)
def hip_choices():
    start, shared_bytes, made = runtime.Runtime.__init__, runtime.shared_bytes, []

    def start_as_hip(self, backend):
        start(self, backend)
        self.vendor, self.quirks = "hip", runtime.ROCM_QUIRKS
        made.append(backend.name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime.Runtime, "__init__", start_as_hip)
        patch.setattr(runtime, "shared_bytes", lambda backend: shared_bytes(types.SimpleNamespace(name="hip")))
        yield
    assert made, "no plan was made on a GPU"
