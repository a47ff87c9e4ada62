"""The low and the high reference return of every task and file that D4RL gives them for."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator

References = tuple[float, float]

_MUJOCO = {
    "halfcheetah": (-280.178953, 12135.0),
    "hopper": (-20.272305, 3234.3),
    "walker2d": (1.629008, 4592.3),
    "ant": (-325.6, 3879.7),
}
_BULLET = {
    "halfcheetah": (-1275.766996, 2381.6725),
    "hopper": (20.058972, 1441.8059623430963),
    "walker2d": (16.523877, 1623.6476303317536),
    "ant": (373.705955, 2650.495),
}
_ADROIT = {
    "pen": (96.262799, 3076.8331017826877),
    "hammer": (-274.856578, 12794.134825156867),
    "door": (-56.512833, 2880.5693087298737),
    "relocate": (-6.425911, 4233.877797728884),
}
_MAZES = {
    "maze2d-open-v0": (0.01, 20.66),
    "maze2d-umaze-v0": (0.94, 62.6),
    "maze2d-medium-v0": (5.77, 85.14),
    "maze2d-large-v0": (4.83, 191.99),
    "maze2d-umaze-v1": (23.85, 161.86),
    "maze2d-medium-v1": (13.13, 277.39),
    "maze2d-large-v1": (6.7, 273.99),
    "maze2d-eval-umaze-v1": (36.63, 141.4),
    "maze2d-eval-medium-v1": (13.07, 204.93),
    "maze2d-eval-large-v1": (16.4, 302.22),
    "maze2d-open-dense-v0": (11.17817, 27.166538620695782),
    "maze2d-umaze-dense-v0": (23.249793, 81.78995240126592),
    "maze2d-medium-dense-v0": (19.47762, 96.03474232952358),
    "maze2d-large-dense-v0": (27.38831, 215.09965671563742),
    "maze2d-umaze-dense-v1": (68.537689, 193.66285642381482),
    "maze2d-medium-dense-v1": (44.264742, 297.4552547777125),
    "maze2d-large-dense-v1": (30.569041, 303.4857382709002),
    "maze2d-eval-umaze-dense-v1": (56.95455, 178.21373133248397),
    "maze2d-eval-medium-dense-v1": (42.28578, 235.5658957482388),
    "maze2d-eval-large-dense-v1": (56.95455, 326.09647655082637),
    "bullet-maze2d-open-v0": (8.75, 64.15),
    "bullet-maze2d-umaze-v0": (32.46, 153.99),
    "bullet-maze2d-medium-v0": (14.87, 238.05),
    "bullet-maze2d-large-v0": (1.82, 285.92),
}
# Here and below, {a,b} stands for each of a and b, as in a shell.
_OTHERS = {
    (0.0, 1.0): [
        "antmaze",
        "antmaze-{umaze,umaze-diverse}-v{0,1,2}",
        "antmaze-{medium,large}-{play,diverse}-v{0,1,2}",
        "antmaze-eval-{umaze,umaze-diverse}-v0",
        "antmaze-eval-{medium,large}-{play,diverse}-v0",
        "Ant_maze_{u-maze,big-maze,hardest-maze}_noisy_multistart_{True,False}"
        "_multigoal_{True,False}_sparse{,_fixed}.hdf5",
        "Ant_maze_{umaze,medium,large}{,_eval}_noisy_multistart_{True,False}"
        "_multigoal_{True,False}_sparse.hdf5",
    ],
    (0.0, 4.0): [
        "kitchen",
        "kitchen-{complete,partial,mixed}-v0",
        "{mini_,}kitchen_microwave_kettle_light_slider-v0.hdf5",
        "kitchen_microwave_kettle_bottomburner_light-v0.hdf5",
    ],
    _MUJOCO["walker2d"]: ["walker_mixed.hdf5"],
    (0.01442, 2.89685): ["minigrid-fourrooms{,-random}-v0", "minigrid4rooms{,_random}.hdf5"],
    (-165.22, 24.42): ["flow-ring-{random,controller}-v0", "flow-ring-v0-{random,idm}.hdf5"],
    (118.67993, 330.03179): [
        "flow-merge-{random,controller}-v0",
        "flow-merge-v0-{random,idm}.hdf5",
    ],
    (-0.8503839912088142, 1023.5784385429523): ["carla-lane-v0", "carla_lane_follow_flat-v0.hdf5"],
    (-114.81579500772153, 2440.1772022247314): ["carla-town-v0", "carla_town_subsamp_flat-v0.hdf5"],
}


def _patterns() -> Iterator[tuple[str, References]]:
    """The files of MuJoCo, Bullet and Adroit v1 are named as their tasks are, but for a -v0."""
    qualities = "random,medium,expert,medium-replay,medium-expert"
    for robot, references in _MUJOCO.items():
        yield robot + "{,-v2,-v3,-v4,-v5}", references  # Gym's own names for the same task
        yield robot + "-{" + qualities + ",full-replay}-v{0,1,2}", references
        yield robot + "-{mixed,random-expert}-v0", references
    for robot, references in _BULLET.items():
        yield "bullet-" + robot + "-{" + qualities + "}-v0", references
    for hand, references in _ADROIT.items():
        yield hand + "{,-human,-human-longhorizon,-cloned,-expert}-v{0,1}", references
        yield hand + "-{v0_demos_clipped,v0_expert_clipped,demos-v0-bc-combined}.hdf5", references
    for task, references in _MAZES.items():
        maze, version = task.rsplit("-", 1)
        yield task, references
        reward = "" if maze.endswith("dense") else "-sparse"
        yield maze + reward + ("-v1" if version == "v1" else "") + ".hdf5", references
    yield from ((name, references) for references in _OTHERS for name in _OTHERS[references])


def _expanded(pattern: str) -> Iterator[str]:
    """
    >>> list(_expanded("pen{,-v0}"))
    ['pen', 'pen-v0']
    """
    choices = [part.split(",") for part in re.split("[{}]", pattern)]
    return map("".join, itertools.product(*choices))


def spelling(name: str) -> str:
    """D4RL itself writes one name with either kind of dash, and in either case."""
    return name.lower().replace("_", "-")


@functools.cache
def by_name() -> dict[str, set[References]]:
    """Each name, and also each without its version or `.hdf5`, which may leave several choices."""
    table: dict[str, set[References]] = {}
    for pattern, references in _patterns():
        for name in map(spelling, _expanded(pattern)):
            for key in (name, re.sub(r"(-v[0-9]|\.hdf5)$", "", name)):
                table.setdefault(key, set()).add(references)
    return table
