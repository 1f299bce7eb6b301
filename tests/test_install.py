"""The committed package, installed into a clean environment outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.long]
ROOT = Path(__file__).parent.parent
CHECKS = """
import importlib.resources, sys
assert nndl.__file__.startswith(sys.prefix)
assert importlib.resources.files(nndl).joinpath("py.typed").is_file()
try:
    nndl.search
except ModuleNotFoundError as error:
    print(error)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quick_start_runs(source, tmp_path):
    def run(*command):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        options = dict(cwd=tmp_path, env=clean, check=True, stdout=subprocess.PIPE, text=True)
        return subprocess.run(command, **options).stdout

    run(sys.executable, "-m", "venv", "environment")
    python, package = tmp_path / "environment/bin/python", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", package)
        (package,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", package, "scikit-learn")
    start = (ROOT / "docs/index.md").read_text().split("```python")[1].split("```")[0]
    assert "with its `search` extra" in run(python, "-c", start + CHECKS)
