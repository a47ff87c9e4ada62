"""The page on LeRobot, with its PyTorch block. That one is marked `py`, so that the test of all
pages, which runs without PyTorch, passes over it."""

import re

from support import ROOT, output_of


def test_the_recipe_runs_through_dataloader_workers(tmp_path):
    page = (ROOT / "docs/lerobot.md").read_text("utf-8")
    program = "\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", page, re.DOTALL))
    program += "top = batch['observation.images.top']; print(top.shape, top.dtype, batch['task'])"
    (tmp_path / "page.py").write_text(program, "utf-8")
    assert "2, 3, 32, 48]) torch.float32 ['pick up the pear'" in output_of(["page.py"], tmp_path)
