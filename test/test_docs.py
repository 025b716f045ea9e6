"""Runs the examples of README.md and docs/, each page in a process and a folder of its own."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:\$ )?(?:\S*python3? -m |\S*/)?rlkit (.*)")

RUN_PYTHON = """
import json, sys, types

page, blocks = json.loads(sys.argv.pop())
runner, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
for line, code in blocks:
    # The padding makes a traceback point at the line of the page.
    exec(compile("\\n" * line + code, page, "exec"), vars(sys.modules["__main__"]))
"""

RUN_COMMANDS = """
import json, os, sys
from rlkit.cli import main

for words in json.loads(sys.argv.pop()):
    print("$ rlkit", *words, flush=True)
    if words[0] in ("resume", "eval", "export") and not os.path.exists(words[1]):
        if words[1] != "--help":  # the page takes a run for granted
            main(["train", "ppo", "CartPole-v1", "--steps", "64", "--run-dir", words[1]])
    try:
        status = main(words)
    except SystemExit as stop:
        status = stop.code
    if status:
        sys.exit(status)
"""

# The module that the docs' command lines suppose the reader to have.
MY_ENVS = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv

gymnasium.register("Reach-v0", lambda arms=1: PendulumEnv(), max_episode_steps=20)

def make_env():
    return gymnasium.wrappers.TimeLimit(CartPoleEnv(), 20)
"""


def blocks(text, *languages):
    """The code of each fenced block, with the number of lines before it."""
    return [
        (text.count("\n", 0, match.start(3)), re.sub(f"(?m)^{match[1]}", "", match[3]))
        for match in FENCE.finditer(text)
        if match[2] in languages
    ]


def commands(text):
    """The arguments of each `rlkit` line of the shell blocks."""
    shell = "".join(code for _, code in blocks(text, "sh", "bash", "console"))
    lines = shell.replace("\\\n", " ").splitlines()
    matches = (COMMAND.match(line.strip()) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]


def shortened(words):
    """The last of two flags wins, and the page's own value is still parsed."""
    if words[0] in ("sweep", "tune"):
        few = ["--candidates", "1"] if words[0] == "tune" else []
        return [*words, *few, "--seeds", "1", "--steps", "64", "--no-capture", "--eval-horizon=20"]
    if words[0] not in ("train", "resume"):
        return words
    return [*words, "--steps", "64" if words[0] == "train" else "128", "--eval-horizon", "20"]


def run(script, argument, folder):
    variables = {"PYTHONPATH": str(ROOT), "ORT_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
    return subprocess.run(
        [sys.executable, "-c", script, json.dumps(argument)],
        cwd=folder,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )


def pages_with(find):
    return [pytest.param(page, id=page.name) for page in PAGES if find(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", pages_with(lambda text: blocks(text, "python")))
def test_python_examples_run(page, tmp_path):
    done = run(RUN_PYTHON, [str(page), blocks(page.read_text("utf-8"), "python")], tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("page", pages_with(commands))
def test_command_lines_run(page, tmp_path):
    (tmp_path / "my_envs.py").write_text(MY_ENVS)
    for match in FENCE.finditer(page.read_text("utf-8")):
        if title := re.match(r' *```\w+ title="([\w.]+)"', match[0]):  # a file that commands read
            (tmp_path / title[1]).write_text(match[3], "utf-8")
    done = run(RUN_COMMANDS, list(map(shortened, commands(page.read_text("utf-8")))), tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = FENCE.sub("", page.read_text("utf-8"))
    links = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", re.sub(r"`[^`\n]*`", "", prose))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_blocks_share_a_namespace_and_a_failure_names_its_line(tmp_path):
    text = "Text\n```python\nx = 0\n```\n- item\n  ```python\n  1 / x\n  ```\n"
    done = run(RUN_PYTHON, ["page.md", blocks(text, "python")], tmp_path)
    assert done.returncode == 1
    assert '"page.md", line 7' in done.stdout and "ZeroDivisionError" in done.stdout


def test_commands_are_found_however_they_are_written():
    text = "```sh\nmake demo\n.venv/bin/rlkit list  # all\npython -m rlkit eval \\\n  'a b'\n```\n"
    assert commands(text) == [["list"], ["eval", "a b"]]
