"""`rlkit record` and `rlkit inspect`."""

from typing import Any

from rlkit import offline
from rlkit.cli import flags
from rlkit.cli.parsing import Parser, UsageError, add_flag, import_modules
from rlkit.env import make_envs
from rlkit.experiment import loading, options
from rlkit.naming import resolve_env
from rlkit.offline.writing import WRITERS, prepare
from rlkit.trainer.finding import find

_OF_THE_RUN = ("env_kwargs", "wrappers", "horizon", "device", "capture")
_OWN = ("episodes", "steps", "format", "seed", "deterministic", "num_envs", "overwrite")


def record(arguments: list[str]) -> int:
    modules = import_modules(arguments)
    purpose = "Play a saved policy in the env of its run, and keep its episodes."
    parser = flags.parser_of_saved("record", purpose, "DATASET (--episodes X | --steps X)")
    parser.add_argument(
        "dataset", metavar="DATASET", help="such as a.rlkit, a.jsonl or, for Minari, a-v0"
    )
    parser.add_argument("--format", choices=WRITERS, help="by default as the name says")
    add_flag(parser, "episodes", options.whole, "record so many whole episodes")
    add_flag(parser, "steps", options.whole, "record so many steps")
    add_flag(parser, "seed", options.whole, "for the envs and the policy's noise (default: 0)")
    add_flag(parser, "num_envs", options.whole, "play in so many envs at once")
    for name, doc in (
        ("deterministic", "take the best action (default); --no-deterministic samples one"),
        ("overwrite", "replace a dataset of that name"),
    ):
        add_flag(parser, name, options.boolean, doc, is_switch=True)
    flags.add_options(parser, _OF_THE_RUN)
    values = parser.read(arguments)
    if ("episodes" in values) == ("steps" in values):
        raise UsageError("Give either --episodes or --steps.")
    found, path = find(values.pop("run")), values.pop("dataset")
    own = {name: values.pop(name) for name in _OWN if name in values}
    values = flags.with_objects(values, modules, loading.slots(found, to_evaluate=True))
    policy, run = loading.for_evaluation(found, **values)
    inherited = {name: getattr(run, name) for name in ("horizon", "preprocess_fn", "clip_rewards")}
    dataset = offline.record(policy, run.env, path, **inherited, **run.env_options, **own)
    print(f"Wrote {path}.\n{dataset.summary()}")
    return 0


def inspect(arguments: list[str]) -> int:
    import_modules(arguments)
    parser = Parser("inspect", "Read and check a dataset, and show its spaces, counts and returns.")
    parser.usage = "rlkit inspect DATASET... [options]"
    parser.add_argument("dataset", nargs="+", help="files, folders or globs, in any known format")
    parser.add_argument("--env", help=f"check against the spaces of {flags.ENV_HELP}")
    parser.add_argument(
        "--write", metavar="DATASET", help="also write what was read, to convert it"
    )
    parser.add_argument(
        "--policy-id", metavar="NAME", help="read one policy of multi-agent batches"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of CSV and JSON, if not UTF-8")
    parser.add_argument("--decimal", metavar="MARK", help="for CSV: . or ,")
    parser.add_argument(
        "--column",
        action="append",
        metavar="FIELD=NAMES",
        help="for CSV: a field's columns, as in obs=x,speed or obs=0,1; `step=` says there is none",
    )
    add_flag(parser, "time_limit", options.whole, "episodes are truncated at this length")
    add_flag(parser, "max_bytes", options.whole, "the most memory that the data may take")
    doc = "the actions are a policy's own, to be mapped to the space of --env"
    add_flag(parser, "scaled_actions", options.boolean, doc, is_switch=True)
    for name, doc in (
        ("clip_actions", "the env clipped the actions that lie outside its Box"),
        ("newest_first", "the rows run backwards in time"),
    ):
        add_flag(parser, name, options.boolean, doc, is_switch=True)
    add_flag(parser, "overwrite", options.boolean, "let --write replace a dataset", is_switch=True)
    values = parser.read(arguments)
    target, overwrite = values.pop("write", None), values.pop("overwrite", False)
    if target is not None:
        prepare(target, None, overwrite)
    elif overwrite:
        raise UsageError("--overwrite has no effect without --write.")
    if "column" in values:
        values["columns"] = dict(map(_field_and_names, values.pop("column")))
    if "env" in values:
        with make_envs(resolve_env(values.pop("env"))) as envs:
            values["observation_space"] = envs.single_observation_space
            values["action_space"] = envs.single_action_space
    dataset = offline.read_dataset(values.pop("dataset"), **values)
    print(dataset.summary())
    if target is not None:
        offline.write_dataset(dataset, target, overwrite=overwrite)
        print(f"Wrote {target}.")
    return 0


def _field_and_names(text: str) -> tuple[str, Any]:
    field, equals, names = text.partition("=")
    if not equals:
        raise UsageError(f"--column takes FIELD=NAMES, such as obs=x,speed, not {text!r}.")
    return field, names.split(",") if "," in names else names or None
