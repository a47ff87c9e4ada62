"""Writing D4RL and Minari, with the real `minari` package as the oracle."""

import json
import shutil

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from minari.dataset._storages.hdf5_storage import encode_frame
from support import assert_same, model_of, nested, sample_file

import episodic as ep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def minari_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def steps_of(data):
    return {key: value for key, value in data.state().items() if key != "metadata"}


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=12),
    st.lists(st.sampled_from(["terminated", "truncated", "flagged"]), min_size=1),
    st.sampled_from(["d4rl", "minari"]),
)
def test_round_trips_lose_nothing(tmp_path_factory, lengths, endings, layout):
    data = model_of(lengths, endings, discounts=True).as_episodes()
    data = data.map_obs(lambda obs: {"a": obs, "b": (obs / 2, np.stack([obs, obs], 1))})
    data = data.with_fields(infos={"words": np.full(data.num_steps, "ü")})
    data.metadata.update(name="toy", sizes={"n": 3, "none": None}, tags=["a", "b"])
    path = tmp_path_factory.mktemp("trip") / "toy-v0"
    ep.save(path, data, layout)
    back = ep.load(path)
    assert_same(steps_of(back), steps_of(data))
    assert data.metadata.items() <= back.metadata.items()


def test_d4rl_is_written_as_it_was_published(tmp_path):
    for name in ("hopper_medium-v2.hdf5", "door-human-v1.hdf5"):
        ep.save(tmp_path / name, ep.load(sample_file(f"d4rl/{name}")), format="d4rl")
        with h5py.File(tmp_path / name) as ours, h5py.File(sample_file(f"d4rl/{name}")) as theirs:
            assert set(ours) == set(theirs)
            for key in set(theirs) - {"infos", "metadata"}:
                assert_same(ours[key][()], theirs[key][()])


@pytest.mark.parametrize(("layout", "lengths"), [("d4rl", [3, 3, 3]), ("minari", [3, 2, 3])])
def test_a_loss_is_refused_unless_it_is_accepted(tmp_path, layout, lengths):
    data = model_of([3, 3, 3], ["truncated", "truncated?", "terminated?"]).as_episodes()
    with pytest.raises(ValueError, match="cannot hold .*final observations.*lossy=True"):
        ep.save(tmp_path / "out-v0", data, layout)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="final observations"):
        ep.save(tmp_path / "out-v0", data, layout, lossy=True)
    assert ep.load(tmp_path / "out-v0").lengths.tolist() == lengths


@pytest.mark.parametrize("layout", ["d4rl", "minari"])
def test_what_a_layout_cannot_hold_is_named(tmp_path, layout):
    data = model_of([2]).as_episodes()
    odd = data[:]
    odd.metadata["model"] = object()
    for bad, cause in (
        (data.with_fields(reward=None), "needs reward"),
        (data.with_fields(infos={"../up": [0, 0]}), "the name '../up'"),
        (odd, "model"),
    ):
        with pytest.raises(ValueError, match=cause):
            ep.save(tmp_path / "out-v0", bad, layout)
    assert not list(tmp_path.iterdir())


def test_a_minari_folder_is_never_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        ep.save(tmp_path, model_of([2]).as_episodes(), "minari")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def assert_minari_reads(dataset, data):
    assert (dataset.total_episodes, dataset.total_steps) == (len(data), data.num_steps)
    for theirs, ours in zip(dataset.iterate_episodes(), data, strict=True):
        back = ep.Episodes.from_list(
            [
                {
                    "obs": theirs.observations,
                    "action": theirs.actions,
                    "reward": theirs.rewards,
                    "terminated": theirs.terminations,
                    "truncated": theirs.truncations,
                }
            ]
        )[0]
        assert_same(back, {key: ours[key] for key in back})


def test_minari_reads_what_we_write(tmp_path):
    data = ep.Episodes.from_list([nested(length) for length in range(1, 13)])
    frames = data.map_obs(lambda obs: obs | {"image": obs["image"].repeat(20, 1).repeat(20, 2)})
    for name, each in (("toy-v0", data), ("frames-v0", frames)):
        ep.save(tmp_path / name, each, format="minari")
        if each is frames and minari.__version__ == "0.5.3":  # the last for Python 3.10
            with pytest.raises(ValueError, match="does not support the dataset"):
                minari.load_dataset(name)
            continue
        dataset = minari.load_dataset(name)
        assert_minari_reads(dataset, each)
        assert dataset.action_space == spaces.Discrete(12)
        assert dataset[3].infos["deep"]["x"].tolist() == [0, 0, 1, 2, 3]


def test_frames_that_are_only_extras_need_no_newer_minari(tmp_path):
    data = ep.Episodes.from_list([nested(3)]).with_fields(video=np.ones((3, 32, 32), np.uint8))
    ep.save(tmp_path / "video-v0", data, format="minari")
    dataset = minari.load_dataset("video-v0")
    assert dataset.minari_version == "0.5.3"
    assert_same(dataset[0].infos["video"][1:], data[0]["video"])


def test_a_published_dataset_survives_both_layouts(tmp_path):
    data = ep.load(sample_file("minari/door-human-v2"))
    assert_minari_reads(minari.MinariDataset(sample_file("minari/door-human-v2/data")), data)
    ep.save(tmp_path / "flat.hdf5", data, format="d4rl")
    ep.save(tmp_path / "door-v0", ep.load(tmp_path / "flat.hdf5"), format="minari")
    assert_same(steps_of(ep.load(tmp_path / "door-v0")), steps_of(data))
    assert minari.load_dataset("door-v0").action_space == spaces.Box(-1, 1, (28,))


def test_we_read_what_minari_collects_and_its_older_layout(tmp_path):
    env = minari.DataCollector(gym.make("Blackjack-v1"), record_infos=True)
    for seed in range(12):
        env.reset(seed=seed)
        while not env.step(seed % 2)[2]:
            pass
    dataset = env.create_dataset("cards-v0")
    data = ep.load(tmp_path / "cards-v0")
    assert_minari_reads(dataset, data)
    assert data.per_episode["seed"].tolist() == list(range(12))

    folder = shutil.copytree(tmp_path / "cards-v0" / "data", tmp_path / "old")
    metadata = json.loads((folder / "metadata.json").read_text())
    (folder / "metadata.json").write_text(
        json.dumps(metadata | {"total_episodes": 13}), "utf-8-sig"
    )
    with pytest.raises(ep.FormatError, match="counts 13 episodes, but it holds 12"):
        ep.load(folder)
    (folder / "metadata.json").unlink()
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        file.attrs["observation_space"] = metadata["observation_space"]
    assert_same(steps_of(ep.load(folder)), steps_of(data))


@pytest.mark.parametrize("spread", [1, 255], ids=["one size", "varying sizes"])
def test_we_read_minaris_jpeg_frames_and_text(tmp_path, spread):
    frames = np.random.default_rng(0).integers(spread, size=(4, 32, 40, 3), dtype=np.uint8)
    steps = {
        "actions": [0, 1, 0],
        "rewards": [1.0] * 3,
        "terminations": [False] * 3,
        "truncations": [False, False, True],
    }
    episode = EpisodeBuffer(
        observations={"camera": frames, "task": ["go", "go", "stop", "stop"]},
        infos={"t": [0, 1, 2, 3]},
        **steps,
    )
    space = spaces.Dict(camera=spaces.Box(0, 255, (32, 40, 3), np.uint8), task=spaces.Text(9))
    dataset = minari.create_dataset_from_buffers(
        "camera-v0", [episode], observation_space=space, action_space=spaces.Discrete(2)
    )
    data = ep.load(tmp_path / "camera-v0")
    assert_minari_reads(dataset, data)
    assert data["infos/t"].values.tolist() == [1, 2, 3] and data.per_episode["reset_infos"][
        "t"
    ] == [0]


def simple(**fields):
    episode = {"obs": np.arange(3.0), "action": [0, 1], "reward": [1.0, 2.0]} | fields
    return ep.Episodes.from_list([episode, episode])


@pytest.mark.parametrize(
    "fields",
    [
        {"obs": ["go", "", "stöp"], "action": ["a", "bc"], "infos": {"said": ["x", "yz"]}},
        {"action": np.array([0, 255], np.uint8)},
        {"action": np.array([-128, 127], np.int8)},
        {"action": np.array([-(2**63), 2**63 - 1])},
        {"action": np.array([0, 2**64 - 1], np.uint64)},
        {"obs": np.ones((3, 2), bool), "action": [True, False], "value": [0.5, 1.5]},
    ],
    ids=["text", "uint8", "int8", "int64", "uint64", "bool"],
)
def test_minari_lists_loads_and_samples_any_dtype(tmp_path, fields):
    data = simple(**fields)
    ep.save(tmp_path / "any-v0", data, "minari")
    assert list(minari.list_local_datasets()) == ["any-v0"]
    dataset = minari.load_dataset("any-v0")
    assert_minari_reads(dataset, data)
    (episode,) = dataset.sample_episodes(1)
    assert all(len(rows) == 3 for rows in (episode.infos or {}).values())
    if dataset.action_space.shape != () or isinstance(dataset.action_space, spaces.Discrete):
        assert all(map(dataset.action_space.contains, episode.actions))
    assert_same(steps_of(ep.load(tmp_path / "any-v0")), steps_of(data))


def test_infos_begin_with_the_resets_and_labels_become_attributes(tmp_path):
    labels = {
        "reset_infos": {"said": np.array(["hello", "hi"])},
        "task": np.array(["open", "shut"]),
        "options": {"goal": np.eye(2)},
    }
    data = ep.Episodes(*simple(infos={"said": ["x", "y"], "t": [1, 2]}).parts, per_episode=labels)
    ep.save(tmp_path / "said-v0", data, "minari")
    dataset = minari.load_dataset("said-v0")
    assert dataset[1].infos["said"].tolist() == [b"hi", b"x", b"y"]
    assert dataset[1].infos["t"].tolist() == [0, 1, 2]
    (about,) = dataset.storage.get_episode_metadata([1])
    assert about["task"] == "shut" and about["options"]["goal"].tolist() == [0, 1]
    back = ep.load(tmp_path / "said-v0")
    assert back.per_episode["reset_infos"].keys() == {"said"}
    assert back.per_episode["task"].tolist() == ["open", "shut"]


def test_a_declared_space_is_kept_only_while_the_values_fit(tmp_path):
    ep.save(tmp_path / "two-v0", simple(), "minari")
    more = ep.load(tmp_path / "two-v0").with_fields(action=[0, 1, 2, 5])
    ep.save(tmp_path / "six-v0", more, "minari")
    assert minari.load_dataset("six-v0").action_space == spaces.Discrete(6)


def test_a_dataset_in_a_namespace_is_listed(tmp_path):
    ep.save(tmp_path / "a" / "b" / "mine-v0", simple(), "minari")
    assert list(minari.list_local_datasets()) == ["a/b/mine-v0"]
    assert minari.namespace.list_local_namespaces() == ["a", "a/b"]
    assert minari.load_dataset("a/b/mine-v0").spec.namespace == "a/b"


@pytest.mark.parametrize("name", ["mine", "my.data-v0", "a/mine-v0", "data/mine-v0"])
def test_a_name_that_would_stop_minari_listing_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="Minari (needs a name|cannot have the namespace)"):
        ep.save(tmp_path / name, simple(), "minari")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["long.hdf5", "long.npz", "long-v0"])
def test_an_episode_of_several_pieces_is_written_whole(tmp_path, name):
    frames = np.arange(4, dtype=np.uint8)[:, None] * np.ones(3_000_000, np.uint8)
    data = ep.Episodes.from_list([{"obs": [0, 1, 2, 3], "action": [0, 1, 2], "reward": [1, 2, 3]}])
    data = data.with_fields(wide=frames[1:])
    data = data if name == "long-v0" else data.map_obs(lambda obs: frames[obs])
    ep.save(tmp_path / name, data, "minari" if name == "long-v0" else "d4rl")
    assert_same(steps_of(ep.load(tmp_path / name)), steps_of(data))


def test_a_name_that_ends_in_npz_holds_npz_or_is_refused(tmp_path):
    data = simple(infos={"said": ["x", "yz"]})
    data.metadata["name"] = "toy"
    with pytest.raises(ValueError, match="named as an npz file"):
        ep.save(tmp_path / "x.npz", data)
    ep.save(tmp_path / "x.npz", data, "d4rl")
    with np.load(tmp_path / "x.npz") as file:
        assert file["next_observations"].tolist() == [1, 2, 1, 2]
    assert_same(ep.load(tmp_path / "x.npz"), data)


def test_an_option_of_another_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match="fps= does not apply to the d4rl format"):
        ep.save(tmp_path / "x.hdf5", simple(), "d4rl", fps=30)


@pytest.mark.parametrize("key", ["observations", "infos/ram"])
@pytest.mark.parametrize("spread", [1, 255], ids=["one size", "varying sizes"])
def test_a_vector_that_minari_0_5_3_stored_as_jpeg_is_refused(tmp_path, key, spread):
    rows = np.random.default_rng(0).integers(spread, size=(3, 3), dtype=np.uint8)
    ep.save(tmp_path / "ram-v0", simple(obs=rows)[:1], "minari")
    files = [encode_frame(row) for row in rows]
    with h5py.File(tmp_path / "ram-v0" / "data" / "main_data.hdf5", "a") as file:
        file["episode_0"].pop(key, None)
        dtype = None if spread == 1 else h5py.vlen_dtype(np.uint8)
        file["episode_0"].create_dataset(key, data=files, dtype=dtype)
    with pytest.raises(ep.FormatError, match=f"{key} is not declared as an image.*fields="):
        ep.load(tmp_path / "ram-v0")
    assert ep.load(tmp_path / "ram-v0", fields=["action"]).num_steps == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_metadata_saved_on_windows_loads_the_same(tmp_path, encoding):
    data = simple()
    data.metadata["author"] = ["Zoë"]
    ep.save(tmp_path / "toy-v0", data, "minari")
    before, file = ep.load(tmp_path / "toy-v0"), tmp_path / "toy-v0" / "data" / "metadata.json"
    text = json.dumps(json.loads(file.read_text()), indent=2, ensure_ascii=False)
    file.write_text(text, encoding, newline="\r\n")
    assert_same(ep.load(tmp_path / "toy-v0"), before)


@pytest.mark.parametrize(
    ("name", "layout"), [("a.hdf5", "d4rl"), ("a.npz", "d4rl"), ("a-v0", "minari")]
)
def test_encoded_frames_are_written_as_plain_arrays(tmp_path, name, layout):
    frames = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    data = simple(obs=frames, depth=frames[1:])
    ep.save(
        tmp_path / name, data.with_frames(dict.fromkeys(["obs", "depth"], ep.Frames("png"))), layout
    )
    assert_same(steps_of(ep.load(tmp_path / name)), steps_of(data))


@pytest.mark.parametrize("name", ["out.hdf5", "out.npz"])
def test_a_final_observation_may_be_longer_than_any_other_text(tmp_path, name):
    data = ep.Episodes.from_list(
        [{"obs": ["a", "b", "the end"], "action": [0, 1], "reward": [0, 1]}]
    )
    ep.save(tmp_path / name, data, format="d4rl")
    (episode,) = ep.load(tmp_path / name)
    assert episode["obs"].tolist() == ["a", "b"] and episode["final_obs"] == "the end"
