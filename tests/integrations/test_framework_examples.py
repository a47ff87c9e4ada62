"""Short runs of the examples that need a framework, and of the docs on them."""

from support import run_example, run_page


def test_dqn_resumes_and_learns_and_its_data_teaches_the_offline_policy(tmp_path):
    run_example("dqn_cartpole.py", tmp_path, "--steps", 1500)
    printed = run_example("dqn_cartpole.py", tmp_path, "--steps", 12_000, "--resume")
    assert "starting at step 1501" in printed and float(printed.split()[-1]) > 80
    assert float(run_example("offline_jax.py", tmp_path, "--rounds", 3).split()[-1]) > 80
    assert {path.name for path in tmp_path.glob("*.png")} == {"dqn_cartpole.png", "offline_jax.png"}


def test_the_integrations_page_runs(tmp_path):
    assert run_page("docs/integrations.md", tmp_path) >= 5
