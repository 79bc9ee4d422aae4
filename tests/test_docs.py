import re
from pathlib import Path

import pytest

import pyro_snf

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", sorted(name for name in PAGES if BLOCK.search(PAGES[name])))
def test_examples_run(name):
    namespace = {"__name__": "example"}
    exec("\n".join(BLOCK.findall(PAGES[name])), namespace)
    if "result" in namespace:
        assert namespace["result"].diagnostics.ok


def test_the_manual_names_everything_public():
    text = "\n".join(PAGES.values())
    assert [name for name in pyro_snf.__all__ if not re.search(rf"\b{name}\b", text)] == []
