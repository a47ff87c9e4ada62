"""Short runs of the examples that need a framework."""

from support import run_example


def test_dqn_resumes_and_learns_and_its_data_teaches_the_offline_policy(tmp_path):
    run_example("dqn_cartpole.py", tmp_path, "--steps", 1500)
    printed = run_example("dqn_cartpole.py", tmp_path, "--steps", 12_000, "--resume")
    assert "starting at step 1501" in printed and float(printed.split()[-1]) > 80
    assert float(run_example("offline_jax.py", tmp_path, "--rounds", 3).split()[-1]) > 80
    assert {path.name for path in tmp_path.glob("*.png")} == {"dqn_cartpole.png", "offline_jax.png"}


def test_ppo_learns_in_a_short_run(tmp_path):
    assert float(run_example("ppo_cartpole.py", tmp_path, "--steps", 20_000).split()[-1]) > 80
    assert (tmp_path / "ppo_cartpole.png").exists()
