"""The examples, and every Python block of the docs."""

import re

import pytest
from pages import before_ray, current_pages, run_text, with_code
from support import ROOT, run_example, sample_file

import episodic as ep

PAGES = current_pages()


@pytest.mark.parametrize("page", with_code(PAGES, frameworks=False))
def test_the_page_runs(page, tmp_path):
    assert run_text(PAGES[page], tmp_path)


def test_a_pages_imports_decide_where_it_runs():
    def page(*blocks):
        return "".join(f"```python\n{block}\n```\n" for block in blocks)

    pages = {
        "prose": "import torch",
        "plain": page("import numpy  # not torch"),
        "direct": page("x = 1", "def f():\n    import os, jax.numpy"),
        "adapter": page("from episodic.integrations import sb3"),
        "ray": page("x = 1", "from episodic.integrations.ray import A", "import torch"),
        "only ray": page("import ray"),
    }
    assert with_code(pages, frameworks=False) == ["plain", "ray"]
    assert with_code(pages, frameworks=True) == ["direct", "adapter"]
    assert before_ray(pages["ray"]) == page("x = 1")


def prose_of(path):
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def anchors_of(path):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_a_file_and_to_its_heading(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!http)([^)]+)", prose_of(ROOT / page))
    assert [link for link in links if not leads_somewhere(link)] == []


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
