import pathlib

import pytest

import episodic as ep

HOPPER, PEN = (-20.272305, 3234.3), (96.262799, 3076.8331017826877)


@pytest.mark.parametrize(
    ("name", "references"),
    [
        ("hopper", HOPPER),
        ("Hopper-v4", HOPPER),
        ("hopper-medium", HOPPER),
        ("hopper-full-replay-v2", HOPPER),
        ("hopper_mixed.hdf5", HOPPER),
        ("hopper_medium_expert.hdf5", HOPPER),
        ("hopper_medium_replay-v1.hdf5", HOPPER),
        (pathlib.Path("datasets", "hopper_medium-v2.hdf5"), HOPPER),
        ("bullet-hopper_medium_replay.hdf5", (20.058972, 1441.8059623430963)),
        ("walker_mixed.hdf5", (1.629008, 4592.3)),
        ("ant_random_expert.hdf5", (-325.6, 3879.7)),
        ("antmaze", (0, 1)),
        ("antmaze-large-play-v0.hdf5", (0, 1)),
        ("Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse.hdf5", (0, 1)),
        ("Ant_maze_hardest-maze_noisy_multistart_True_multigoal_True_sparse_fixed.hdf5", (0, 1)),
        ("pen", PEN),
        ("pen-cloned-v1", PEN),
        ("pen-demos-v0-bc-combined.hdf5", PEN),
        ("pen-v0_demos_clipped.hdf5", PEN),
        ("mini_kitchen_microwave_kettle_light_slider-v0.hdf5", (0, 4)),
        ("maze2d-umaze-v0", (0.94, 62.6)),
        ("maze2d-umaze-sparse.hdf5", (0.94, 62.6)),
        ("maze2d-umaze-sparse-v1.hdf5", (23.85, 161.86)),
        ("maze2d-large-dense.hdf5", (27.38831, 215.09965671563742)),
        ("maze2d-large-dense-v1.hdf5", (30.569041, 303.4857382709002)),
        ("maze2d-eval-umaze-v1", (36.63, 141.4)),
        ("bullet-maze2d-open-sparse.hdf5", (8.75, 64.15)),
        ("minigrid4rooms_random.hdf5", (0.01442, 2.89685)),
        ("flow-ring-v0-idm.hdf5", (-165.22, 24.42)),
        ({"ref_min_score": 2, "ref_max_score": 4}, (2, 4)),
    ],
    ids=str,
)
def test_a_name_has_its_own_tasks_references(name, references):
    assert ep.normalized_score(name, references).tolist() == [0, 100]


@pytest.mark.parametrize(
    "name",
    [
        *["pen-binary-v0", "hopper-hop", "hoppers", "ant-dir", "door-open-v2", "", {}],
        *["maze2d", "maze2d-umaze", "maze2d-large-dense", "carla-town-full-v0"],
    ],
    ids=str,
)
def test_any_other_name_is_refused(name):
    with pytest.raises(ValueError, match="no reference scores"):
        ep.normalized_score(name, 0)
