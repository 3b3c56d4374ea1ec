"""`scripts/results` runs the commands of the results page."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from helpers import ROOT
from qcfuse.cli import app

BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "results.md").read_text(), re.DOTALL)
COMMANDS = [line for block in BLOCKS for line in block.splitlines() if "qcfuse " in line]


@pytest.mark.parametrize("line", COMMANDS)
def test_each_command_on_the_page_is_one_line_with_options_that_exist(line):
    command, words = (
        typer.main.get_command(app),
        shlex.split(re.fullmatch(r"(?:\w+=\S+ )*qcfuse (.*)", line)[1]),
    )
    while hasattr(command, "get_command"):
        command = command.get_command(None, words.pop(0))
    assert {word for word in words if word.startswith("--")} <= {o for p in command.params for o in p.opts}


def test_the_script_goes_on_past_a_failure_and_does_not_repeat_what_has_run(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "```sh\nqcfuse store info --store $DATA\nA=1 qcfuse --help\n```\n"
    )
    environment = {**os.environ, "PAGE": str(page), "QCFUSE": str(Path(sys.executable).with_name("qcfuse"))}
    script = [ROOT / "scripts" / "results", tmp_path, tmp_path / "out"]
    first, second = (
        subprocess.run(script, env=environment, capture_output=True, text=True) for _ in range(2)
    )
    assert (first.returncode, str(tmp_path) in first.stderr, "Usage" in first.stdout) == (1, True, True)
    assert (second.returncode, "Usage" in second.stdout) == (1, False)
    (log,) = (tmp_path / "out").glob("*.txt")
    assert "Usage" in log.read_text()
