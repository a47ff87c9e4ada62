"""The replay chunks of official DreamerV3."""

import numpy as np
import pytest
from robot_writers import LFS_POINTER, write_dreamer_chain
from support import assert_same, sample_file

import episodic as ep


def assert_aligned(data):
    """Each reward is its step's action, and each final observation follows the last one."""
    for episode in data:
        vector = episode["obs"]["vector"][:, 0]
        assert episode["reward"].tolist() == episode["action"][:, 0].tolist()
        assert episode["reward"].tolist() == (vector + 0.5).tolist()
        assert episode["final_obs"]["vector"] == vector[-1] + 1


@pytest.mark.parametrize("release", [2023, 2025])
@pytest.mark.parametrize("size", [1, 4, 5, 64])
def test_chains_are_followed_and_rewards_moved_to_their_steps(tmp_path, release, size):
    write_dreamer_chain(tmp_path, (5, 3, 9), size=size, release=release)
    write_dreamer_chain(tmp_path, (4, 1, 6), first=3, size=size, release=release)
    data = ep.load(tmp_path)
    assert data.lengths.tolist() == [4, 2, 8, 3, 5] and list(data[0]["obs"]) == ["vector", "image"]
    assert [episode["terminated"][-1] for episode in data] == [1, 0, 1, 0, 0]
    assert_aligned(data)
    for count in range(1, 6):
        assert_same(ep.load(tmp_path, episodes=range(count)), data[:count])


def test_a_missing_chunk_ends_its_episode_and_joins_no_others(tmp_path):
    write_dreamer_chain(tmp_path, (14,))[1].unlink()
    data = ep.load(tmp_path)
    assert data.lengths.tolist() == [3, 5] and data[0]["truncated"][-1]
    assert_aligned(data)


def test_a_chunk_that_was_saved_again_counts_once(tmp_path):
    write_dreamer_chain(tmp_path, (6,), release=2023)
    write_dreamer_chain(tmp_path, (6, 5), release=2023)
    assert ep.load(tmp_path).lengths.tolist() == [5, 4]


def test_the_first_episodes_need_only_the_first_chunks(tmp_path):
    last = write_dreamer_chain(tmp_path)[-1]
    last.write_bytes(LFS_POINTER)
    assert ep.load(tmp_path, episodes=slice(2)).lengths.tolist() == [4, 2]
    with pytest.raises(ep.FormatError, match=f"{last.name}.*git lfs pull"):
        ep.load(tmp_path)


def test_another_key_for_the_action_must_be_named(tmp_path):
    write_dreamer_chain(tmp_path, action="move")
    with pytest.raises(ep.FormatError, match='keys={"action": "move"}'):
        ep.load(tmp_path)
    assert_aligned(ep.load(tmp_path, "dreamer", keys={"action": "move"}))


def test_chunks_that_form_a_circle_are_refused(tmp_path):
    last = write_dreamer_chain(tmp_path, (8,))[-1]
    last.rename(str(last).replace("e0c2", "e0c0"))
    with pytest.raises(ep.FormatError, match="circle"):
        ep.load(tmp_path)


def test_a_file_that_only_has_the_name_of_a_chunk_is_refused(tmp_path):
    np.savez(tmp_path / "20250101T120000-a-b-3.npz", action=np.zeros(3), reward=np.zeros(3))
    with pytest.raises(ep.FormatError, match="needs is_first, is_last, is_terminal"):
        ep.load(tmp_path)


def test_the_sample_has_its_true_values():
    data = ep.load(sample_file("robots/dreamerv3_made"))
    assert data.lengths.tolist() == [6, 6, 6, 2, 9, 9, 3] and "dyn/deter" in data
    assert [episode["terminated"][-1] for episode in data] == [1, 0, 1, 0, 1, 0, 0]
    assert_aligned(data)
