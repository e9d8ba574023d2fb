"""The time and peak memory of a command, for tests and benchmarks."""

import subprocess
import sys
from typing import NamedTuple

# A process starts with its parent's peak as its own, so a small one stands between.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    output: str
    errors: str


def run_measured(words, **options):
    command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    output, _, last = done.stdout.rstrip().rpartition("\n")
    return Measured(*map(float, last.split()), output, done.stderr)
