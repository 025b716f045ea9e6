"""Results as Markdown tables. Each function takes one results file, and gives "" if it is empty."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

from doc_tables import markdown
from timing.ratios import against, rate, ratio
from timing.results import Figures
from timing.tasks import SEEDS, TASKS
from timing.workloads import (
    FASTEST,
    FRAME_BYTES,
    LIMITS,
    NAMES,
    ON_TWO,
    PEERS,
    PLAIN,
    RESIZED,
    RESIZED_ROWS,
    RICH,
    ROWS,
    SIZES,
    TENSOR,
    VARIANTS,
    Workload,
)

Results = dict[str, Any]
HEADLINE = ("ppo-1", "ppo-8", "dqn", "sac-64", "sac-256", "ppo-atari")
_LIBRARIES = (*PEERS, "rltools")
_APART = "† The two were timed in different runs, not in turns."


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]], *notes: str) -> str:
    if not (rows := list(rows)):
        return ""
    text = markdown(header, rows)
    notes = (*[_APART] * ("†" in text), *notes)
    return "\n\n".join(filter(None, [text, "\n".join(f"- {note}" for note in notes)]))


def _timed(results: Results, rows: Iterable[str]) -> list[tuple[str, Figures]]:
    return [(row, results[row]["entrants"]) for row in rows if row in results]


def _machines(results: Results) -> list[str]:
    text = "{cpu} ({0}), {cores} cores, {memory_gib} GiB, {system}, Python {python}."
    machines = (saved["machine"] for saved in results.values())
    return list(dict.fromkeys(text.format(", ".join(m["vectors"]), **m) for m in machines))


def _versions(timed: list[tuple[str, Figures]]) -> str:
    entrants = (each for _, figures in timed for each in figures.values())
    found = {" ".join(pair) for each in entrants for pair in each["versions"].items()}
    return ", ".join(sorted(found)) + "."


def _speed(workload: Workload, figures: Figures, entrant: str) -> str:
    if entrant not in figures:
        return ""
    speed = rate(figures, entrant)
    if workload.startup:
        return f"{1 / speed:.1f} s"
    return f"{speed:,.0f}" if workload.chunk else f"{1e6 / speed:,.1f} µs"


def _ratios(workload: Workload, figures: Figures, entrant: str) -> list[str]:
    sb3, fastest = (against(workload, figures, name, entrant) for name in ("sb3", FASTEST))
    other = "envs" if workload.kind == "collect" else "rltools"
    got = ratio(figures, entrant, other)
    return [str(sb3 or ""), str(fastest or ""), f"{NAMES[other]}: {got}" if got else ""]


def workloads(results: Results) -> str:
    timed, lines = _timed(results, ROWS), []
    for row, figures in timed:
        workload = ROWS[row]
        for entrant in ("rlkit", *(variant for variant in VARIANTS if variant in figures)):
            lines.append(
                [
                    f"`{row}`" + (f", {NAMES[entrant]}" if entrant in VARIANTS else ""),
                    *(_speed(workload, figures, name) for name in (entrant, *_LIBRARIES)),
                    *_ratios(workload, figures, entrant),
                ]
            )
    blank = [""] * (len(_LIBRARIES) + 3)
    lines += [[f"`{row}`", "not measured", *blank] for row in ROWS if timed and row not in results]
    entries = [(row, *entry) for row, figures in timed for entry in figures.items()]
    ratios = ["× SB3", "× fastest of the three", "× others"]
    return _table(
        ["Workload", "rlkit", *(NAMES[name] for name in _LIBRARIES), *ratios],
        lines,
        *_machines(results),
        _versions(timed),
        *(
            f"`{row}`, {NAMES[name]}: {each['note']}."
            for row, name, each in entries
            if each["note"] and not name.endswith(ON_TWO)
        ),
    )


def headline(results: Results) -> str:
    lines = []
    for row, figures in _timed(results, HEADLINE):
        workload = ROWS[row]
        found = [against(workload, figures, name) for name in ("sb3", FASTEST)]
        lines.append(
            [
                workload.summary,
                _speed(workload, figures, "rlkit"),
                *(f"{got.middle:.3g}" if got else "" for got in found),
            ]
        )
    header = ["Workload", "Env steps/s", "× SB3", "× fastest of SB3, SBX and Tianshou"]
    return _table(header, lines)


def tensor_headline(results: Results) -> str:
    lines = [
        [TENSOR[row].summary, _speed(TENSOR[row], figures, "rlkit"), f"{got.middle:.3g}"]
        for row, figures in _timed(results, TENSOR)
        if not TENSOR[row].startup and (got := ratio(figures, "rlkit", "rejax"))
    ]
    return _table(["Workload", "Env steps/s", "× rejax"], lines)


def tensor(results: Results) -> str:
    timed, lines = _timed(results, TENSOR), []
    for row, figures in timed:
        peer, share = TENSOR[row].others[0], ratio(figures, "rlkit", "peak")
        line = [f"`{row}`", NAMES[peer]]
        for cores in ("", ON_TWO):
            line += [_speed(TENSOR[row], figures, name + cores) for name in ("rlkit", peer)]
            line.append(str(ratio(figures, f"rlkit{cores}", peer + cores) or ""))
        lines.append([*line, f"{share.middle:.0%}" if share else ""])
    speeds = ["rlkit", "Peer", "Ratio", "rlkit, two cores", "Peer, two cores", "Ratio"]
    return _table(["Workload", "Beside", *speeds, "Share of the limit"], lines, _versions(timed))


def cores(results: Results) -> str:
    names = ("rlkit", "rlkit:2", "sb3", "sb3:2")
    pairs = {
        "rlkit, two over one": ("rlkit:2", "rlkit"),
        "× SB3, one core each": ("rlkit", "sb3"),
        "× SB3, two each": ("rlkit:2", "sb3:2"),
    }
    lines = [
        [
            f"`{row}`",
            *(_speed(ROWS[row], figures, name) for name in names),
            *(ratio(figures, *pair) for pair in pairs.values()),
        ]
        for row, figures in _timed(results, ROWS)
        if figures.keys() >= set(names)
    ]
    return _table(["Workload", "rlkit, one", "rlkit, two", "SB3, one", "SB3, two", *pairs], lines)


def rich(results: Results) -> str:
    lines = [
        [
            f"`{row}`",
            *(f"{1e6 / rate(figures, entrant):.1f}" for entrant in (PLAIN, "rlkit")),
            ratio(figures, PLAIN, "rlkit"),
        ]
        for row, figures in _timed(results, RICH)
        if figures.keys() >= {PLAIN, "rlkit"}
    ]
    return _table(["Workload", "Plain step, µs", "Rich step, µs", "Time, rich over plain"], lines)


def limits(results: Results) -> str:
    lines = []
    for row, figures in _timed(results, ROWS):
        if figures.keys() >= {"rlkit", *LIMITS}:
            step, *parts = (1e6 / rate(figures, name) for name in ("rlkit", *LIMITS))
            times = (f"{time:,.1f}" for time in (step, *parts))
            lines.append([f"`{row}`", *times, f"{sum(parts) / step:.0%}"])
    return _table(["Workload", "Step, µs", "Env alone", "Arithmetic", "Share of the limit"], lines)


def sizes(results: Results) -> str:
    def cell(row: str, size: str) -> str:
        names = (f"{row}/{SIZES[0]}", f"{row}/{size}")
        base, got = (ratio(results.get(n, {}).get("entrants", {}), "rlkit", "sb3") for n in names)
        if not (base and got) or size == SIZES[0]:
            return str(got or "")
        return f"{got}, {got.middle / base.middle - 1:+.0%}"

    if not results.keys() & RESIZED:
        return ""
    lines = [[s.replace("-", " "), *(cell(row, s) for row in RESIZED_ROWS)] for s in SIZES]
    header = ["× SB3", *(f"`{row}`" for row in RESIZED_ROWS)]
    return _table(header, lines)


def updates(results: Results) -> str:
    lines = []
    for name, figures in _timed(results, sorted(results)):
        facts = figures["captured"]
        eager = f" (eager: {', '.join(facts['eager_steps'])})" if facts["eager_steps"] else ""
        lines.append(
            [
                f"`{name}`",
                facts["env"],
                "-".join(map(str, facts["hidden"])),
                facts["batch_size"] or "rollout",
                f"{1e6 / rate(figures, 'captured'):,.0f}{eager}",
                f"{1e6 / rate(figures, 'eager'):,.0f}",
                ratio(figures, "captured", "eager"),
            ]
        )
    header = ["Algorithm", "Preset", "Hidden", "Batch", "Captured, µs", "Eager, µs", "Ratio"]
    return _table(header, lines)


def compiling(results: Results) -> str:
    cases = [
        ("ppo", "PPO: compiled, and eager", "compiled", "eager"),
        ("sac", "SAC: compiled, and eager", "compiled", "eager"),
        ("ppo", "PPO: with rlkit's Adam, and with PyTorch's", "rlkit-adam", "compiled"),
        ("sac", "SAC: with rlkit's Adam, and with PyTorch's", "rlkit-adam", "compiled"),
        ("no-rule", "PPO: as it is, and with an operation that has no rule", "without", "with"),
    ]
    lines = [
        [text, *(f"{1e6 / rate(figures, name):,.0f}" for name in pair), ratio(figures, *pair)]
        for row, text, *pair in cases
        for _, figures in _timed(results, [row])
    ]
    return _table(["Update", "First, µs", "Second, µs", "Time, second over first"], lines)


def solve(results: Results) -> str:
    lines = []
    for env, figures in _timed(results, TASKS):
        task, cpu = TASKS[env], {}
        for entrant in (name for name in reversed(task.entrants) if name in figures):
            runs = figures[entrant]["runs"]
            times = [run["cpu_seconds"] for run in runs]
            cpu[entrant] = median(times)
            solved = sum(run["solved"] for run in runs)
            lines.append(
                [
                    f"{env} to {task.threshold:g}, {task.algorithm.upper()}",
                    NAMES[entrant],
                    f"{solved} of {len(runs)}" + " run" * (len(runs) < SEEDS),
                    f"{median(run['steps'] for run in runs):,.0f}",
                    f"{cpu[entrant]:.1f} ({min(times):.1f}–{max(times):.1f})",
                    f"{cpu['sb3'] / cpu[entrant]:.1f}" if "sb3" in cpu and entrant != "sb3" else "",
                    f"{median(run['seconds'] for run in runs):.1f}",
                    median(run["load"] for run in runs),
                ]
            )
    header = ["Task", "Library", "Seeds solved", "Env steps", "CPU, s", "× SB3", "Wall, s", "Load"]
    return _table(header, lines, *_machines(results))


def growth(results: Results) -> str:
    lines = [
        [
            row,
            " → ".join(f"{each['size']:,}" for each in figures.values()),
            " → ".join(f"{1e6 / rate(figures, name):.1f}" for name in figures),
            ratio(figures, "small", "large"),
        ]
        for row, figures in _timed(results, results)
    ]
    return _table(["What grows", "Size", "Step, µs", "Time, large over small"], lines)


def memory(results: Results) -> str:
    def frames(size: float) -> str:
        return f"{size / FRAME_BYTES:.3f}"

    lines = [
        [row, name, f"{each['bytes']:,.0f}", "" if row == "CartPole" else frames(each["bytes"])]
        for row, figures in _timed(results, results)
        for name, each in figures.items()
    ]
    return _table(["Env", "Buffer", "Bytes per transition", "Frames"], lines)


def long_run(results: Results) -> str:
    if not results:
        return ""
    ((_, figures),) = _timed(results, results)
    tenths = figures["rlkit"]["tenths"]
    lines = [
        ["Resident, MiB", *(f"{each['resident'] / 2**20:.1f}" for each in tenths)],
        ["CPU per step, µs", *(f"{each['cpu_per_step'] * 1e6:.1f}" for each in tenths)],
        ["Load", *(each["load"] for each in tenths)],
    ]
    return _table(["Env steps", *(f"{each['steps'] / 1e6:g}M" for each in tenths)], lines)
