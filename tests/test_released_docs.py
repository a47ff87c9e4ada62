"""A program that follows the docs of the last release still runs."""

import pytest
from pages import released_pages, run_text, with_code

PAGES = released_pages()


@pytest.mark.parametrize("page", with_code(PAGES, frameworks=False))  # skips if there are none
def test_the_released_page_still_runs(page, tmp_path):
    assert run_text(PAGES[page], tmp_path)
