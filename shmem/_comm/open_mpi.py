"""What Open MPI's own queries leave out: the components that it has selected in this process.

`symbols` is a library handle that sees Open MPI's symbols, and `files` are the files that the process has loaded.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Sequence
from pathlib import Path

_UCX_MULTI = 2  # UCS_THREAD_MODE_MULTI


class _Component(ctypes.Structure):
    """The start of `mca_base_component_t`, the same in versions 2 to 5."""

    _fields_ = (
        ("mca_version", ctypes.c_int * 3),
        ("project", ctypes.c_char * 16),
        ("project_version", ctypes.c_int * 3),
        ("framework", ctypes.c_char * 32),
        ("framework_version", ctypes.c_int * 3),
        ("name", ctypes.c_char * 64),
    )


class _UcxAttributes(ctypes.Structure):
    """`ucp_lib_attr_t`."""

    _fields_ = (("field_mask", ctypes.c_uint64), ("max_thread_level", ctypes.c_int))


def major_version(version: str) -> int | None:
    """Open MPI's major version in the text of `Get_library_version`, or None for another MPI."""
    match = re.match(r"Open MPI v(\d+)", version)
    return int(match[1]) if match else None


def messaging_layer(symbols: ctypes.CDLL) -> str:
    """The PML in use, such as `ob1` or `ucx`, or `unknown`."""
    if not hasattr(symbols, "mca_pml_base_selected_component"):
        return "unknown"
    component = _Component.in_dll(symbols, "mca_pml_base_selected_component")
    return str(component.name.decode()) if component.framework == b"pml" else "unknown"


def gpu_obstacle(symbols: ctypes.CDLL, files: Sequence[str], major: int, gpu: str) -> str | None:
    """Why device pointers may crash an Open MPI whose query says yes. `gpu` is `cuda` or `rocm`.

    Before version 5 the query returns a build constant. Since then it says that the GPU's accelerator
    component is running, which serves every PML but UCX.
    """
    layer = messaging_layer(symbols)
    if major < 5 and not (hasattr(symbols, "opal_cuda_support") and ctypes.c_bool.in_dll(symbols, "opal_cuda_support")):
        return "opal_cuda_support is off"
    if layer == "ucx":
        if not any(f"libuct_{gpu}" in path for path in files):
            return f"it uses a UCX that has not loaded its {gpu} module"
        return None if _ucx_allows(gpu) else f"UCX_TLS={os.environ['UCX_TLS']} leaves out {gpu}"
    if major >= 5 or (layer == "ob1" and any("mca_btl_smcuda" in path for path in files)):
        return None
    return f"that is a build constant before version 5, and the {layer} PML is in use without UCX or the smcuda BTL"


def _ucx_allows(gpu: str) -> bool:
    setting = os.environ.get("UCX_TLS") or "all"
    named = bool({"all", gpu, f"{gpu}_copy"} & set(setting.removeprefix("^").split(",")))
    return named != setting.startswith("^")


def ucx_lacks_threads(symbols: ctypes.CDLL, files: Sequence[str]) -> bool:
    """Whether Open MPI has looked at a UCX that was built without `--enable-mt`, and uses another PML."""
    # Open MPI unloads a component that it rejects, but UCX pins its memory hooks, libucm.
    folder = next((Path(path).parent for path in files if re.search(r"/libuc[mp]\.so", path)), None)
    if messaging_layer(symbols) == "ucx" or folder is None or not (folder / "libucp.so.0").exists():
        return False
    ucp, attributes = ctypes.CDLL(str(folder / "libucp.so.0")), _UcxAttributes(field_mask=1)
    if not hasattr(ucp, "ucp_lib_query") or ucp.ucp_lib_query(ctypes.byref(attributes)):
        return False
    return bool(attributes.max_thread_level != _UCX_MULTI)
