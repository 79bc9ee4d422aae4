import ast
import graphlib
import re
from pathlib import Path

import matplotlib
import pytest

import pyro_snf

matplotlib.use("Agg")
ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", sorted(name for name in PAGES if BLOCK.search(PAGES[name])))
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    exec("\n".join(BLOCK.findall(PAGES[name])), namespace)
    if "result" in namespace:
        assert namespace["result"].diagnostics.ok


def test_the_api_page_has_everything_public():
    listed = re.findall(r"^\.\. auto\w+:: (\w+)(?:\(\))?$", PAGES["api.md"], re.MULTILINE)
    assert sorted(listed) == sorted(pyro_snf.__all__)


def test_imports_run_one_way():
    table = re.findall(r"^\| (`.*?) \|", PAGES["architecture.md"].split("\n\n")[2], re.MULTILINE)
    order = [name for cell in table for name in re.findall(r"`(\w+)", cell)]
    modules = {}
    for path in (ROOT / "pyro_snf").rglob("*.py"):
        if path != ROOT / "pyro_snf" / "__init__.py":
            name = ".".join(path.relative_to(ROOT / "pyro_snf").with_suffix("").parts)
            modules[name] = set(imported(ast.parse(path.read_text())))
    for name, others in modules.items():
        rank = order.index(name.partition(".")[0])
        assert [x for x in others if order.index(x.partition(".")[0]) > rank] == [], name
    graphlib.TopologicalSorter(modules).prepare()  # raises on a cycle


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pyro_snf"):
            package = node.module.removeprefix("pyro_snf")
            yield from (f"{package}.{alias.name}"[1:] for alias in node.names)
            yield from filter(None, [package[1:]])
