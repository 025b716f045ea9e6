"""`rlkit record` and `rlkit inspect`."""

from rlkit import offline
from rlkit.cli import flags
from rlkit.cli.parsing import ENV_HELP, Parser, UsageError
from rlkit.env import make_envs
from rlkit.experiment import loading
from rlkit.experiment.env_ids import ONLY_ON_WORKERS
from rlkit.experiment.options import whole
from rlkit.naming import resolve_env
from rlkit.offline.writing import WRITERS, prepare

_OF_THE_RUN = ("env_kwargs", "wrappers", "horizon", "device", "capture")
_OWN = ("episodes", "steps", "format", "seed", "deterministic", "num_envs", "overwrite")


def record(arguments: list[str]) -> None:
    purpose = "Play a saved policy in the env of its run, and keep its episodes."
    parser = Parser("record RUN DATASET (--episodes X | --steps X)", purpose, arguments)
    flags.add_run(parser)
    parser.add_argument("path", metavar="DATASET", help="such as a.rlkit, a.jsonl or Minari's a-v0")
    parser.add_argument("--format", choices=WRITERS, help="by default as the name says")
    parser.add_flag("episodes", whole, "record so many whole episodes")
    parser.add_flag("steps", whole, "record so many steps")
    parser.add_flag("seed", whole, "for the envs and the policy's noise (default: 0)")
    parser.add_flag("num_envs", whole, "play in so many envs at once")
    best = "take the best action (default); --no-deterministic samples one"
    flags.add_switches(parser, deterministic=best, overwrite="replace a dataset of that name")
    flags.add_options(parser, _OF_THE_RUN)
    values = parser.read()
    if ("episodes" in values) == ("steps" in values):
        raise UsageError("Give either --episodes or --steps.")
    path, own = values.pop("path"), {name: values.pop(name) for name in _OWN if name in values}
    values[ONLY_ON_WORKERS] = False  # it records in this process
    policy, run = loading.for_evaluation(**flags.to_evaluate(parser, values))
    inherited = {name: getattr(run, name) for name in ("horizon", "preprocess_fn", "clip_rewards")}
    dataset = offline.record(policy, run.env, path, **inherited, **run.env_options, **own)
    print(f"Wrote {path}.\n{dataset.summary()}")


def inspect(arguments: list[str]) -> None:
    purpose = "Read and check a dataset, and show its spaces, counts and returns."
    parser = Parser("inspect DATASET...", purpose, arguments)
    parser.add_argument("dataset", nargs="+", help="files, folders or globs, in any known format")
    parser.add_argument("--env", help=f"check against the spaces of {ENV_HELP}")
    parser.add_argument("--write", metavar="DATASET", help="convert it: write what was read")
    parser.add_argument("--policy-id", metavar="NAME", help="read one policy of many agents' data")
    parser.add_argument("--encoding", metavar="NAME", help="of CSV and JSON, if not UTF-8")
    parser.add_argument("--decimal", metavar="MARK", help="for CSV: . or ,")
    doc = "for tables: a field's columns, as in obs=x,speed or obs=0,1; `step=` says there is none"
    parser.add_argument("--column", action="append", metavar="FIELD=NAMES", help=doc)
    parser.add_flag("time_limit", whole, "episodes are truncated at this length")
    parser.add_flag("max_bytes", whole, "the most memory that the data may take")
    flags.add_switches(
        parser,
        scaled_actions="the actions are a policy's own, to be mapped to the space of --env",
        clip_actions="the env clipped the actions that lie outside its Box",
        newest_first="the rows run backwards in time",
        overwrite="let --write replace a dataset",
    )
    values = parser.read()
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


def _field_and_names(text: str) -> tuple[str, list[str] | str | None]:
    field, equals, names = text.partition("=")
    if not equals:
        raise UsageError(f"--column takes FIELD=NAMES, such as obs=x,speed, not {text!r}.")
    return field, names.split(",") if "," in names else names or None
