"""A short run of the example with actor processes."""

from support import run_example


def test_apex_learns_from_its_actors_and_plots_its_curve(tmp_path):
    printed = run_example("apex_cartpole.py", tmp_path, "--steps", 12_000, "--actors", 2)
    assert float(printed.split()[-1]) > 60  # random actions get 22, and a constant one 9
    assert (tmp_path / "apex_cartpole.png").exists()
