"""Pins what docs/api.md makes public. Run this file with Python to rewrite public_api.txt."""

import contextlib
import inspect
import pkgutil
import re
from pathlib import Path
from unittest import mock

import yaml

from rlkit.cli import COMMANDS, main
from rlkit.cli.parsing import Parser
from rlkit.distributed.collector import WorkersResult
from rlkit.experiment.config import OPTIONS
from rlkit.experiment.preset import variants
from rlkit.policy import algorithms
from rlkit.reporting.figures import FIGURES
from rlkit.reporting.tables import TABLES
from rlkit.sweeping.criteria import CRITERIA
from rlkit.sweeping.experiment import FILE_KEYS
from rlkit.trainer.logging.record import EvaluationResult, Result

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "test" / "public_api.txt"
ONLY_RETURNED = ("CollectStats", "EnvReport", "Episode", "Finding", "Fragment", "Outcome", "Report")
ONLY_RETURNED += ("Learner", "RolloutLearner")


def public_objects():
    for path in re.findall(r"(?m)^::: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8")):
        found = pkgutil.resolve_name(path)
        if inspect.ismodule(found):
            yield from ((f"{path}.{name}", getattr(found, name)) for name in sorted(found.__all__))
        else:
            yield path, found


def hidden_names():
    """The pattern of the members that the API reference leaves out."""
    plugins = yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))["plugins"]
    filters = plugins[-1]["mkdocstrings"]["handlers"]["python"]["options"]["filters"]
    return re.compile("|".join(each.removeprefix("!") for each in filters))


def signature(function):
    """Names, kinds and defaults. Annotations print differently from one Python to the next."""
    bare = [
        each.replace(annotation=each.empty, default=default(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def default(value):
    plain = isinstance(value, int | float | str | tuple | None)
    return value if plain or value is inspect.Parameter.empty else ...


def members(cls, public):
    """Those that it has from rlkit's own classes, unless a public base lists them."""
    listed = {base for each in cls.__mro__[1:] if each in public for base in each.__mro__}
    own = [b for b in cls.__mro__ if b not in listed and b.__module__.startswith("rlkit")]
    return {name for base in own for name in (*inspect.get_annotations(base), *vars(base))}


def flags_of(command):
    """Without those that an algorithm's hyperparameters add, which are pinned with its class."""
    with mock.patch.object(Parser, "read", autospec=True, side_effect=SystemExit) as read:
        with contextlib.suppress(SystemExit):
            main([command])
        (parser,), _ = read.call_args
    return {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}


def describe():
    objects, hidden = dict(public_objects()), hidden_names()
    classes = [each for each in objects.values() if inspect.isclass(each)]
    for path, value in objects.items():
        if not inspect.isclass(value):
            yield path + (signature(value) if callable(value) else "")
            continue
        base = next(b for b in value.__mro__[1:] if b in classes or "rlkit" not in b.__module__)
        yield f"class {path}({base.__name__})"
        own = members(value, classes)
        if "__init__" in own and value.__name__ not in ONLY_RETURNED:
            yield f"  __init__{signature(value.__init__)}"
        declared = getattr(value, "hyperparameters", {})
        for name in sorted(own - declared.keys()):
            if not hidden.search(name):
                member = getattr(value, name, None)
                yield f"  {name}{signature(member) if inspect.isroutine(member) else ''}"
        if declared:
            yield f"  hyperparameters: {' '.join(sorted(declared))}"
    # Other tests register algorithms of their own.
    built_in = [name for name, cls in algorithms().items() if cls in classes]
    yield from (f"algorithm {name}" for name in sorted({*built_in, *variants()}))
    yield from (f"keyword {name}" for name in sorted(OPTIONS))
    yield from (f"command {name}" for name in sorted(COMMANDS))
    flags = {command: flags_of(command) for command in sorted(COMMANDS)}
    for flag in sorted(set().union(*flags.values())):
        yield f"flag {flag}: {' '.join(command for command in flags if flag in flags[command])}"
    for title, names in {
        "experiment keys": (*FILE_KEYS, "search"),
        "experiment criteria": CRITERIA,
        "record keys": Result.__annotations__,
        "record keys under evaluation": EvaluationResult.__annotations__,
        "record keys under workers": WorkersResult.__annotations__,
        "report figures": FIGURES,
        "report tables": TABLES,
    }.items():
        yield f"{title}: {' '.join(sorted(names))}"


def test_public_names_and_signatures_are_the_pinned_ones():
    advice = "If the change is meant, run `python test/test_public_api.py` and commit the result."
    assert list(describe()) == PINNED.read_text("utf-8").splitlines(), advice


def test_a_signature_shows_what_a_caller_depends_on():
    def function(self, a: int, /, b=(1, 2), *, c=print, **rest) -> None: ...

    assert signature(function) == "(a, /, b=(1, 2), *, c=..., **rest)"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in describe()), "utf-8")
