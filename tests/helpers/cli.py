"""Runs `frism` commands, in this process or in a new one."""

import os
import subprocess
import sys

from typer.testing import CliRunner

from frism_jax.cli.main import app


def frism(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def flags(keys):
    return [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]


def in_a_process(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
    assert done.returncode == 0, done.stderr
    return done
