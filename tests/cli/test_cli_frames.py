"""The commands on frames, and on folders of appended files."""

import h5py
import numpy as np
import pytest
from support import assert_same

import episodic as ep
from episodic.cli import main
from episodic.cli.figure import figure


def recorded(folder, shape=(32, 32, 3)):
    for _ in range(3):
        images = np.stack([np.full(shape, 20 * step, np.uint8) for step in range(11)])
        ep.append(
            folder, {"obs": {"image": images, "state": np.ones((11, 5))}, "reward": [1.0] * 10}
        )
    return str(folder)


@pytest.mark.parametrize("codec", [["zstd"], ["png"], ["jpeg", "--quality", "100"]])
def test_convert_encodes_the_images_and_info_shows_both_sizes(tmp_path, capsys, codec):
    folder, output = recorded(tmp_path / "demos"), str(tmp_path / "out.h5")
    assert main(["convert", folder, output, "--frames", *codec]) == 0
    assert ep.load(output)["obs/image"].values.store.codec.tag == codec[0]
    assert_same(ep.load(output), ep.load(folder))
    assert main(["info", output]) == main(["check", output]) == 0
    assert "uint8[32, 32, 3]  0.0 MB stored, 0.1 MB decoded" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--quality", "9"], ["--frames", "png", "--quality", "9"]])
def test_a_quality_needs_jpeg(tmp_path, capsys, flags):
    assert main(["convert", recorded(tmp_path / "demos"), str(tmp_path / "out.h5"), *flags]) == 2
    assert "quality" in capsys.readouterr().err


def test_check_names_a_bad_frame(tmp_path, capsys):
    path = tmp_path / "out.h5"
    main(["convert", recorded(tmp_path / "demos"), str(path), "--frames", "png"])
    with h5py.File(path) as file:
        column = file["steps/obs/image"]
        at = column["store/data"].id.get_offset() + column["store/offsets"][column["keys"][12] - 1]
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(b"broken")
    assert main(["check", str(path)]) == 1
    assert "obs/image in episode 1 at step 2" in capsys.readouterr().out


@pytest.mark.parametrize("shape", [(32, 32, 3), (3, 32, 32), (32, 32), (4, 32, 32), (2, 32, 32, 3)])
def test_plot_shows_a_strip_from_the_first_frame_to_the_last(tmp_path, shape):
    drawn = figure(ep.load(recorded(tmp_path, shape), mmap=True), 1, "demos")
    (strip,) = (image.get_array() for axes in drawn.axes for image in axes.images)
    assert strip.shape[:2] == (32, 8 * 32)
    assert (strip[:, 0].max(), strip[:, -1].max()) == (0, 180)
