"""Tests the CUDA path, and times it beside eager PyTorch and the CPU, in under ten minutes.

make check-gpu
make check-gpu ARGS="--device cpu"    # the same steps with no GPU: the tests use a stand-in
"""

import subprocess
import sys
import time
from functools import partial

import torch
from torch import nn

import rlkit
from command_line import make_parser
from doc_tables import markdown, table_row
from files import ROOT

SECONDS_FOR_TESTS = 240
SECONDS_FOR_TIMINGS = 300
WIDE = {"hidden": (256, 256), "batch_size": 256, "learning_starts": 256, "iteration_steps": 64}
MANY = {"num_envs": 1024, "rollout_steps": 16, "batch_size": 4096, "epochs": 2}


def rate(work, seconds, device):
    """How much `work` gets done in a second, once it has been traced and checked."""
    for _ in range(5):
        work()
    done, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        done += work()
        torch.get_device_module(device).synchronize()
    return done / (time.perf_counter() - start)


def training(algorithm, env, settings, device, capture, seconds):
    """Env steps a second, and how the gradient step ran."""
    quiet = {"seed": 0, "eval_every": None, "progress": False, "lr": 3e-4, "schedule_steps": 10**7}
    options = {"device": device, "capture": capture, **quiet, **settings}
    with rlkit.train(algorithm, env, 0, **options) as trainer:

        def iterate():
            before = trainer.steps
            trainer.step()
            return trainer.steps - before

        return rate(iterate, seconds, device), trainer.policy.capture_report()["gradient_step"]


def compiled_update(device, capture, seconds):
    """Updates a second of a plain PyTorch function, and how it ran."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()).to(device)
    optimizer, x = torch.optim.AdamW(net.parameters()), torch.randn(64, 17).to(device)

    def update(x):
        optimizer.zero_grad()
        (net(x) - 0.5).square().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        return 1

    step = rlkit.compile(update) if capture else update
    return rate(partial(step, x), seconds, device), step.report() if capture else "eager"


WORKLOADS = {
    "ppo": partial(training, "ppo", "CartPole-v1", {"rollout_steps": 32, "epochs": 4}),
    "dqn": partial(training, "dqn", "CartPole-v1", {"learning_starts": 64, "iteration_steps": 256}),
    "sac-256": partial(training, "sac", "Pendulum-v1", WIDE),
    "ppo-tensor": partial(training, "ppo", "tensor:CartPole-v1", MANY),
    "compile": compiled_update,
}


def run_tests(device):
    """Whether they pass. Each test of test/devices has a case for CUDA and one for a stand-in."""
    chosen = "not cuda" if device == "cpu" else "cuda"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "test/devices", "-k", chosen]
    try:
        return not subprocess.run(command, cwd=ROOT, timeout=SECONDS_FOR_TESTS).returncode
    except subprocess.TimeoutExpired:
        print(f"The tests did not end within {SECONDS_FOR_TESTS} s.")
        return False


def run_timings(device, names, seconds):
    """Print a table. Returns what went wrong."""
    faults, deadline = [], time.monotonic() + SECONDS_FOR_TIMINGS
    head = ["Steps a second", device, f"{device}, eager", "cpu", f"On {device} the step is"]
    print(markdown(head))
    for name in names:
        if time.monotonic() > deadline:
            faults.append(f"no time was left for {name}")
            continue
        ways = (device, True), (device, False), ("cpu", True)
        results = {way: WORKLOADS[name](*way, seconds) for way in dict.fromkeys(ways)}
        how = results[device, True][1]
        rates = [f"{results[way][0]:,.0f}" for way in ways]
        print(table_row([name, *rates, how]), flush=True)
        if how.startswith("eager"):
            faults.append(f"{name} ran eagerly")
    return faults


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=4.0, help="for each timing")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--no-tests", action="store_true", help="only time")
    args = parser.parse_args(arguments)
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"There is no GPU here that PyTorch {torch.__version__} can use, so nothing was tested "
            'or timed. To try this check without one, add ARGS="--device cpu".'
        )
    where = "the CPU, in place of a GPU" if args.device == "cpu" else torch.cuda.get_device_name()
    print(f"rlkit {rlkit.__version__}, PyTorch {torch.__version__}, on {where}", flush=True)
    faults = [] if args.no_tests or run_tests(args.device) else ["tests failed"]
    faults += run_timings(args.device, args.only, args.seconds)
    if faults:
        sys.exit(f"FAILED on {where}: {'; '.join(faults)}.")
    print(f"Passed on {where}.")


if __name__ == "__main__":
    main()
