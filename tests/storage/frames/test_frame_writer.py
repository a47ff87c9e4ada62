import collections
import errno
import itertools
import os

import numpy as np
import pytest
from interrupting import ctrl_c, run_until_line

import episodic as ep
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.column import FrameColumn, stored_bytes
from episodic.storage.frames.images import Jpeg
from episodic.storage.frames.joined import joined_store
from episodic.storage.frames.writer import FrameWriter

ONE_LANE = np.zeros(1, int)


def film(count, side=8, seed=0):
    """A background with one new pixel in each frame."""
    rng = np.random.default_rng(seed)
    frames = np.tile(rng.integers(0, 255, (side, side), np.uint8), (count, 1, 1))
    frames.reshape(count, -1)[:, :4] = np.arange(count, dtype=np.uint32)[:, None].view(np.uint8)
    return frames


def stacks_of(frames, depth=4, axis=0):
    rows = np.maximum(np.arange(len(frames))[:, None] + np.arange(1 - depth, 1), 0)
    return np.moveaxis(frames[rows], 1, axis + (axis >= 0))


def writer_for(values, settings, lanes=1, capacity=1000, folder=None):
    return FrameWriter(settings, "obs", values.shape[1:], values.dtype, lanes, capacity, folder)


def column_of(values, settings):
    writer = writer_for(values, settings)
    return writer.columns([writer.encode(values, ONE_LANE.repeat(len(values)))])[0]


@pytest.fixture(params=["memory", "folder"])
def folder(request, tmp_path):
    return tmp_path if request.param == "folder" else None


@pytest.mark.parametrize("codec", [None, "zstd", "png"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stacks_come_back_exactly_and_each_frame_is_stored_once(codec, axis, folder):
    values = np.stack([stacks_of(film(100, seed=lane), 4, axis) for lane in range(3)], 1)
    values = values.reshape(300, *values.shape[2:])
    writer = writer_for(values, ep.Frames(codec, axis), 3, folder=folder)
    lanes = np.tile(np.arange(3), 100)
    keys = np.concatenate([writer.encode(values[s], lanes[s]) for s in np.s_[:1, 1:1, 1:7, 7:]])
    assert len(np.unique(keys)) == 300
    np.testing.assert_array_equal(writer.decode([keys])[0], values)
    assert not folder or not os.listdir(folder)


def test_any_padding_or_shift_is_found():
    orders = [[0, 0, 0, 1], [0, 0, 1, 2], [2, 1, 0, 0], [0, 3, 4, 3], [4, 3, 5, 6], [3, 5, 6, 4]]
    values = film(7)[np.array(orders)]
    column = column_of(values, ep.Frames(stack_axis=0))
    assert column.store.count == 7
    np.testing.assert_array_equal(column, values)


@pytest.mark.parametrize(
    ("settings", "shape", "dtype", "message"),
    [
        (ep.Frames("jpeg"), (8, 8, 3), np.float32, "JPEG takes uint8"),
        (ep.Frames("png"), (8, 8, 3), np.uint16, "PNG takes"),
        (ep.Frames("png"), (4, 8, 8, 3), np.uint8, "a picture has shape"),
        (ep.Frames(stack_axis=2), (8, 8), np.uint8, "cannot be 2"),
        (ep.Frames(), (0, 8), np.uint8, "numbers"),
        ("zstd", (8, 8), np.uint8, "ep.Frames"),
    ],
)
def test_settings_that_do_not_fit_are_refused_by_name(settings, shape, dtype, message):
    with pytest.raises(ValueError, match=f"obs/top.*{message}"):
        FrameWriter(settings, "obs/top", shape, dtype, 1, 10)


@pytest.mark.parametrize("codec", [None, "zstd"])
@pytest.mark.parametrize("lanes", [3, 200])
def test_memory_stays_flat_with_a_stalled_lane_and_uneven_frames(codec, lanes, folder):
    rng, depth = np.random.default_rng(0), 1200 // lanes
    quiet = film(1, 48)
    writer = writer_for(quiet, ep.Frames(codec), lanes, 1200, folder)
    rings = [collections.deque(maxlen=depth) for _ in range(lanes)]
    sizes, snapshots = [], []
    for step in range(10 * depth):
        active = np.arange(step > depth // 2, lanes)
        values = quiet.repeat(len(active), 0)
        noisy = 48 if step // depth % 2 else 1
        values[:, :noisy] = rng.integers(0, 255, values[:, :noisy].shape)
        for lane, key, value in zip(active, writer.encode(values, active), values):
            rings[lane].append((key, value))
        if writer.wants_collection:
            keys, frames = map(np.array, zip(*itertools.chain(*rings)))
            writer.keep_only([keys])
            assert not writer.wants_collection
            sizes.append(writer.nbytes)
            snapshots = snapshots or [writer.columns([keys])[0], frames]
    np.testing.assert_array_equal(writer.decode([keys])[0], frames)
    np.testing.assert_array_equal(*snapshots)
    assert len(sizes) > 10 and max(sizes) < 2 * 1200 * quiet.nbytes
    if folder:
        files = {getattr(chunk, "file", None) for chunk in writer.table.chunks.values()} - {None}
        assert sum(file.filled for file in files) < 3 * 1200 * quiet.nbytes
    writer.erase_all_but([keys[:1]])
    assert writer.nbytes < 2.1 * quiet.nbytes
    np.testing.assert_array_equal(writer.decode([keys[:1]])[0], frames[:1])


@pytest.mark.parametrize("call", ["encode", "keep_only", "erase_all_but", "adopt"])
def test_an_interrupt_at_any_line_leaves_only_garbage(call, folder):
    values = stacks_of(film(30), 2)
    settings = ep.Frames("zstd", 0)
    source = column_of(values[:2], settings)
    for line in itertools.count():
        writer = writer_for(values, settings, capacity=16, folder=folder)
        keys = writer.encode(values[:23], ONE_LANE.repeat(23))[12:20]
        arguments = {"encode": (values[23:26], ONE_LANE.repeat(3)), "adopt": (source,)}

        def handler(writer=writer, keys=keys):
            assert (writer.columns([keys])[0][:] == values[12:20]).all()
            ctrl_c()

        def act(writer=writer, keys=keys, arguments=arguments):
            getattr(writer, call)(*arguments.get(call, ([keys],)))

        if not run_until_line(act, line, handler):
            break
        later = writer.encode(values[23:], ONE_LANE.repeat(7))
        writer.keep_only([keys, later])
        assert (writer.decode([keys])[0] == values[12:20]).all()
        assert (writer.decode([later])[0] == values[23:]).all()
    assert line > 20


EXACT = [ep.Frames(codec, axis) for codec in (None, "zstd", "png") for axis in (None, 0)]


@pytest.mark.parametrize("old", EXACT, ids=repr)
@pytest.mark.parametrize("new", EXACT, ids=repr)
def test_adopted_columns_keep_their_values_and_what_they_share(old, new):
    values = stacks_of(film(150))
    source = column_of(values, old)
    choices = [np.arange(149, 70, -1), np.array([100, 3, 100]), np.arange(0)]
    writer, reports = writer_for(values, new), []
    columns = [source.with_keys(source.keys[rows]) for rows in choices]
    keys = writer.adopt_all(columns, lambda *report: reports.append(report))
    for rows, decoded in zip(choices, writer.decode(keys)):
        np.testing.assert_array_equal(decoded, values[rows])
    np.testing.assert_array_equal(keys[0][49], keys[1][0])
    assert sum(done for done, _ in reports) == reports[0][1]


def test_jpeg_is_never_encoded_twice():
    values = np.random.default_rng(0).integers(0, 255, (70, 16, 16, 3), np.uint8)
    plain = column_of(values, ep.Frames("jpeg", quality=70))
    swapped = BlobStore(plain.store.blobs, Jpeg(fast_dct=True, bgr=True), (16, 16, 3), np.uint8)
    exact = column_of(values, ep.Frames("png"))
    for store in (plain.store, swapped, joined_store([plain.store, exact.store])):
        source = FrameColumn(plain.keys, store)
        writer = writer_for(values, ep.Frames("jpeg"))
        (adopted,) = writer.columns([writer.adopt(source)])
        np.testing.assert_array_equal(adopted, source)
        assert stored_bytes([adopted]) == stored_bytes([plain])


def test_a_folder_that_is_too_small_is_an_error_at_once(tmp_path):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, before[1]))
    try:
        with pytest.raises(OSError, match="frames need at least 64,000,000 bytes") as caught:
            writer_for(film(1), ep.Frames(), capacity=10**6, folder=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG
