import json
import os
import re
import runpy
import subprocess
import sys

import h5py
import numpy as np
import pytest
from saved_run import make_run
from support import ROOT, assert_same, flat_arrays, run_python, sample_file, write_hdf5

import episodic as ep
from episodic.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hdf5("toy.hdf5", flat_arrays())

    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


def kinds(cli, *arguments):
    return [finding["kind"] for finding in json.loads(cli("check", "--json", *arguments)[1])]


def test_info_shows_fields_counts_and_endings(cli):
    status, text, _ = cli("info", "toy.hdf5")
    assert status == 0 and "2 episodes, 6 steps" in text and "float32[2]" in text
    facts = json.loads(cli("info", "toy.hdf5", "--json")[1])
    assert facts["fields"]["action"] == {"shape": [1], "dtype": "float32"}
    assert facts["returns"] == {"min": 2, "median": 3, "mean": 3, "max": 4, "std": 1}
    assert facts["endings"] == {"terminated": 1, "truncated": 1, "unknown_final_obs": 0}


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("d4rl/antmaze-medium-diverse-v0.hdf5", ["repeated_terminals", "unknown_final_obs"]),
        ("d4rl/antmaze-large-play-v0.hdf5", ["observation_jump", "unknown_final_obs"]),
        ("d4rl/hopper_medium-v2.hdf5", []),
        ("d4rl/halfcheetah_medium-v2.hdf5", []),
        ("d4rl/empty_traj.hdf5", []),
        ("minari/door-human-v2", []),
        ("robomimic/lift_low_dim.hdf5", []),
        ("dreamer", []),
    ],
)
def test_check_finds_the_known_faults_and_no_others(cli, name, found):
    assert kinds(cli, sample_file(name)) == found
    assert cli("check", sample_file(name))[0] == bool(found)
    assert cli("info", sample_file(name))[1].count("\nfault") == bool(found)


def test_the_advice_removes_the_fault(cli):
    path = sample_file("d4rl/antmaze-medium-diverse-v0.hdf5")
    assert "--split timeouts" in cli("check", path)[1]
    assert kinds(cli, path, "--split", "timeouts") == ["unknown_final_obs"]
    assert "row 1,000" in cli("check", sample_file("d4rl/antmaze-large-play-v0.hdf5"))[1]


def test_check_reports_non_finite_values_and_unflagged_tails(cli):
    write_hdf5(
        "bad.hdf5", flat_arrays() | {"rewards": [0, 0, 0, np.nan, np.inf, 0], "timeouts": None}
    )
    assert kinds(cli, "bad.hdf5") == ["non_finite", "unflagged_tail"]
    assert "2 steps, first at row 3 (episode 1, timestep 1)" in cli("check", "bad.hdf5")[1]
    assert (
        json.loads(cli("info", "bad.hdf5", "--json")[1], parse_constant=pytest.fail)["returns"][
            "mean"
        ]
        is None
    )


def test_convert_goes_round_every_format(cli):
    for source, output, layout in (
        ("toy.hdf5", "a.h5", "episodic"),
        ("a.h5", "b-v0", "minari"),
        ("b-v0", "c.hdf5", "d4rl"),
    ):
        assert cli("convert", source, output, "--to", layout)[0] == 0
        assert_same(ep.load(output).state()["steps"], ep.load("toy.hdf5").state()["steps"])
    assert sorted(os.listdir()) == ["a.h5", "b-v0", "c.hdf5", "toy.hdf5"]


@pytest.mark.parametrize("command", [["convert", "toy.hdf5", "toy.png"], ["plot", "toy.hdf5"]])
def test_no_command_overwrites_unasked(cli, tmp_path, command):
    (tmp_path / "toy.png").write_text("mine")
    assert cli(*command) == (2, "", "episodic: toy.png exists; pass --force to replace it\n")
    assert (tmp_path / "toy.png").read_text() == "mine"
    assert cli(*command, "--force")[0] == 0 and (tmp_path / "toy.png").stat().st_size > 1000


def test_a_saved_run_is_looked_into_by_key(cli):
    ep.save("run.h5", make_run())
    assert "pass --key with one of ['sampler', 'goals', 'nested']" in cli("info", "run.h5")[2]
    assert "24 steps" in cli("info", "run.h5", "--key", "sampler")[1]
    assert cli("plot", "run.h5", "--key", "nested", "-o", "run.svg")[0] == 0


def test_names_from_a_file_stay_text(cli):
    name = "\x1b]0;title\x07$\\frac$\n"
    write_hdf5(f"{name}.hdf5", flat_arrays() | {name: np.full(6, np.nan), f"metadata/{name}": 1})
    write_hdf5("short.hdf5", flat_arrays() | {name: np.ones(2)})
    for arguments in (
        ["info", f"{name}.hdf5"],
        ["check", f"{name}.hdf5"],
        ["info", "short.hdf5"],
        ["plot", f"{name}.hdf5"],
    ):
        printed = "".join(cli(*arguments)[1:])
        assert "\\x1b]0;title\\x07" in printed and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "arguments",
    [
        ["info", "absent"],
        ["info", "."],
        ["plot", "toy.hdf5", "--episode", "9"],
        ["info"],
        ["convert", "toy.hdf5", "no/folder.h5"],
    ],
)
def test_an_error_is_one_line(cli, arguments):
    done = subprocess.run(
        [sys.executable, "-m", "episodic", *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_long_work_shows_progress_on_a_terminal(cli, monkeypatch):
    import tqdm

    real = tqdm.tqdm
    monkeypatch.setattr(
        tqdm, "tqdm", lambda **options: real(**options | {"delay": 0, "mininterval": 0})
    )
    assert cli("convert", "toy.hdf5", "quiet.h5")[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    shown = cli("convert", "toy.hdf5", "loud.h5")[2]
    assert re.search(r"reading: +\d+%.*writing: +\d+%", shown)


def test_the_core_imports_no_extra_and_a_missing_one_names_its_install_command():
    printed = run_python(
        """
        import importlib, sys
        import episodic
        print({"h5py", "gymnasium", "torch", "jax", "matplotlib"} & set(sys.modules))
        sys.modules.update(gymnasium=None, torch=None, jax=None, stable_baselines3=None)
        for name in ("gymnasium", "torch", "jax", "sb3"):
            try:
                importlib.import_module(f"episodic.integrations.{name}")
            except ImportError as error:
                print(error)
        """
    )
    assert printed.startswith("set()")
    assert all(
        f'pip install ".[{extra}]"' in printed for extra in ("gymnasium", "torch", "jax", "sb3")
    )


def wandering(resets, count=300):
    """A walk that leaps at each reset, and has three terminals in a row in its first episode."""
    rows = np.arange(count)
    position = np.sin(rows / 20) + 5.0 * np.searchsorted(resets, rows, "right")
    arrays = {"observations": position[:, None], "terminals": np.isin(rows, [50, 51, 52])}
    return arrays | {"actions": rows, "rewards": rows}


@pytest.mark.parametrize(("resets", "lengths"), [([], 300), ([100, 200], 100)])
def test_the_advice_works_on_a_file_with_no_timeouts(cli, resets, lengths):
    write_hdf5("maze.hdf5", wandering(resets))
    advice = re.search(r"\((--split.*?)\)", cli("check", "maze.hdf5")[1])[1].split()
    assert cli("check", "maze.hdf5", *advice)[0] == 0
    assert json.loads(cli("info", "maze.hdf5", "--json", *advice)[1])["lengths"]["max"] == lengths


def test_no_option_is_advised_that_would_not_help(cli):
    write_hdf5("uneven.hdf5", wandering([100, 170]))
    assert "--split" not in cli("check", "uneven.hdf5")[1]
    cli("convert", "uneven.hdf5", "ours.h5")
    assert "repeated_terminals" in kinds(cli, "ours.h5")
    assert "split" not in cli("check", "ours.h5")[1]


def test_liberos_alignment_is_pointed_out_and_its_rows_are_kept(cli):
    write_hdf5("libero.hdf5", {"data/demo_0/actions": [1, 2], "data/demo_0/obs/x": [10, 20]})
    with h5py.File("libero.hdf5", "a") as file:
        file["data"].attrs["bddl_file_name"] = "task.bddl"
    for command in ("info", "check"):
        status, text, _ = cli(command, "libero.hdf5")
        assert status == 0 and "LIBERO" in text and "recorded after its row's action" in text
    assert ep.load("libero.hdf5")["obs/x"].values.tolist() == [10, 20]


def test_keys_and_episodes_are_options_of_every_command(cli):
    np.savez("mine.npz", obs=np.arange(6), acts=np.arange(6), dones=[1, 0, 1, 0, 0, 1])
    assert "(--keys action=acts,terminated=dones)" in cli("info", "mine.npz")[2]
    keys = ["--keys", "action=acts,terminated=dones"]
    assert "2 episodes, 5 steps" in cli("info", "mine.npz", *keys, "--episodes", "1:")[1]
    assert cli("convert", "mine.npz", "out.h5", *keys, "--episodes", "2,0")[0] == 0
    assert ep.load("out.h5").lengths.tolist() == [3, 1]
    assert "last_row= does not apply" in cli("info", "toy.hdf5", "--last-row", "step")[2]


def test_convert_writes_npz_under_that_name_or_refuses(cli):
    for to in ([], ["--to", "episodic"], ["--to", "minari"]):
        assert cli("convert", "toy.hdf5", "x.npz", *to)[0] == 2 and not os.path.exists("x.npz")
    assert cli("convert", "toy.hdf5", "x.npz", "--to", "d4rl")[0] == 0
    with np.load("x.npz") as file:
        assert_same(dict(file), flat_arrays())


@pytest.mark.parametrize(
    "rewards",
    [[0.1, 0.2, 0.3, 0, 0, 0], [1e17, 0, 1e17, 0, 0, 0], [np.nan, 0, np.inf, 0, 0, 0]],
    ids=["rounding", "large", "not finite"],
)
def test_plot_draws_returns_that_are_all_but_equal(cli, rewards):
    write_hdf5("flat.hdf5", flat_arrays() | {"rewards": rewards})
    assert cli("plot", "flat.hdf5") == (0, "wrote flat.png\n", "")


@pytest.mark.parametrize(
    "name",
    [
        *["antmaze-large-play-v0", "antmaze-medium-diverse-v0", "door-human-v1", "empty_traj"],
        *["halfcheetah_medium-v2", "hopper_medium", "hopper_medium_replay-v1"],
        "maze2d-umaze-v1-sparse",
    ],
)
def test_the_demo_runs_on_every_real_d4rl_file(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", str(sample_file(f"d4rl/{name}.hdf5"))])
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    printed = capsys.readouterr().out
    assert ("0 episodes" if name == "empty_traj" else "windows a second") in printed


def test_every_command_works_on_encoded_frames(cli):
    obs = {"image": np.ones((41, 8, 8, 3), np.uint8), "depth": np.ones((41, 8, 8), np.float32)}
    data = ep.Episodes.from_list([{"obs": obs, "action": np.arange(40), "reward": np.ones(40)}])
    ep.save(
        "ours.h5", data.with_frames(dict.fromkeys(["obs/image", "obs/depth"], ep.Frames("zstd")))
    )
    for command in (["info"], ["check"], ["plot"], ["convert", "out.hdf5", "--to", "d4rl"]):
        assert cli(command[0], "ours.h5", *command[1:])[::2] == (0, "")
