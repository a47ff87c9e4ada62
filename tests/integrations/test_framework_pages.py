"""The pages of the docs whose Python imports a framework: today's, and the last release's."""

import pytest
from pages import current_pages, released_pages, run_text, with_code

CURRENT, RELEASED = current_pages(), released_pages()


@pytest.mark.parametrize("page", with_code(CURRENT, frameworks=True))
def test_the_page_runs(page, tmp_path):
    assert run_text(CURRENT[page], tmp_path)


@pytest.mark.parametrize("page", with_code(RELEASED, frameworks=True))  # skips if there are none
def test_the_released_page_still_runs(page, tmp_path):
    assert run_text(RELEASED[page], tmp_path)
