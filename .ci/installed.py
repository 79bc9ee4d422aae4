"""Install a wheel or a git URL in a new environment, and run the README's example there."""

import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    (source,) = sys.argv[1:]
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    checks = """
import importlib.resources
assert result.diagnostics.ok
assert (importlib.resources.files("pyro_snf") / "py.typed").is_file()
"""
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python, constraints = Path(folder, "bin", "python"), ROOT / "constraints.txt"
        install = ["-m", "pip", "install", "--quiet", "--constraint", constraints]
        subprocess.run([python, *install, source, "matplotlib"], check=True)
        environment = os.environ | {"MPLBACKEND": "Agg"}
        subprocess.run([python, "-Ic", example + checks], cwd=folder, env=environment, check=True)
