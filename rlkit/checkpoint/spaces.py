"""Gymnasium spaces as the arguments that make them, and back."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.checkpoint.classes import register
from rlkit.spaces import Pick
from rlkit.spaces.columns import ANY_TEXT, is_text

_LEAVES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text")
_COMPOSITES = ("Tuple", "Dict", "Sequence", "Graph", "OneOf")
KINDS: dict[str, type] = {name: getattr(spaces, name) for name in (*_LEAVES, *_COMPOSITES)}
KINDS["Pick"] = Pick

register(spaces.GraphInstance)


def kind_of(space: object) -> str | None:
    """The kind as which a space is stored. One of strings, such as MiniGrid's, becomes Text."""
    if KINDS.get(name := type(space).__name__) is type(space):
        return name
    return "Text" if isinstance(space, spaces.Space) and is_text(space) else None


def arguments(space: spaces.Space) -> dict[str, Any]:
    """What defines a space, apart from the spaces inside it."""
    match space:
        case spaces.Box():
            # An integer Box stores an infinite bound as its dtype's limit, and flags it here.
            bounded = np.stack([space.bounded_below, space.bounded_above])
            return {"low": space.low, "high": space.high, "dtype": space.dtype, "bounded": bounded}
        case Pick():
            return {"among": space.among, "n": int(space.n)}
        case spaces.Discrete():
            return {"n": int(space.n), "start": int(space.start), "dtype": space.dtype}
        case spaces.MultiDiscrete():
            return {"nvec": space.nvec, "start": space.start, "dtype": space.dtype}
        case spaces.MultiBinary():
            return {"n": space.n}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {**lengths, "charset": "".join(space.character_list)}
        case spaces.Sequence():
            return {"stack": space.stack}
    return arguments(ANY_TEXT) if is_text(space) else {}


def members(space: spaces.Space) -> dict[Any, Any]:
    """The spaces directly inside a space, in order."""
    match space:
        case spaces.Dict():
            return dict(space.spaces)
        case spaces.Tuple() | spaces.OneOf():
            return dict(enumerate(space.spaces))
        case spaces.Sequence():
            return {"feature": space.feature_space}
        case spaces.Graph():
            edge = {} if space.edge_space is None else {"edge": space.edge_space}
            return {"node": space.node_space, **edge}
    return {}


def create(kind: str, given: dict[str, Any], inner: dict[Any, Any]) -> spaces.Space:
    # Arguments are picked by name and type: a `shape` or a nested list could ask for any memory.
    match kind, given:
        case "Box", {"low": np.ndarray() as low, "high": np.ndarray() as high}:
            _check_numeric(given["dtype"], low, high)
            box = spaces.Box(low, high, low.shape, given["dtype"])
            bounded = given["bounded"].astype(bool, casting="no").reshape(2, *low.shape)
            box.bounded_below, box.bounded_above = bounded[0, ...], bounded[1, ...]
            return box
        case "Discrete", {"n": int(n), "start": int(start), "dtype": np.dtype() as dtype}:
            return spaces.Discrete(n, start=start, dtype=dtype.type)
        case "Pick", {"among": str(among), "n": int(n)}:
            return Pick(among, n)
        case "MultiDiscrete", {"nvec": np.ndarray() as nvec, "start": np.ndarray() as first}:
            _check_numeric(given["dtype"], nvec, first)
            return spaces.MultiDiscrete(nvec, given["dtype"], start=first)
        case "MultiBinary", {"n": int() | tuple() as shape}:
            if isinstance(shape, int) or all(isinstance(size, int) for size in shape):
                return spaces.MultiBinary(shape)
        case "Text", {"min_length": int(least), "max_length": int(most), "charset": str(charset)}:
            return spaces.Text(most, min_length=least, charset=charset)
        case "Dict", _:
            return spaces.Dict(list(inner.items()))  # a dict would be sorted
        case "Tuple" | "OneOf", _:
            return KINDS[kind](list(inner.values()))
        case "Sequence", {"stack": bool(stack)}:
            if not (stack and _sample_size(inner["feature"]) > 2**24):  # stacking allocates one
                return spaces.Sequence(inner["feature"], stack=stack)
        case "Graph", _:
            return spaces.Graph(inner["node"], inner.get("edge"))
    raise ValueError(f"not a valid {kind} space")


def are_alike(first: spaces.Space, second: spaces.Space) -> bool:
    """Exact equality, without looking into members; Gymnasium's is approximate."""
    if kind_of(first) != kind_of(second) or list(members(first)) != list(members(second)):
        return False
    if isinstance(first, spaces.Text) and isinstance(second, spaces.Text):
        return first == second  # the order of their characters can vary between processes
    ours, theirs = arguments(first), arguments(second)
    return all(np.array_equal(ours[name], theirs[name]) for name in ours)


def _check_numeric(dtype: object, *bounds: np.ndarray) -> None:
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
        raise ValueError("a space's dtype must be numeric")
    if any(bound.dtype.kind not in "biuf" or bound.shape != bounds[0].shape for bound in bounds):
        raise ValueError("a space's bounds must be numeric and of one shape")


def _sample_size(space: spaces.Space) -> float:
    inner = sum(_sample_size(member) for member in members(space).values())
    return inner + np.prod(space.shape or (), dtype=float)
