"""How the public objects that stand for ranks, devices and their resources are copied."""

from __future__ import annotations

from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


class Handle:
    """An object whose copy is the object itself, so that a model which holds one can be copied."""

    __slots__ = ()

    def __copy__(self: T) -> T:
        return self

    def __deepcopy__(self: T, memo: dict[int, Any]) -> T:
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"a shmem {type(self).__name__} cannot be pickled, since it belongs to this process. Save the arguments "
            "that made it, and make it again. Of a PyTorch module, save the state_dict()"
        )
