import copy
import multiprocessing
import pickle
import tracemalloc
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support import assert_same

import episodic as ep
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.codecs import Raw
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.files import FileBlobs

SETTINGS = {
    "raw": ep.Frames(),
    "zstd": ep.Frames("zstd"),
    "stacks": ep.Frames("zstd", stack_axis=0),
    "png": ep.Frames("png", stack_axis=-1),
}


def plain(lengths=(3, 70, 1, 5), side=6):
    rng, episodes = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        frames = rng.integers(0, 255, (length + 1, side, side), np.uint8)
        stacks = frames[np.maximum(np.arange(length + 1)[:, None] + [-2, -1, 0], 0)]
        obs = {"image": stacks, "state": np.arange(length + 1.0)}
        if number == 2:
            obs = {name: leaf[:-1] for name, leaf in obs.items()}
        episodes.append({"obs": obs, "reward": np.ones(length), "depth": frames[1:]})
    return ep.Episodes.from_list(episodes)


def assert_same_episodes(data, expected):
    assert len(data) == len(expected)
    for a, b in zip(data, expected):
        assert_same(a, b)


def reloaded(data, path, **options):
    ep.save(path, data)
    return ep.load(path, **options)


@pytest.fixture(params=[*SETTINGS, "mapped", "mapped stacks", "folder"])
def stored(request, tmp_path):
    """`plain()`, stored in each way."""
    kind, data = request.param, plain()
    if kind == "folder":
        return data.with_frames({"obs/image": SETTINGS["stacks"]}, folder=tmp_path / "scratch")
    if kind != "mapped":
        data = data.with_frames({"obs/image": SETTINGS[kind.split()[-1]], "depth": ep.Frames()})
    return reloaded(data, tmp_path / "stored.h5", mmap=True) if "mapped" in kind else data


def test_every_way_of_storing_gives_the_same_episodes(stored, tmp_path):
    expected = plain()
    parts = [stored[[3, 2]], expected[:1], stored[:0], stored[1:][[0, 0]]]
    cases = [
        (stored, expected),
        (stored[:0], expected[:0]),
        (ep.Episodes.concatenate(parts), expected[[3, 2, 0, 1, 1]]),
        (stored.split(0.5, 0)[1], expected.split(0.5, 0)[1]),
        (stored[::-1].select(["obs/image"]), expected[::-1].select(["obs/image"])),
    ]
    for number, (data, same) in enumerate(cases):
        path = tmp_path / f"{number}.h5"
        for each in (
            *(data, copy.copy(data), copy.deepcopy(data), pickle.loads(pickle.dumps(data))),
            pickle.loads(ForkingPickler.dumps(data)),
            *(reloaded(data, path), ep.load(path, mmap=True)),
            data.with_frames({"obs": ep.Frames("zstd")}),
        ):
            assert_same_episodes(each, same)
        assert_same(data.with_frames(dict.fromkeys(data.fields)), same)
    assert_same_episodes(ep.load(tmp_path / "0.h5", episodes=[3, 1]), expected[[3, 1]])
    assert_same_episodes(ep.load(tmp_path / "0.h5", fields=["depth"]), expected.select(["depth"]))
    assert_same(next(stored[[0]].to_rlds()), next(expected.to_rlds()))


@pytest.mark.parametrize("view", [ep.Transitions(2, 0.9), ep.Windows(4, pad="zero")], ids=repr)
def test_batches_are_those_of_the_plain_dataset(stored, view):
    batches = [ep.Sampler(data[::-1], view, seed=0).sample(200) for data in (stored, plain())]
    assert_same(*batches)


def test_a_field_of_frames_is_a_ragged_like_any_other(stored):
    images, expected = stored[[1, 0]]["obs/image"], plain()[[1, 0]]["obs/image"]
    assert isinstance(images.values, FrameColumn)
    for read in (
        *(lambda r: r[1], lambda r: r[[1, 1, 0]].values, lambda r: r.values[2:4, 0], list),
        *(lambda r: r.mean(), lambda r: r.max(), lambda r: r.pad()[0], lambda r: (r / 2).values),
        *(lambda r: r.values.mean(0), lambda r: r.values - 1, lambda r: r.to_go(0.5).values),
        lambda r: pickle.loads(pickle.dumps(r)).values,
    ):
        np.testing.assert_equal(*([np.asarray(row) for row in read(r)] for r in (images, expected)))


def test_datasets_with_different_codecs_stacks_and_dtypes_are_joined(tmp_path):
    data = plain((2, 3))
    parts = [data.with_frames({"obs/image": each}) for each in SETTINGS.values()]
    wider = data.map_obs(lambda obs: obs | {"image": obs["image"].astype(np.float32)})
    for chosen, expected in [
        (parts[:2], [data] * 2),
        (parts, [data] * 4),
        ([parts[2], wider], [data, wider]),
    ]:
        joined = ep.Episodes.concatenate(chosen)
        for each in (joined, reloaded(joined, tmp_path / "joined.h5", mmap=True)):
            assert_same_episodes(each, ep.Episodes.concatenate(expected))


def test_stacks_share_frames_with_final_observations_and_only_chosen_ones_are_saved(tmp_path):
    data = plain((40, 40), 64).select(["obs/image"])
    stacked = data.with_frames({"obs": ep.Frames(stack_axis=0)})
    assert stacked.sizes()["obs/image"] == (82 * (64 * 64 + 3 * 8), 82 * 3 * 64 * 64)
    assert stacked.nbytes < data.nbytes / 2.9
    for name, value in [("half", stacked[:1]), ("field", stacked[:1]["obs/image"])]:
        ep.save(tmp_path / name, value)
        assert (tmp_path / name).stat().st_size < 0.6 * stacked.nbytes


@pytest.mark.parametrize("settings", [None, ep.Frames("zstd")])
def test_choosing_joining_and_sending_mapped_data_copies_no_frames(settings, tmp_path):
    data = plain([20] * 20, 64).with_frames({"depth": settings}).select(["depth", "reward"])
    mapped = reloaded(data, tmp_path / "data.h5", mmap=True)
    ep.Episodes.concatenate([mapped[:1], mapped[1:]])
    tracemalloc.start()
    joined = copy.deepcopy(ep.Episodes.concatenate(mapped.split(0.5)))
    sent = ForkingPickler.dumps(joined)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, len(sent)) < data.nbytes / 4
    assert type(joined["reward"].values) is np.ndarray
    kept = pickle.dumps(joined)
    (tmp_path / "data.h5").unlink()
    assert_same_episodes(pickle.loads(kept), joined)


@pytest.mark.parametrize("settings", [None, ep.Frames()])
def test_damage_to_a_mapped_file_is_not_copied_into_a_sound_one(settings, tmp_path):
    data, path = plain().with_frames({"depth": settings}).select(["depth"]), tmp_path / "data.h5"
    ep.save(path, data)
    frame = data[1]["depth"][5].tobytes()
    path.write_bytes(path.read_bytes().replace(frame, frame[::-1]))
    chosen = ep.load(path, mmap=True)[[1]]
    with pytest.raises(ValueError, match="checksum"):
        ep.save(tmp_path / "copy.h5", chosen)
    with pytest.raises(ValueError, match="checksum"):
        chosen.with_frames({"depth": ep.Frames("zstd")})


def in_a_file(path, sizes):
    path.write_bytes(bytes(range(32)))
    store = BlobStore(FileBlobs([path], [0] * 7, np.arange(7) * 4, sizes), Raw(), (4,), np.uint8)
    columns, finals = ({"obs": FrameColumn(keys, store)} for keys in ([1, 2, 3, 4, 5], [6, 7]))
    return ep.Episodes(columns, [0, 2, 5], finals)


def test_a_frame_that_does_not_decode_names_its_field_episode_and_step(tmp_path):
    data = in_a_file(tmp_path / "frames", [4, 4, 4, 3, 4, 3, 4])
    joined = ep.Episodes.concatenate([data.with_frames({})[1:], data])[1:]
    for each in (data, joined):
        for read in (lambda d: d[1], lambda d: d.stats(), lambda d: d.with_frames({"obs": None})):
            with pytest.raises(FrameError, match="of obs in episode 1 at step 1 does not decode"):
                read(each)
        with pytest.raises(FrameError, match="of obs at the end of episode 0 does not decode"):
            each[0]


def send_last_episode(data, connection):
    connection.send(data[-1])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", {"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
def test_workers_read_frames_from_their_files(method, tmp_path):
    data, context = in_a_file(tmp_path / "frames", [4] * 7), multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=send_last_episode, args=(data, theirs))
    worker.start()
    assert ours.poll(60)
    assert_same(ours.recv(), data[-1])
    worker.join()


def test_map_obs_decodes_in_pieces_and_keeps_what_it_does_not_change():
    data = plain((50, 50), 200)
    framed, sizes = data.with_frames({"obs/image": ep.Frames(stack_axis=0)}), []

    def function(obs):
        sizes.append(len(obs["image"]))
        return {"same": obs["image"], "small": obs["image"][..., ::50], "state": -obs["state"]}

    changed = framed.map_obs(function)
    assert max(sizes) < 100
    assert changed["obs/same"].values.store is framed["obs/image"].values.store
    assert_same_episodes(changed, data.map_obs(function))
    again = changed.with_fields(copy=changed["obs/same"])
    assert again["copy"].values.store is framed["obs/image"].values.store


def test_with_frames_reports_its_progress_and_refuses_before_it_works():
    data, reports = plain(), []
    frames = {"obs": ep.Frames("png"), "obs/state": None}
    data.with_frames(frames, progress=lambda *report: reports.append(report))
    assert sum(done for done, _ in reports) == reports[0][1] == 2 * (79 + 4)
    for frames, message in [
        ({"depth": ep.Frames(), "obs/state": ep.Frames("jpeg")}, "obs/state is float64"),
        ({"reward": ep.Frames()}, "reward cannot be stored as frames"),
        ({"image": ep.Frames()}, "no field 'image'"),
        (ep.Frames(), "frames must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            data.with_frames(frames, progress=pytest.fail)
