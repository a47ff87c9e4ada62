"""Episodes written by hand in each layout, as the layout's own writer would.

An episode is a dict: `obs` has T + 1 rows, `action` and `reward` T, and `terminated` is one flag.
A layout is a dict from a file's name to its arrays, so that a test can add and drop keys.
"""

import numpy as np
from support import write_hdf5


def make_episodes(lengths, endings=(False,)):
    """Every value is different and none is zero, so a shifted or borrowed row shows."""
    episodes = []
    for number, length in enumerate(lengths):
        t = 1000.0 * (number + 1) + np.arange(length + 1)
        episodes.append(
            {
                "obs": np.stack([t, t + 0.5], 1),
                "action": -t[:-1, None],
                "reward": t[:-1] / 4,
                "terminated": endings[number % len(endings)],
            }
        )
    return episodes


def on_last(count, value=True):
    return (np.arange(count) == count - 1) & value


def after_zero(values):
    return np.concatenate([np.zeros_like(values[:1]), values])


def before_zero(values):
    return np.concatenate([values, np.zeros_like(values[:1])])


def joined(rows):
    return {key: np.concatenate([each[key] for each in rows]) for key in rows[0]}


def step_rows(episode, names):
    count = len(episode["reward"])
    values = [
        episode["obs"][:-1],
        episode["action"],
        episode["reward"],
        episode["obs"][1:],
        on_last(count, episode["terminated"]),
        on_last(count, not episode["terminated"]),
    ]
    return dict(zip(names.split(), values))


def d4rl_rows(episodes):
    names = "observations actions rewards next_observations terminals timeouts"
    return joined([step_rows(episode, names) for episode in episodes])


def our_rows(episodes):
    names = "obs action reward next_obs terminated truncated"
    return joined([step_rows(episode, names) for episode in episodes])


def ogbench_rows(episodes):
    rows = [
        {
            "observations": e["obs"],
            "actions": before_zero(e["action"]),
            "terminals": on_last(len(e["obs"])),
            "qpos": e["obs"],
        }
        for e in episodes
    ]
    return joined(rows)


def old_d3rlpy_rows(episodes):
    rows = [
        {
            "observations": e["obs"],
            "actions": before_zero(e["action"]),
            "rewards": after_zero(e["reward"]),
            "terminals": on_last(len(e["obs"]), e["terminated"]) * 1.0,
            "episode_terminals": on_last(len(e["obs"])) * 1.0,
        }
        for e in episodes
    ]
    return joined(rows) | {"discrete_action": False, "create_mask": False, "mask_size": 1}


def dreamer_rows(episode):
    count = len(episode["obs"])
    return {
        "observation": episode["obs"],
        "action": after_zero(episode["action"]),
        "reward": after_zero(episode["reward"]),
        "discount": 1.0 - on_last(count, episode["terminated"]),
        "is_first": np.arange(count) == 0,
        "is_terminal": on_last(count, episode["terminated"]),
    }


def home_made_rows(episode):
    rows = step_rows(episode, "obs action reward")
    return rows | {"done": on_last(len(episode["reward"]))}


def minari_rows(episode):
    rows = step_rows(episode, "observations actions rewards _ terminations truncations")
    del rows["_"]
    return rows | {"observations": episode["obs"]}


def robomimic_rows(episode):
    return step_rows(episode, "obs actions rewards next_obs dones")


def in_groups(pattern, rows_of):
    return lambda episodes: {
        ("data.hdf5", pattern.format(number)): rows_of(episode)
        for number, episode in enumerate(episodes)
    }


def in_files(rows_of):
    return lambda episodes: {
        (f"folder/{number}.npz", ""): rows_of(episode) for number, episode in enumerate(episodes)
    }


def in_one(name, rows_of):
    return lambda episodes: {(name, ""): rows_of(episodes)}


# Each gives the arrays by file and group.
LAYOUTS = {
    "d4rl": in_one("data.hdf5", d4rl_rows),
    "d4rl npz": in_one("data.npz", d4rl_rows),
    "steps": in_one("data.npz", our_rows),
    "steps hdf5": in_one("data.hdf5", our_rows),
    "steps folder": in_files(lambda episode: our_rows([episode])),
    "home-made folder": in_files(home_made_rows),
    "ogbench": in_one("data.npz", ogbench_rows),
    "d3rlpy": in_one("data.hdf5", old_d3rlpy_rows),
    "dreamer": in_files(dreamer_rows),
    "minari": in_groups("episode_{}/", minari_rows),
    "robomimic": in_groups("data/demo_{}/", robomimic_rows),
}


def write_layout(folder, groups):
    """Returns the path to load."""
    files = {}
    for (name, prefix), arrays in groups.items():
        files.setdefault(name, {}).update({prefix + key: value for key, value in arrays.items()})
    for name, arrays in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".npz"):
            np.savez(folder / name, **arrays)
        else:
            write_hdf5(folder / name, arrays)
    return folder / next(iter(files)).split("/")[0]
