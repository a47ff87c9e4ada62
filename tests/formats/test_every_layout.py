"""Promises that hold in every layout that we read."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_writers import LAYOUTS, make_episodes, write_layout
from support import assert_same

import episodic as ep

CLEAN = [name for name in LAYOUTS if name != "home-made folder"]
# Without these, a file no longer says where its episodes end, or is exactly another layout's.
MUST_KEEP_ONE_OF = {
    "d4rl": {"timeouts", "next_observations"},
    "d4rl npz": {"timeouts", "next_observations"},
    "steps": {"truncated", "next_obs"},
    "steps hdf5": {"truncated", "next_obs"},
}
ADDED = ["costs", "done", "is_first", "discount", "episode_id", "masks", "seed", "goal"]


def added(key, arrays, number):
    """A key such as another program would add, with true values."""
    count = max(len(value) for value in arrays.values() if np.ndim(value))
    obs = next(value for name, value in arrays.items() if name.startswith("obs"))
    episode = obs[:, 0] // 1000
    ends = np.append(episode[1:] != episode[:-1], True)
    return {
        "costs": np.ones(count),
        "done": ends,
        "is_first": np.roll(ends, 1),
        "discount": np.ones(count),
        "episode_id": episode,
        "masks": 1.0 - ends,
        "seed": number,
        "goal": np.ones(17),
    }[key]


def assert_steps(data, episodes):
    """What was loaded of each step is right, whatever the file left out."""
    assert data.lengths.tolist() == [len(episode["reward"]) for episode in episodes]
    for ours, written in zip(data, episodes):
        for field in {"action", "reward"} & ours.keys():
            assert ours[field].tolist() == written[field].tolist()
        if isinstance(ours.get("obs"), np.ndarray):
            assert ours["obs"].tolist() == written["obs"][:-1].tolist()
            assert ours["final_obs"] is None or (ours["final_obs"] == written["obs"][-1]).all()
        assert not ours["terminated"][:-1].any()
        assert ours["terminated"][-1] <= written["terminated"]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=30, derandomize=True)
@given(
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    endings=st.lists(st.booleans(), min_size=1, max_size=3),
    new_keys=st.sets(st.sampled_from(ADDED), max_size=2),
    data=st.data(),
)
def test_a_file_gives_its_own_steps_or_a_refusal(
    tmp_path_factory, layout, lengths, endings, new_keys, data
):
    episodes = make_episodes(lengths, endings)
    groups = LAYOUTS[layout](episodes)
    keys = set(next(iter(groups.values())))
    dropped = data.draw(st.sets(st.sampled_from(sorted(keys)), max_size=2))
    if MUST_KEEP_ONE_OF.get(layout, keys) <= dropped and not {"done", "is_first"} & new_keys:
        dropped = set()
    if layout == "d3rlpy":
        dropped -= {"discrete_action", "episode_terminals"}
    for number, (place, arrays) in enumerate(groups.items()):
        more = {key: added(key, arrays, number) for key in new_keys - keys}
        groups[place] = {key: arrays[key] for key in arrays if key not in dropped} | more
    path = write_layout(tmp_path_factory.mktemp("layout"), groups)
    try:
        loaded = ep.load(path)
    except ep.FormatError:
        assert dropped or new_keys or layout not in CLEAN
    else:
        assert_steps(loaded, episodes)


@pytest.fixture(scope="module", params=[*CLEAN, "episodic"])
def dataset(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    episodes = make_episodes([3, 1, 4, 2] * 3, [True, False, False])
    if request.param != "episodic":
        return write_layout(folder, LAYOUTS[request.param](episodes))
    ep.save(folder / "data.h5", ep.Episodes.from_list(episodes))
    return folder / "data.h5"


def test_chosen_episodes_are_those_of_the_whole(dataset):
    whole = ep.load(dataset)
    choices = [range(2), slice(9, None), slice(None, None, -5), [11, 2, -2], [4, 1, 4], []]
    for episodes in [*choices, np.arange(12) % 5 == 0]:
        assert_same(ep.load(dataset, episodes=episodes), whole[episodes])
    few = ep.load(dataset, episodes=[10, 2], fields=["action"])
    assert_same(few.state()["steps"], whole[[10, 2]].select(["action"]).state()["steps"])


@pytest.mark.parametrize("episodes", [[12], range(10**12), [0.5], "first"])
def test_episodes_that_are_not_there_are_refused(dataset, episodes):
    with pytest.raises(ep.FormatError, match="episodes= does not fit its 12 episodes"):
        ep.load(dataset, episodes=episodes)


def test_a_list_of_paths_is_joined(dataset):
    whole = ep.load(dataset)
    assert_same(ep.load([dataset, dataset], episodes=[1, 12]), whole[[1, 0]])


@pytest.mark.parametrize("layout", CLEAN)
def test_rewards_and_flags_of_one_column_lose_that_axis(tmp_path, layout):
    episodes = make_episodes([2, 3], [True, False])
    groups = LAYOUTS[layout](episodes)
    for arrays in groups.values():
        for key, values in arrays.items():
            arrays[key] = values[:, None] if np.ndim(values) == 1 else values
    data = ep.load(write_layout(tmp_path, groups))
    assert_steps(data, episodes)
    assert all(data[name].values.shape == (5,) for name in ("reward", "discount") if name in data)


@pytest.mark.parametrize("layout", CLEAN)
def test_a_field_that_is_not_chosen_is_not_checked(tmp_path, layout):
    episodes = make_episodes([2, 3])
    groups = LAYOUTS[layout](episodes)
    for number, arrays in enumerate(groups.values()):
        arrays["odd"] = np.ones(20 + number * ("steps" not in layout))
    path = write_layout(tmp_path, groups)
    with pytest.raises(ep.FormatError, match="odd.*fields="):
        ep.load(path)
    assert_steps(ep.load(path, fields=["obs", "action"]), episodes)


@pytest.mark.parametrize("layout", ["minari", "robomimic", "dreamer"])
def test_episodes_that_are_not_chosen_are_not_opened(tmp_path, layout):
    episodes = make_episodes([2, 3, 4])
    groups = LAYOUTS[layout](episodes)
    groups[list(groups)[1]] = {"nothing": np.ones(1)}
    path = write_layout(tmp_path, groups)
    with pytest.raises(ep.FormatError, match="needs"):
        ep.load(path)
    assert_steps(ep.load(path, episodes=[0, 2]), episodes[::2])
