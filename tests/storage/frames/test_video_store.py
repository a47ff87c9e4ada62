"""Any frame of a video, in any order, is the one that FFmpeg gives when it plays the file."""

import pickle
import random
import struct
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from lerobot_samples import ENCODINGS, decoded_by_ffmpeg, number_shown, numbered, write_video

import episodic as ep
from episodic.formats.containers.mp4.reader import read_table, table_by_ffmpeg
from episodic.formats.containers.mp4.writer import Mp4Writer
from episodic.storage.frames import video_decoder
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.files import FileBlobs
from episodic.storage.frames.video import VideoStore

COUNT = 90


def column_of(path):
    table = read_table(path)
    packets = FileBlobs([path], 0 * table.sizes, table.offsets, table.sizes)
    store = VideoStore(packets, table.leads(), table.setups, table.setup_numbers)
    return FrameColumn(table.shown_packets() + 1, store)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("videos"), numbered(np.arange(COUNT))
    frames[:, 16:] = np.random.default_rng(0).integers(0, 256, (48, 96, 3))
    return {name: write_video(folder / name, frames, name) for name in ENCODINGS}


@pytest.fixture(params=ENCODINGS)
def video(request, videos):
    return videos[request.param]


def test_frames_are_ffmpegs_in_any_order(video):
    column, expected, rng = column_of(video), decoded_by_ffmpeg(video), np.random.default_rng(0)
    assert number_shown(expected).tolist() == list(range(COUNT))
    reads = [rng.integers(COUNT, size=size) for size in (1, 1, 2, 3, 5, 40) * 3]
    reads += [[row] for row in (*range(COUNT), *range(30, 0, -1))]
    reads += [np.arange(start, start + 7) for start in range(0, COUNT - 7, 5)]
    for rows in reads:
        np.testing.assert_array_equal(column[rows], expected[rows])


def test_the_index_gives_the_table_that_ffmpeg_finds(video):
    with open(video, "rb") as file:
        theirs, ours = table_by_ffmpeg(file), read_table(video)
    for our_column, their_column in zip(ours[:-1], theirs[:-1]):
        np.testing.assert_allclose(our_column, their_column)
    assert ours.setups[0].extradata == theirs.setups[0].extradata


def test_a_pickle_of_a_few_frames_holds_only_the_packets_that_they_need(video):
    column = column_of(video)
    for rows in ([11], [10, 23, 50], [89, 0]):
        copy = pickle.loads(pickle.dumps(column.chosen(np.array(rows))))
        assert copy.store.count < COUNT // 2
        np.testing.assert_array_equal(copy, column[rows])


@pytest.mark.parametrize("encoding", ["h264 with B-frames", "hevc", "av1"])
def test_reading_in_order_decodes_each_packet_once(videos, encoding, monkeypatch):
    column, fed, feed = column_of(videos[encoding]), [], video_decoder.Decoder.feed
    monkeypatch.setattr(
        video_decoder.Decoder, "feed", lambda self, blob: (fed.append(blob), feed(self, blob))
    )
    monkeypatch.setattr("episodic.storage.frames.column.PIECE", 6 * column.store.frame_bytes)
    data = ep.Episodes({"obs": column}, [0, COUNT])
    assert not fed
    recoded = data.with_frames({"obs": ep.Frames("zstd")})
    # Open groups, which this HEVC has, may need the group before them again.
    assert len(fed) < 1.3 * COUNT if encoding == "hevc" else len(fed) == COUNT
    np.testing.assert_array_equal(recoded["obs"].values, decoded_by_ffmpeg(videos[encoding]))


def test_threads_read_at_once(videos):
    column = column_of(videos["h264 with B-frames"])
    reads = np.random.default_rng(0).integers(COUNT, size=(60, 3))
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(map(number_shown, pool.map(column.take, reads))), reads)


def test_a_batch_keeps_its_memory_while_any_view_of_it_lives(videos):
    column, rows = column_of(videos["h264"]), np.zeros(500, int)
    first = column[rows]
    address, view = first.ctypes.data, memoryview(first[7:][0].T)
    del first
    assert column[rows + 1].ctypes.data != address and number_shown(np.array(view).T) == 0
    del view
    batches = [column[rows + 2] for _ in range(4)]
    assert address in [batch.ctypes.data for batch in batches] and batches[0].flags.writeable


def test_a_fragmented_file_is_read(tmp_path):
    options = {"movflags": "frag_keyframe+empty_moov"}
    path = write_video(tmp_path / "v", numbered(range(20)), "h264 with B-frames", options=options)
    assert number_shown(column_of(path)).tolist() == list(range(20))


@pytest.mark.parametrize("shift", [-3, 3])
def test_edits_delay_frames_or_hide_them(videos, tmp_path, shift):
    with av.open(str(videos["h264"])) as source, av.open(str(tmp_path / "cut.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux(video=0))[:10]:
            packet.pts, packet.dts = packet.pts + shift * 512, packet.dts + shift * 512
            packet.stream = stream
            cut.mux(packet)
    shown, table = np.arange(max(0, -shift), 10), read_table(tmp_path / "cut.mp4")
    np.testing.assert_array_equal(number_shown(column_of(tmp_path / "cut.mp4")), shown)
    np.testing.assert_allclose(table.seconds[table.shown_packets()], (shown + shift) / 30)


@pytest.mark.parametrize("fps", [30, 29.97, 0.5])
@pytest.mark.parametrize("encoding", ["av1", "h264 with B-frames", "hevc"])
def test_ffmpeg_plays_the_packets_that_we_copy(videos, encoding, fps, tmp_path):
    column = column_of(videos[encoding])
    with open(tmp_path / "copy.mp4", "wb") as file:
        writer = Mp4Writer(file, column.store.setups[0], fps)
        for _ in range(2):
            packets = column.store.packets.read(np.arange(1, COUNT + 1))
            writer.add(packets, column.keys.argsort(), column.store.leads == 0)
        writer.finish()
    np.testing.assert_array_equal(decoded_by_ffmpeg(tmp_path / "copy.mp4"), [*column, *column])
    with av.open(str(tmp_path / "copy.mp4")) as container:
        times = [frame.time for frame in container.decode(video=0)]
    np.testing.assert_allclose(times, np.arange(2 * COUNT) / fps)


@pytest.mark.parametrize("encoding", ["av1", "h264", "hevc"])
def test_a_packet_of_zeros_is_an_error(videos, encoding, tmp_path):
    table, content = read_table(videos[encoding]), bytearray(videos[encoding].read_bytes())
    start, size = table.offsets[21], table.sizes[21]
    content[start : start + size] = bytes(size)
    (tmp_path / "v").write_bytes(content)
    column = column_of(tmp_path / "v")
    with pytest.raises(ep.FormatError, match="does not decode"):
        column.store.read(np.array([22]))
    assert number_shown(column[3]) == 3


def test_a_damaged_index_gives_a_table_or_a_value_error(videos, tmp_path):
    content, rng, refused = videos["h264 with B-frames"].read_bytes(), random.Random(0), 0
    start = content.rindex(b"moov") - 4
    for _ in range(300):
        damaged = bytearray(content)
        value = rng.choice([0, 1, 2**31 - 1, 2**32 - 1, rng.getrandbits(8)])
        struct.pack_into(">I", damaged, rng.randrange(start, len(content) - 4), value)
        (tmp_path / "v").write_bytes(damaged)
        try:
            table = read_table(tmp_path / "v")
        except ValueError:
            refused += 1
        else:
            assert (table.offsets + table.sizes <= len(content)).all()
    assert refused > 30
