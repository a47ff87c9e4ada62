"""Strategies, builders and assertions that the tests share."""

import itertools
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import strategies as st
from model import Model, OneOf

import episodic as ep
from episodic.primitives import nest

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared" / "data"
NAMES = ["obs", "action", "reward", "terminated", "truncated", "next_obs", "timestep", "step_id"]


def sample_file(name):
    """The path of a public data file. The test is skipped if the file is absent."""
    if not (DATA / name).exists():
        pytest.skip(f"the public data file {name} is not beside the project")
    return DATA / name


def field_lists(names=NAMES):
    return st.none() | st.lists(st.sampled_from(names), min_size=1, unique=True)


@st.composite
def windows(draw):
    length = draw(st.integers(1, 5))
    cross = draw(st.integers(0, 3)) == 0
    pad = None if cross else draw(st.sampled_from([None, "zero", "edge"]))
    fields = draw(field_lists([name for name in NAMES if name != "next_obs" or not cross]))
    if fields and draw(st.booleans()):
        longer = {name: name == "obs" and not cross for name in fields}
        fields = {name: length + longer[name] - draw(st.integers(0, length - 1)) for name in fields}
    return ep.Windows(
        length,
        pad=pad,
        before=draw(st.integers(0, length - 1)),
        after=draw(st.none() | st.integers(0, length)) if pad else None,
        stride=draw(st.sampled_from([1, 1, 2, 3])),
        fields=fields,
        cross_episodes=cross,
    )


@st.composite
def transitions(draw):
    n_step = draw(st.sampled_from([1, 1, 2, 3, 10]))
    gamma = 0.5 if n_step > 1 else draw(st.sampled_from([None, 0.5]))
    return ep.Transitions(n_step, gamma, draw(st.none() | st.integers(1, 3)), draw(field_lists()))


def offsets(prefix=""):
    steps = st.lists(st.integers(-3, 3), min_size=1, max_size=3)
    fields = st.dictionaries(st.sampled_from(NAMES), steps, min_size=1, max_size=3)
    return st.builds(ep.Offsets, fields, st.sampled_from([None, "zero", "edge"]), st.just(prefix))


@st.composite
def goals(draw):
    kinds = draw(st.sets(st.sampled_from(["anchor", "future", "final", "random"]), min_size=1))
    shares = {"future": 0} | dict.fromkeys(kinds, 1)
    return ep.Goals(**shares, gamma=draw(st.sampled_from([None, 0.5])))


def views():
    whole = st.builds(ep.WholeEpisodes, field_lists(), st.booleans())
    return windows() | transitions() | whole | offsets()


@st.composite
def view_lists(draw):
    """A view, which offsets and goals may follow."""
    followers = [offsets("chunk_"), goals()]
    return [draw(views()), *(draw(each) for each in followers if draw(st.integers(0, 2)) == 0)]


def model_of(lengths, endings=("truncated",), discounts=False):
    """Finished episodes in one lane. An ending is "terminated" or "truncated", with a "?" after
    it if the final observation is unknown. "flagged" is truncated, but has `terminated` set on its
    first step."""
    model, ids = Model(discounts=discounts), itertools.count()
    for number, (length, ending) in enumerate(zip(lengths, itertools.cycle(endings))):
        model.start(0, number)
        for t in range(length):
            last, step_id = t == length - 1, next(ids)
            terminated = last if "terminated" in ending else ending == "flagged" and t == 0
            model.add(
                0, step_id, step_id % 5 + 1, 0.5 ** (t % 2), terminated, last, "?" not in ending
            )
    return model


def nested(length, first=0):
    """An episode with nested fields, whose values count its steps from `first`."""
    t = np.arange(first, first + length + 1)
    return {
        "obs": {
            "image": np.ones((length + 1, 2, 2), np.uint8) * t[:, None, None].astype(np.uint8),
            "pair": (t, t / 2),
        },
        "action": t[:-1],
        "reward": np.ones(length, np.float32),
        "infos": {"deep": {"x": t[:-1]}},
    }


def source_of(model, kind):
    return as_kind(model.as_episodes(), kind)


def as_kind(data, kind):
    """The episodes as they are, or in a `Buffer` with the same ids. The kinds "... of frames" hold
    their observations as frames, and "buffer in a folder" holds its fields in files."""
    frames = {"obs": ep.Frames()} if "frames" in kind and "obs" in data else {}
    if kind.startswith("episodes"):
        return data.with_frames(frames) if frames else data
    folder = tempfile.gettempdir() if "folder" in kind else None
    buffer = ep.Buffer(data.num_steps, frames=frames, folder=folder)
    buffer.extend(data)
    return buffer


def feed(buffer, observations, end=None):
    """One episode through these observations, with reward 1. `end` names its last flag."""
    buffer.start(observations[0])
    for t, obs in enumerate(observations[1:], 2):
        last = t == len(observations)
        buffer.add(0, obs, 1.0, last and end == "terminated", last and end == "truncated")
    return buffer


def everything(source, view, **options):
    """The batch at every eligible anchor, oldest first."""
    sampler = ep.Sampler(source, view, **options)
    return sampler.get(sampler.ids())


def assert_batch(batch, expected):
    """Each row is what the model reads at its id, and the arrays are the user's own."""
    leaves = nest.flatten(batch).values()
    arrays = [leaf.values if isinstance(leaf, ep.Ragged) else leaf for leaf in leaves]
    assert all(array.flags.writeable and array.flags.c_contiguous for array in arrays)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))
    for row, step_id in enumerate(batch["id"].tolist()):
        found = nest.map_leaves(lambda leaf, row=row: leaf[row].tolist(), batch)
        wanted = expected[step_id]
        for name, value in wanted.items():
            if isinstance(value, OneOf):
                assert tuple(found.pop(key) for key in value.keys) in value.options, step_id
                continue
            is_padded = "length" in wanted and "mask" in wanted
            if is_padded and name in [*NAMES, "discount", "mask"]:
                fill = [-1 if name == "step_id" else 0]
                value = value + fill * (batch["length"].max() - len(value))
            assert found.pop(name) == value, (name, step_id)
        assert set(found) <= {"id", "weight"}


def assert_frequencies(drawn, probabilities):
    """Only possible values are drawn, each within five standard deviations of its expectation."""
    counts = dict(zip(*(part.tolist() for part in np.unique(drawn, return_counts=True))))
    assert all(probabilities.get(value, 0) > 0 for value in counts)
    for value, chance in probabilities.items():
        expected = chance * np.size(drawn)
        assert abs(counts.get(value, 0) - expected) <= 5 * np.sqrt(expected * (1 - chance)) + 3


def as_seen(value):
    """`Episodes` or a `Ragged` as a nest of what its public methods show."""
    if isinstance(value, ep.Ragged):
        return {"values": np.asarray(value.values), "offsets": value.offsets}
    if not isinstance(value, ep.Episodes):
        return value
    known = np.flatnonzero(value.final_obs_known).tolist()
    return {
        "fields": {name: nest.map_leaves(as_seen, value[name]) for name in value.fields},
        "first episode": value[0] if len(value) else None,  # shows which nests are tuples
        "offsets": value.offsets,
        "first timesteps": value.locate(value.offsets[:-1])[1],
        "final_obs_known": value.final_obs_known,
        "final_obs": {str(index): value[index]["final_obs"] for index in known},
        "per_episode": value.per_episode,
        "metadata": value.metadata,
    }


def assert_same(a, b):
    """Two nests, which may hold `Episodes`, with equal structure, dtypes and values."""
    a, b = (nest.flatten(nest.map_leaves(as_seen, each)) for each in (a, b))
    assert a.keys() == b.keys()
    for path in a:
        np.testing.assert_array_equal(a[path], b[path], str(path), strict=True)


def flat_arrays(count=6):
    """A small D4RL file's arrays: an episode that terminates, then one that times out."""
    obs = np.arange(2.0 * count, dtype=np.float32).reshape(count, 2)
    return {
        "observations": obs,
        "next_observations": obs + 2,
        "actions": -obs[:, :1],
        "rewards": np.ones(count, np.float32),
        "terminals": np.arange(count) == 1,
        "timeouts": np.arange(count) == count - 1,
    }


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, value in arrays.items():
            if value is not None:
                file.create_dataset(name, data=value, **options if np.ndim(value) else {})
    return path


def output_of(arguments, folder=None):
    """What Python prints in a process of its own, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=folder)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    return done.stdout


def run_python(code, *arguments):
    return output_of(["-c", textwrap.dedent(code), *arguments])


PEAK = """
    import sys
    import episodic as ep

    def status(key):
        (line,) = (line for line in open("/proc/self/status") if line.startswith(key))
        return int(line.split()[1]) * 1024

    ep.load(sys.argv[1], episodes=[0])
    before = status("VmRSS")
    nbytes = ep.load(sys.argv[1]).nbytes
    print((status("VmHWM") - before) / nbytes)
"""


def relative_peak_of_loading(path):
    """The most resident memory that a load adds, over the size of what it gives."""
    if sys.platform != "linux":
        pytest.skip("it reads the peak as Linux reports it")
    return float(run_python(PEAK, path))


def run_example(name, folder, *arguments):
    return output_of([ROOT / "examples" / name, *arguments], folder)
