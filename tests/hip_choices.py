"""A pytest plugin under which FFT plans on an NVIDIA GPU make the choices that they make on AMD.

PYTHONPATH=tests mpirun -n 3 python -m pytest -p hip_choices --with-mpi tests/team/test_fft*.py
"""

import pytest

from shmem.fft._local import runtime


@pytest.fixture(scope="session", autouse=True)
def hip_choices():
    start, target_of, made = runtime.Runtime.__init__, runtime.target_of, []

    def start_as_hip(self, backend):
        start(self, backend)
        self.vendor, self.quirks = "hip", runtime.ROCM_QUIRKS
        made.append(backend.name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime.Runtime, "__init__", start_as_hip)
        amd = {"vendor": "hip", "shared_bytes": 64 << 10, "cache_bytes": 8 << 20}
        patch.setattr(runtime, "target_of", lambda backend: target_of(backend)._replace(**amd))
        yield
    assert made, "no plan was made on a GPU"
