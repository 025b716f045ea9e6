"""The columnar protocol over envs whose sets, graphs and texts are padded on their way out."""

from typing import Any

import numpy as np

from rlkit.env.backends.edited import EditedEnv
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.rows import fault_error
from rlkit.spaces import Columns, ObservationError, Padder

_WIDTHS = "padded_widths"


class PaddedEnv(EditedEnv):
    """Steps `inner`, and passes its observations and infos through a `Padder`.

    Attributes:
        is_deferred: Set by a caller that edits them first, and then calls `pad` itself.
    """

    def __init__(self, inner: ColumnarEnv, padder: Padder) -> None:
        super().__init__(inner)
        self._padder, self.is_deferred = padder, False

    def _edited(
        self, ids: np.ndarray, obs: Columns, info: dict[str, Any]
    ) -> tuple[Columns, dict[str, Any]]:
        return (obs, info) if self.is_deferred else self.pad(ids, obs, info)

    def pad(
        self, ids: np.ndarray, obs: Columns, info: dict[str, Any]
    ) -> tuple[Columns, dict[str, Any]]:
        try:
            return self._padder(obs, info)
        except ObservationError as error:
            raise fault_error(error.fault, ids[error.fault.row]) from None

    def snapshot(self) -> dict[str, Any]:
        # Sums round differently at another width, so an exact resume needs these too.
        return {**super().snapshot(), _WIDTHS: dict(self._padder.widths)}

    def restore(self, tree: dict[str, Any]) -> dict[int, str]:
        self._padder.widths = dict(tree.get(_WIDTHS, {}))
        return super().restore({key: part for key, part in tree.items() if key != _WIDTHS})
