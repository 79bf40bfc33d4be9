"""Every example, and every Python block of the manual, runs without a stray warning."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SIMULATIONS = {"genes", "quickstart", "size_and_coverage", "wilks"}
# test_bootstrap.py checks this one's rates at full size.
ARGUMENTS = {"size_and_coverage": ["64", "100", "99"], "size_by_family": ["20", "ordinal"]}
LONG = {
    *("coverage_after_selection", "finding_the_true_model", "genes", "influence", "observers"),
    *("power_curve", "size_and_coverage", "size_by_family", "wilks"),
}
LONG_PAGES = {"batches", "lasso", "mle", "psychometric", "selection"}
EXAMPLES = [
    pytest.param(path, marks=[pytest.mark.slow] * (path.stem in LONG), id=path.name)
    for path in sorted(ROOT.glob("examples/*.py"))
]
PAGES = [
    pytest.param(page, marks=[pytest.mark.slow] * (page.stem in LONG_PAGES), id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]

# Simulations meet a few separated fits, and say so.
pytestmark = pytest.mark.filterwarnings("ignore:Of .* fits:jaxdev.FitWarning")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """Pictures are saved outside the checkout, and closed."""
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES)
def test_page(page):
    names = {}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), names)
    assert "jd" in names


@pytest.mark.parametrize("example", EXAMPLES)
def test_example(example, capsys, request, monkeypatch):
    monkeypatch.setattr("sys.argv", [example.name, *ARGUMENTS.get(example.stem, [])])
    if example.stem in SIMULATIONS:
        request.getfixturevalue("optimised")
    runpy.run_path(str(example), run_name="__main__")
    assert re.search(r"\d", capsys.readouterr().out)
