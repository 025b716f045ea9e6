"""`rlkit list` and `rlkit check-env`."""

from rlkit.cli.parsing import Parser
from rlkit.naming import resolve_env


def list_algorithms(arguments: list[str]) -> None:
    from rlkit.experiment.preset import named_tables, variants
    from rlkit.experiment.training import find_algorithm
    from rlkit.policy import algorithms

    Parser("list", "Show the algorithms, and the envs with presets.", arguments).read()
    summaries = {name: file["summary"] for name, file in variants().items()}
    for name, cls in algorithms().items():
        summaries[name] = (cls.__doc__ or cls.__name__).strip().splitlines()[0]
    for name, summary in sorted(summaries.items()):
        print(f"{name:<10} {summary}")
        if tables := named_tables(find_algorithm(name), name):
            print(f"{'':<10} presets: {', '.join(tables)}")


def check_env(arguments: list[str]) -> int:
    parser = Parser("check-env ENV", "Step an env at random and report its faults.", arguments)
    parser.add_argument("env", help="an id, module:Env-v0, module:function or module:Class")
    parser.add_argument("--steps", type=int, metavar="X", help="how many to take (default: 1000)")
    parser.add_argument("--seed", type=int, metavar="X", help="for env and actions (default: 0)")
    values = parser.read()

    from rlkit.testing import check_env as check

    report = check(resolve_env(values.pop("env")), **values)
    print(report)
    return 0 if report.ok else 1
