"""What holds for all the robot formats."""

import json
import multiprocessing
import os
import pickle
import shutil
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import robot_writers as write
from support import assert_same, everything, run_python

import episodic as ep
from episodic.cli import main
from episodic.primitives import nest

# A writer, and the fields of the frames and of the numbers that show each row's origin.
FORMATS = {
    "rlds": (write.write_robot_rlds, "obs/image", "obs/state"),
    "zarr": (write.write_zarr, "obs/image", "obs/state"),
    "aloha": (write.write_aloha, "obs/images/top", "obs/qpos"),
    "aloha jpeg": (lambda path: write.write_aloha(path, jpeg=True), "obs/images/top", "obs/qpos"),
    "maniskill": (lambda path: write.write_maniskill(path / "demos.h5"), "obs/rgb", "obs/state"),
    "d3rlpy": (lambda path: write.write_d3rlpy(path / "d3.h5", tuples=True), "obs/1", "obs/0"),
    "dreamer": (lambda path: write.write_dreamer_chain(path)[0].parent, "obs/image", "obs/vector"),
}
VIEWS = [
    ep.Transitions(),
    ep.Transitions(2, 0.9, stack=2),
    ep.Windows(3, pad="edge", before=1),
    ep.Windows(4, cross_episodes=True),
    ep.Offsets({"obs": [-1, 0, 2]}, pad="edge"),
]
every_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {name: each[0](tmp_path_factory.mktemp("data")) for name, each in FORMATS.items()}


def assert_frames_match_their_rows(batch, name):
    leaves = {nest.name_of(path): leaf for path, leaf in nest.flatten(batch).items()}
    _, frames, numbers = FORMATS[name]
    for prefix in ("", "next_") if "next_obs" in batch else ("",):
        episode, row = np.divmod(leaves[prefix + numbers][..., 0], 1000)
        expected = np.stack([episode, row, np.full_like(row, 200)], -1)
        error = np.abs(leaves[prefix + frames][..., 7, 7, :] - expected)
        assert error.size and error.max() <= (1 if "jpeg" in name else 0)


def all_batches(data):
    return [everything(data, view) for view in VIEWS]


def send_batches(datasets, pipe):
    pipe.send([all_batches(data) for data in datasets])


@every_format
def test_frames_come_back_in_their_rows_under_every_view(paths, name):
    data = ep.load(paths[name], name.split()[0])
    for batch in [*all_batches(data), everything(data[[2]], ep.WholeEpisodes())]:
        assert_frames_match_their_rows(batch, name)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["spawn"] + ["fork"] * hasattr(os, "fork"))
def test_workers_read_the_same_frames(paths, method):
    datasets = [ep.load(path) for path in paths.values()]
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=send_batches, args=(datasets, theirs))
    worker.start()
    theirs.close()
    for data, batches in zip(datasets, ours.recv(), strict=True):
        assert_same(tuple(batches), tuple(all_batches(data)))
    worker.join()


@pytest.mark.parametrize("name", ["zarr", "aloha"])
def test_workers_are_not_sent_the_frames(paths, name):
    data = ep.load(paths[name])
    frames = np.asarray(data[FORMATS[name][1]].values)
    assert len(ForkingPickler.dumps(data)) < frames.size / 2


@every_format
def test_what_was_saved_or_pickled_outlives_the_original(tmp_path, name):
    (tmp_path / "data").mkdir()
    data = ep.load(FORMATS[name][0](tmp_path / "data"))[[3, 1]]
    expected, pickled = all_batches(data), pickle.dumps(data)
    ep.save(tmp_path / "saved.h5", data)
    shutil.rmtree(tmp_path / "data")
    mapped = ep.load(tmp_path / "saved.h5", mmap=True)
    for copy in (ep.load(tmp_path / "saved.h5"), mapped, pickle.loads(pickled)):
        assert_same(tuple(all_batches(copy)), tuple(expected))


@every_format
@pytest.mark.parametrize("episodes", [range(1, 3), [3, 0], [2, 2, -1], [], slice(None, None, -2)])
def test_episodes_are_chosen_as_by_indexing(paths, name, episodes):
    chosen, expected = ep.load(paths[name], episodes=episodes), ep.load(paths[name])[episodes]
    assert chosen.fields == expected.fields
    assert_same(tuple(chosen), tuple(expected))
    assert chosen.per_episode.keys() == expected.per_episode.keys()


@every_format
def test_fields_are_chosen_as_by_select(paths, name):
    for fields in (["action"], [FORMATS[name][1]], ["terminated"]):
        expected = ep.load(paths[name]).select(fields)
        assert_same(tuple(ep.load(paths[name], fields=fields)), tuple(expected))
    with pytest.raises(ep.FormatError, match="no field 'speed'"):
        ep.load(paths[name], fields=["speed"])


@every_format
def test_a_list_of_datasets_is_joined(paths, name):
    data = ep.load([paths[name]] * 2)
    assert len(data) == 8
    assert_frames_match_their_rows(everything(data, ep.Windows(2)), name)


@pytest.mark.parametrize("name", ["rlds", "zarr", "maniskill"])
def test_json_from_windows_loads_the_same(tmp_path, paths, name):
    path = FORMATS[name][0](tmp_path)
    for file in [*tmp_path.rglob("*.json"), *tmp_path.rglob(".z*")]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    data, expected = ep.load(path), ep.load(paths[name])
    assert_same(tuple(data), tuple(expected))
    assert data.metadata == expected.metadata


@every_format
def test_the_commands_work(tmp_path, capsys, paths, name):
    path = str(paths[name])
    assert main(["info", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["format"] == name.split()[0]
    assert main(["check", path]) in (0, 1)
    assert main(["convert", path, str(tmp_path / "out.h5")]) == 0
    assert_same(tuple(ep.load(tmp_path / "out.h5")), tuple(ep.load(path)))


def test_a_missing_extra_names_its_install_command(paths):
    code = """
        import sys
        sys.modules.update(google_crc32c=None, numcodecs=None, simplejpeg=None)
        import episodic as ep
        for path in sys.argv[1:]:
            try:
                ep.load(path)
            except ModuleNotFoundError as error:
                print(error)
    """
    lines = run_python(code, paths["rlds"], paths["zarr"], paths["aloha jpeg"]).splitlines()
    for line, extra in zip(lines, ["rlds", "zarr", "jpeg"], strict=True):
        assert f'pip install ".[{extra}]"' in line
