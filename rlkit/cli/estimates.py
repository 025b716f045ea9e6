"""`rlkit estimate`."""

from rlkit import offline
from rlkit.checks import parse_sizes
from rlkit.cli import flags
from rlkit.cli.parsing import Parser
from rlkit.experiment.options import whole, words
from rlkit.trainer.finding import find
from rlkit.trainer.saved_policy import policy_slots


def estimate(arguments: list[str]) -> None:
    purpose = "Estimate a saved policy's mean return from logs alone."
    parser = Parser("estimate RUN DATASET...", purpose, arguments)
    flags.add_run(parser, env=False)
    parser.add_argument("dataset", nargs="+", help="files, folders or globs, in any known format")
    doc = "of fqe,wis,dr,is; by default those of the first three that the logs support"
    parser.add_flag("estimators", words, doc)
    parser.add_flag("gamma", float, "the discount (default: 1, as in evaluation)")
    parser.add_flag("horizon", whole, "the time limit; by default the run's, or else the logs'")
    parser.add_flag("confidence", float, "of the intervals (default: 0.9)")
    parser.add_flag("min_effective", float, "the least effective sample size (default: 10)")
    parser.add_flag("fit_steps", whole, "gradient steps of fitted Q evaluation")
    parser.add_flag("fit_hidden", parse_sizes, "the sizes of its hidden layers, such as 256,256")
    parser.add_flag("seed", whole, "for resamples, networks and sampled actions (default: 0)")
    flags.add_switches(
        parser,
        deterministic="by default as the run evaluates; --no-deterministic samples actions",
        raw="--no-raw says that the observations have been through the run's wrappers",
    )
    flags.add_options(parser, ("scaled_actions", "device", "capture"))
    values = parser.read()
    found = find(values.pop("run"))
    values = flags.with_objects(parser, values, policy_slots(found.meta()))
    print(offline.estimate(found, **values).summary())
