"""The manual's streaming run, killed and restored."""

import pathlib
import re
import signal
import subprocess
import sys

import pytest

from tests.helpers import assert_identical

PAGE = (pathlib.Path(__file__).parents[2] / "docs/streaming.md").read_text()
DEFINITIONS = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M)[:-1])
KILLED = """
import os, signal

class Serving(dict):
    def pop(self, *_):  # in the middle of the first day that evicts
        os.kill(os.getpid(), signal.SIGKILL)

stream("broken", load_days(), Serving())
"""


@pytest.mark.runs_long
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path):
    command = [sys.executable, "-c", DEFINITIONS + KILLED]
    assert subprocess.run(command, cwd=tmp_path).returncode == -signal.SIGKILL
    assert list((tmp_path / "broken").iterdir())
    page = {}
    exec(DEFINITIONS, page)
    days = page["load_days"]()[:11]
    restored, unbroken = (
        page["stream"](tmp_path / name, days, {}) for name in ("broken", "whole")
    )
    assert len(unbroken[2].ids) > page["FIRST_ROWS"]
    assert_identical(restored, unbroken)
