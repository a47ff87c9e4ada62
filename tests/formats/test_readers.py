"""Other people's layouts, in the forms that their writers produce."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from support import assert_same, flat_arrays, write_hdf5

import episodic as ep


@pytest.fixture
def load(tmp_path):
    def load(changes, base=None, **options):
        return ep.load(
            write_hdf5(tmp_path / "data.hdf5", (base or flat_arrays()) | changes), **options
        )

    return load


def test_odd_shapes_and_dtypes_give_the_same_episodes(load, tmp_path):
    clean, arrays = load({}), flat_arrays()
    assert clean.lengths.tolist() == [2, 4]
    odd = {
        name: arrays[name][:, None].astype(kind)
        for name, kind in (("rewards", ">f4"), ("terminals", float), ("timeouts", "i1"))
    }
    assert_same(load(odd), clean)
    for save in (np.savez, np.savez_compressed):
        save(
            tmp_path / "flat.npz",
            **arrays | odd | {"observations": np.asfortranarray(arrays["observations"])},
        )
        assert_same(ep.load(tmp_path / "flat.npz"), clean)


def test_fields_and_metadata_are_told_apart_by_path(load):
    data = load(
        {
            "infos/a/b": np.arange(6),
            "costs": np.ones(6),
            "notes": ["é"] * 6,
            "metadata/net/bias": np.ones(6),
            "metadata/name": b"SAC",
            "version": 2,
        }
    )
    assert data["infos/a/b"][1].tolist() == [2, 3, 4, 5] and data["costs"].sum().tolist() == [2, 4]
    assert data["notes"][0].tolist() == ["é", "é"]
    assert_same(data.metadata, {"name": "SAC", "net": {"bias": np.ones(6)}, "version": 2})
    assert load({"infos": np.ones((6, 3))})["infos"].values.shape == (6, 3)
    assert load({"infos/a": np.ones(6), "infos/b": np.ones(1)}, fields=["infos/a"]).fields == [
        "infos/a",
        "terminated",
        "truncated",
    ]


@pytest.mark.parametrize(
    ("changes", "options", "lengths"),
    [
        ({"timeouts": None}, {}, [2, 4]),
        ({"timeouts": None}, {"max_episode_steps": 3}, [2, 3, 1]),
        ({"timeouts": None, "terminals": np.zeros(6)}, {}, [6]),
        ({"terminals": np.ones(6)}, {}, [1] * 6),
        ({}, {"split": "timeouts"}, [6]),
        ({}, {"split": np.arange(6) == 3}, [4, 2]),
        ({"timeouts": None, "episode_terminals": [0, 1, 0, 1, 0, 1.0]}, {}, [2, 2, 2]),
        ({"next_observations": np.zeros((6, 2))}, {"fields": ["reward"]}, [1] * 6),
        (flat_arrays(1), {}, [1]),
    ],
)
def test_where_episodes_end(load, changes, options, lengths):
    assert load(changes, **options).lengths.tolist() == lengths


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"rewards": np.ones(5)}, {}, "observations has 6, rewards has 5"),
        ({"actions": None}, {}, "needs actions"),
        ({"terminals": np.full(6, np.nan)}, {}, "terminals must hold only booleans"),
        ({"next_observations": np.ones((6, 3))}, {}, "next_obs has shape"),
        ({"obs": np.ones(6)}, {}, "both observations and obs"),
        ({"x": np.zeros(6, "i4,f4")}, {}, "x holds .* leave it out"),
        ({"timeouts": None}, {"split": "timeouts"}, "no timeouts"),
        ({}, {"split": [1, 5]}, "a boolean for each of 6 rows"),
        ({}, {"fields": ["rewards"]}, "no field 'rewards'; the fields are action, obs, reward"),
        ({}, {"format": "minari"}, "not in the minari format, but looks like d4rl"),
        ({}, {"mmap": True}, "episodic convert"),
        ({}, {"mask": "train"}, "mask= does not apply"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(load, changes, options, cause):
    with pytest.raises(ep.FormatError, match=f"data.hdf5: .*{cause}"):
        load(changes, **options)


def test_rlds_steps_follow_each_kind_of_end(load):
    def flags(data):
        names = ("discount", "is_last", "is_terminal", "reward")
        return [[episode["steps"][name].tolist() for name in names] for episode in data.to_rlds()]

    terminated = [[1, 0, 0], [0, 0, 1], [0, 0, 1], [1, 1, 0]]
    assert flags(load({})) == [
        terminated,
        [[1, 1, 1, 1, 0], [0, 0, 0, 0, 1], [0] * 5, [1, 1, 1, 1, 0]],
    ]
    unknown = load({"next_observations": None})
    assert flags(unknown) == [terminated, [[1] * 4, [0, 0, 0, 1], [0] * 4, [1] * 4]]
    assert not next(unknown.to_rlds())["steps"]["observation"][-1].any()


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"fletcher32": True}, {"chunks": (999, 7)}], ids=str
)
def test_large_compressed_files_load_exactly_in_little_memory(tmp_path, options):
    obs = np.random.default_rng(0).integers(9, size=(60_001, 17)).astype(">f4")
    path = write_hdf5(
        tmp_path / "big.hdf5",
        flat_arrays(60_000) | {"observations": None, "next_observations": None},
    )
    with h5py.File(path, "a") as file:
        for name, values in (("observations", obs[:-1]), ("next_observations", obs[1:])):
            file.create_dataset(
                name, data=values, compression="gzip", compression_opts=1, **options
            )
    with ThreadPoolExecutor(4) as pool:  # HDF5 crashes unless every call holds h5py's lock
        assert {len(each) for each in pool.map(ep.load, [path] * 4)} == {2}
    tracemalloc.start()
    data = ep.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data) == 2 and (data["obs"].values == obs[:-1]).all()
    assert peak < 1.3 * (data.nbytes + obs.nbytes)


def test_robomimic_numbers_may_have_gaps_and_recordings_no_observations(tmp_path):
    arrays = {
        f"data/demo_{n}/{key}": np.full((n, 2), n)
        for n in (10, 1, 2)
        for key in ("actions", "states")
    }
    path = write_hdf5(
        tmp_path / "demo.hdf5", arrays | {"mask/train": np.array([b"demo_10", b"demo_7"])}
    )
    with h5py.File(path, "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift"})
    data = ep.load(path)
    assert data.lengths.tolist() == [1, 2, 10] and data.metadata["env_args"] == {"env_name": "Lift"}
    assert ep.load(path, mask="train").lengths.tolist() == [10]
    with pytest.raises(ep.FormatError, match=r"no mask 'test'; the masks are \['train'\]"):
        ep.load(path, mask="test")


def test_ogbench_rows_hold_the_final_observation(tmp_path):
    rows = np.arange(7)
    np.savez(
        tmp_path / "og.npz",
        observations=rows,
        actions=-rows,
        qpos=rows * 10,
        terminals=np.isin(rows, [2, 6]) * 1.0,
    )
    data = ep.load(tmp_path / "og.npz")
    assert [(e["obs"].tolist(), e["action"].tolist(), e["final_obs"]) for e in data] == [
        ([0, 1], [0, -1], 2),
        ([3, 4, 5], [-3, -4, -5], 6),
    ]
    assert data["truncated"].sum().tolist() == [1, 1] and data.per_episode["final"][
        "qpos"
    ].tolist() == [20, 60]


def test_episode_folders_are_read_in_order_with_their_endings(tmp_path):
    rows = np.arange(4)
    for folder, extra in (
        ("drq", {"observation": rows, "physics": rows}),
        ("dreamer", {"image": rows, "speed": rows, "is_first": rows == 0}),
    ):
        (tmp_path / folder).mkdir()
        for number, discount in ((10, 0), (9, 1)):
            steps = {
                "action": rows + number,
                "reward": rows[:, None],
                "discount": np.array([1, 1, 1, discount]),
            }
            np.savez(tmp_path / folder / f"20240101T000000_{number}_3.npz", **steps, **extra)
        data = ep.load(tmp_path / folder)
        assert data["action"].values.tolist() == [
            10,
            11,
            12,
            11,
            12,
            13,
        ] and data.returns().tolist() == [6, 6]
        assert data["terminated"].values.tolist() == [0] * 5 + [1]
    assert data[0]["final_obs"] == {"image": 3, "speed": 3}
    assert ep.load(tmp_path / "drq")["physics"][0].tolist() == [0, 1, 2]


def test_a_chunk_of_several_episodes_is_not_read_as_one(tmp_path):
    np.savez(tmp_path / "chunk.npz", action=np.zeros(3), reward=np.zeros(3), is_first=[0, 0, 1])
    with pytest.raises(ep.FormatError, match="DreamerV3"):
        ep.load(tmp_path)


def test_a_later_episode_may_widen_a_dtype_but_not_change_the_fields(tmp_path):
    actions, words = [[1], [0.5], [2]], ["a", "abc", "ab"]
    arrays = {f"data/demo_{n}/actions": action for n, action in enumerate(actions)}
    arrays |= {f"data/demo_{n}/word": [word] for n, word in enumerate(words)}
    data = ep.load(write_hdf5(tmp_path / "data.hdf5", arrays))
    assert (data["action"].values.tolist(), data["word"].values.tolist()) == ([1, 0.5, 2], words)

    path = write_hdf5(tmp_path / "odd.hdf5", arrays | {"data/demo_2/states": [0]})
    with pytest.raises(ep.FormatError, match=r"demo_2.*new field states"):
        ep.load(path)
    assert len(ep.load(path, fields=["action"])) == 3
