"""`Backup`: takes back what a run of a step has written to tensors."""

import torch
from torch import Tensor, UntypedStorage


class Backup:
    """Copies of whole storages. They are compared as bytes, since a zero has a sign."""

    def __init__(self) -> None:
        self._copies: list[tuple[UntypedStorage, UntypedStorage]] = []

    def add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._copies.append((storage, storage.clone()))

    def restore(self) -> None:
        for storage, copy in self._copies:
            now, before = _as_bytes(storage), _as_bytes(copy)
            if not torch.equal(now, before):  # other processes may be reading it
                now.copy_(before)


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
