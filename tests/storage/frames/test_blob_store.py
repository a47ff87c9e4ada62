import io
import os
import struct
import threading
import zlib

import numpy as np
import pytest
import simplejpeg
import zstandard
from PIL import Image

import episodic as ep
from episodic.primitives.helper_thread import num_threads
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.blobs import ArrayBlobs
from episodic.storage.frames.codecs import Raw, Zstd
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.files import FileBlobs
from episodic.storage.frames.images import Jpeg, Png


def noise(shape, dtype=np.uint8):
    return np.random.default_rng(0).uniform(1, 60000, shape).astype(int).astype(dtype)


def store_of(blobs, codec, shape, dtype=np.uint8):
    data = np.frombuffer(b"".join(blobs), np.uint8)
    return BlobStore(ArrayBlobs(data, np.cumsum([0, *map(len, blobs)])), codec, shape, dtype)


def encoded(frames, codec):
    encode = codec.encoder(frames.shape[1:], frames.dtype, None)
    return [encode(frame.tobytes()) for frame in frames]


@pytest.mark.parametrize(
    ("codec", "shape", "dtype"),
    [
        *[(codec, (), np.float64) for codec in (Raw(), Zstd())],
        *[(codec, (3, 5), np.float16) for codec in (Raw(), Zstd())],
        *[(codec, (200, 200, 3), np.uint8) for codec in (Raw(), Zstd(), Png())],
        *[(Png(), (6, 7, channels), np.uint8) for channels in (1, 2, 4)],
        *[(Png(), shape, np.uint16) for shape in [(6, 7), (6, 7, 1)]],
        *[(Png(), shape, np.float32) for shape in [(6, 7), (6, 7, 1), (1, 6, 7)]],
        (Png(), (3, 6, 7), np.uint8),
    ],
)
def test_exact_codecs_give_the_frames_in_arrays_of_their_own(codec, shape, dtype):
    frames = noise((5, *shape), dtype)
    column = FrameColumn(np.arange(1, 6), store_of(encoded(frames, codec), codec, shape, dtype))
    keys = [np.array([[5, 0], [1, 5]]), np.array([2, 1, 3]), np.zeros(0, int)]
    decoded = column.decode(keys)
    for each, result in zip(keys, decoded):
        np.testing.assert_array_equal(result, np.concatenate([frames[:1] * 0, frames])[each])
        assert result.dtype == dtype and result.flags.writeable and result.flags.c_contiguous
    assert not np.shares_memory(decoded[0], decoded[1])


def test_a_batch_decodes_each_distinct_frame_once():
    seen = []

    class Counting(Raw):
        def decode_into(self, blob, out):
            seen.append(bytes(blob))
            super().decode_into(blob, out)

    column = FrameColumn([1], store_of([b"a", b"b", b"c"], Counting(), (1,)))
    column.decode([np.array([1, 2, 1, 0]), np.array([2, 3])])
    assert sorted(seen) == [b"a", b"b", b"c"]


@pytest.mark.skipif(num_threads() < 2, reason="needs two cores")
def test_large_frames_are_decoded_side_by_side():
    both_inside = threading.Barrier(2)

    class Meeting(Raw):
        threads_pay_from = 0

        def decode_into(self, blob, out):
            both_inside.wait(10)
            super().decode_into(blob, out)

    frames = noise((2, 1 << 18))
    store = store_of(encoded(frames, Raw()), Meeting(), frames.shape[1:])
    np.testing.assert_array_equal(store.read(np.array([1, 2])), frames)


def test_jpeg_options_give_the_pixels_of_other_decoders():
    blob = simplejpeg.encode_jpeg(noise((16, 24, 3)), 90) + bytes(50)
    for codec, options in [
        (Jpeg(), {}),
        (Jpeg(fast_dct=True), {"fastdct": True}),
        (Jpeg(bgr=True), {"colorspace": "BGR"}),
    ]:
        expected = simplejpeg.decode_jpeg(blob, **options)
        assert (store_of([blob], codec, (16, 24, 3)).read(np.array([1])) == expected).all()
        first = store_of([blob], codec, (3, 16, 24)).read(np.array([1]))
        assert (first == expected.transpose(2, 0, 1)).all()


def test_a_png_with_a_palette_gives_its_colours():
    image, file = Image.fromarray(noise((6, 7, 3))).quantize(8), io.BytesIO()
    image.save(file, "PNG")
    frame = store_of([file.getvalue()], Png(), (6, 7, 3)).read(np.array([1]))[0]
    np.testing.assert_array_equal(frame, image.convert("RGB"))


@pytest.mark.parametrize("codec", [Raw(), Zstd(), Png(), Jpeg()])
@pytest.mark.parametrize("side", [8, 160])
def test_a_frame_that_is_damaged_or_of_another_shape_gives_its_key(codec, side):
    good = encoded(noise((8, side, side, 3)), codec)
    others = [encoded(noise((1, *shape)), codec)[0] for shape in [(side, 9, 3), (side, side)]]
    for bad in [b"", b"junk", good[0][: len(good[0]) // 2], *others]:
        with pytest.raises(FrameError) as caught:
            store_of([*good[:6], bad, good[7]], codec, (side, side, 3)).read(np.arange(9))
        assert caught.value.key == 7 and isinstance(caught.value, ep.FormatError)


def test_a_huge_declared_size_is_refused_before_it_is_allocated():
    png = bytearray(encoded(noise((1, 8, 8)), Png())[0])
    png[16:24] = struct.pack(">II", 10**6, 10**6)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(FrameError, match=r"\(1000000, 1000000, 1\)"):
        store_of([png], Png(), (8, 8)).read(np.array([1]))
    huge = zstandard.FRAME_HEADER + b"\xe0" + struct.pack("<Q", 10**15) + bytes(8)
    with pytest.raises(FrameError, match="1,000,000,000,000,000 bytes"):
        store_of([huge], Zstd(), (8, 8)).read(np.array([1]))
    with pytest.raises(ValueError, match="the most is"):
        store_of([b""], Png(), (10**6, 10**6))
    with pytest.raises(MemoryError, match="read fewer"):
        np.asarray(FrameColumn(np.ones(10**6, int), store_of([b""], Png(), (10**4, 10**4))))


@pytest.fixture
def in_files(tmp_path):
    paths = [tmp_path / f"{number}.bin" for number in range(1500)]
    for number, path in enumerate(paths):
        path.write_bytes(b"head" + np.int32([number, -number]).tobytes())
    blobs = FileBlobs(paths, np.arange(1500).repeat(2), [4, 8] * 1500, [4] * 3000)
    return paths, BlobStore(blobs, Raw(), (), np.int32)


def test_frames_are_read_from_many_files_and_a_changed_one_is_named(in_files):
    paths, store = in_files
    assert store.read(np.arange(2, 3001, 2)).tolist() == list(range(0, -1500, -1))
    paths[1].unlink()
    paths[2].write_bytes(b"head")
    os.utime(paths[3], (0, 0))
    for number, cause in [(1, "cannot be read"), (2, "has changed"), (3, "has changed")]:
        with pytest.raises(FrameError, match=rf"/{number}\.bin {cause}") as caught:
            store.read(np.array([1, 2 * number + 1]))
        assert caught.value.key == 2 * number + 1
    with pytest.raises(FrameError, match=r"2\.bin is too short"):
        FileBlobs(paths[2:3], [0], [2], [10**15])


@pytest.mark.parametrize("stack_axis", [None, 0, 1, -1])
def test_a_column_is_indexed_as_its_array_is(stack_axis):
    frames = noise((6, 4, 5))
    keys = np.arange(6) if stack_axis is None else np.arange(18).reshape(6, 3) % 5
    array = frames[keys]
    if stack_axis is not None:
        array = np.stack([frames[each] for each in keys.T], stack_axis + (stack_axis >= 0))
    column = FrameColumn(keys + 1, store_of(encoded(frames, Raw()), Raw(), (4, 5)), stack_axis)
    assert (column.shape, column.dtype, column.nbytes) == (array.shape, array.dtype, array.nbytes)
    s = np.s_
    for index in [
        *(2, -1, s[1:4], s[::-2], s[3:3], [], [4, 0, 4], [[1], [2]], np.arange(6) > 3, ..., None),
        *(s[1, 2], s[:, 1], s[[0, 1], [1, 2]], s[..., 0], s[1, :, [0, 1]], array > 9),
    ]:
        np.testing.assert_array_equal(column[index], array[index], strict=True)
    np.testing.assert_array_equal(list(column), np.asarray(column))
    with pytest.raises(IndexError):
        column[6]
    with pytest.raises(ValueError, match="from 0 to 6"):
        column.with_keys(keys + 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "gif"}, "codec must be"),
        ({"stack_axis": "first"}, "stack_axis must be"),
        ({"codec": "png", "quality": 90}, "only for"),
        ({"codec": "jpeg", "quality": 101}, "from 1 to 100"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ep.Frames(**options)
