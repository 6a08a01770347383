"""Runs printed commands as a user would paste them."""

import os
import subprocess

from typer.testing import CliRunner

from moeval.cli.app import app


def words_of(command):
    """What a real shell hands to `moeval`."""
    script = f"moeval() {{ printf '%s\\0' \"$@\"; }}\n{command}"
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    return os.fsdecode(printed).split("\0")[:-1]


def paste(command):
    """In this process, which has imported torch already."""
    outcome = CliRunner().invoke(app, words_of(command), catch_exceptions=False)
    return outcome.exit_code, outcome.stdout


def printed_in(output):
    lines = output.splitlines()
    start = next((n for n, line in enumerate(lines) if line in ("next:", "To reproduce:")), len(lines))
    return [line.strip() for line in lines[start + 1 :] if line.startswith("  ")]


def follow(typed):
    """The status and output of `typed`, of each command that it prints, and of each that those print."""
    outcomes, waiting = {}, [typed]
    while waiting:
        if (command := waiting.pop(0)) not in outcomes:
            outcomes[command] = paste(command)
            waiting += printed_in(outcomes[command][1])
    return outcomes
