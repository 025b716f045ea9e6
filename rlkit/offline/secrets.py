"""Keep the secrets that an env puts in its `info` out of the datasets that are written."""

import functools

import numpy as np

from rlkit.offline.log import LEARNT_FROM
from rlkit.offline.rows import put
from rlkit.redaction import HIDDEN, hide, hide_in_data, holds_secret
from rlkit.spaces.columns import Columns, Path, leaves_with_paths, object_array


def without_secrets(columns: dict[str, Columns]) -> tuple[dict[str, Columns], list[str]]:
    """The columns with their secrets hidden, and the names of those that had any.

    What is learnt from stays as it is.
    """
    result: dict[str, Columns] = {}
    changed = []
    for path, values in leaves_with_paths(columns):
        if path[0] not in LEARNT_FROM:
            safe_path, safe = tuple(map(hide, path)), _hidden(path, values)
            if safe is not values or safe_path != path:
                changed.append(".".join(safe_path))
            path, values = safe_path, safe
        put(result, path, values)
    return result, changed


def _hidden(path: Path, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "iu" and holds_secret(int(values.max(initial=0)), path[-1]):
        return object_array([HIDDEN] * len(values))
    if values.dtype.kind not in "OSU":
        return values

    hidden = functools.partial(hide_in_data, names=path)
    hidden_text = functools.lru_cache(4096)(hidden)  # Most columns of text repeat themselves.
    items = values.reshape(-1).tolist()
    safe = [hidden_text(item) if type(item) is str else hidden(item) for item in items]
    pairs = zip(safe, items, strict=True)
    is_same = all(new is old or (type(old) is str and new == old) for new, old in pairs)
    return values if is_same else object_array(safe).reshape(values.shape)
