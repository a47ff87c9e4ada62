"""The examples, and every Python block of the docs."""

import re

import pytest
from support import ROOT, run_example, run_page, sample_file

import episodic as ep

PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
]
WITH_CODE = [page for page in PAGES if "```python" in (ROOT / page).read_text("utf-8")]


@pytest.mark.parametrize("page", [page for page in WITH_CODE if "integrations" not in page])
def test_the_page_runs(page, tmp_path):
    assert run_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text("utf-8"))
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    names = [*ep.__all__, *ep.bandits.__all__, *ep.metrics.__all__]
    assert [name for name in names if name not in reference] == []


def test_the_demo_samples_a_toy_file(tmp_path):
    assert "float32[256, 32, 2]" in run_example("demo.py", tmp_path)


def test_the_demo_samples_a_real_file(tmp_path):
    assert "911 steps" in run_example(
        "demo.py", tmp_path, sample_file("d4rl/hopper_medium-v2.hdf5")
    )


def test_priorities_cross_the_blind_cliffwalk_many_times_sooner(tmp_path):
    printed = run_example("blind_cliffwalk.py", tmp_path, "--states", 8, "--seeds", 3)
    assert float(printed.split()[-1]) > 3 and (tmp_path / "blind_cliffwalk.png").exists()


def test_the_regret_curves_are_drawn(tmp_path):
    assert "Thompson" in run_example("bandit_regret.py", tmp_path, "--steps", 50)
    assert (tmp_path / "bandit_regret.png").exists()
