"""The time to import, in a fresh process. Run with ``python -m benchmarks.imports``."""

import subprocess
import sys
from functools import partial

from benchmarks.timing import compare, seconds

ROUNDS = 5

if __name__ == "__main__":
    commands = {
        name: partial(subprocess.run, [sys.executable, "-c", f"import {name}"], check=True)
        for name in ("pyro", "pyro_snf", "numpyro", "normflows")
    }
    compare([{name: seconds(run, 1) for name, run in commands.items()} for _ in range(ROUNDS)], {})
