"""A LeRobot folder that is incomplete, damaged or unsafe is refused by name."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from lerobot_samples import (
    CAMERA,
    TOP,
    add_feature,
    edit_info,
    edit_table,
    numbered,
    write_dataset,
    write_video,
)

import episodic as ep

VIDEO = f"videos/{CAMERA}/1.mp4"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {v: write_dataset(tmp_path_factory.mktemp("data"), v) for v in ("v2.1", "v3.0")}


@pytest.fixture
def v2(originals, tmp_path):
    return shutil.copytree(originals["v2.1"], tmp_path / "v2")


@pytest.fixture
def v3(originals, tmp_path):
    return shutil.copytree(originals["v3.0"], tmp_path / "v3")


def assert_refused(root, *phrases, **options):
    with pytest.raises(ep.FormatError) as caught:
        ep.load(root, **options)
    assert [phrase for phrase in phrases if phrase not in str(caught.value)] == [], caught.value


@pytest.mark.parametrize("name", [VIDEO, "data/0/1.parquet", EPISODES, "meta/tasks.parquet"])
def test_a_file_without_its_data_is_named(v3, name):
    content = (v3 / name).read_bytes()
    for damaged, advice in [(POINTER, "git lfs pull"), (b"", "again"), (content[:-200], "again")]:
        (v3 / name).write_bytes(damaged)
        assert_refused(v3, name, advice)
    (v3 / name).unlink()
    assert_refused(v3, "meta/episodes" if name == EPISODES else name, "download")


def test_a_video_that_is_cut_after_its_index_is_named(v2):
    write_video(v2 / VIDEO, numbered(range(9)), options={"movflags": "faststart"})
    (v2 / VIDEO).write_bytes((v2 / VIDEO).read_bytes()[:-20])
    assert_refused(v2, VIDEO, "not a whole MP4")


def test_a_short_video_is_named(v2, v3):
    write_video(v2 / VIDEO, numbered(range(8)))
    assert_refused(v2, VIDEO, "episode 1 needs 9 frames", "only 8", "episodes=")
    write_video(v3 / VIDEO, numbered(range(9)))
    assert_refused(v3, VIDEO, "episode 3 needs 7 frames", "only 6")


@pytest.mark.parametrize(("start", "phrase"), [(4.0, "only 0"), (2 / 30, "only 2 frames")])
def test_video_times_that_are_out_are_refused(v3, start, phrase):
    edit_table(v3 / EPISODES, {f"videos/{CAMERA}/from_timestamp": lambda _: [0, start, 0, 0.1]})
    assert_refused(v3, "0.mp4", phrase)


def test_a_video_at_another_rate_or_size_is_refused(v2):
    write_video(v2 / VIDEO, numbered(range(18)), fps=60)
    assert_refused(v2, VIDEO, "another rate")
    write_video(v2 / VIDEO, numbered(range(9), height=32))
    assert_refused(v2, CAMERA, "one size")


def test_videos_that_were_not_downloaded_are_not_silently_left_out(v3):
    shutil.rmtree(v3 / "videos")
    assert_refused(v3, "0.mp4 is missing", "fields=")


def test_a_camera_with_no_files_is_an_error_when_it_is_asked_for(v3):
    edit_info(v3, {"observation.images.side": {"dtype": "video", "shape": [64, 96, 3]}})
    with pytest.warns(UserWarning, match="side"):
        assert TOP in ep.load(v3, fields=["obs"])
    assert_refused(v3, "observation.images.side", fields=[TOP, "obs/images/side"])


def test_a_video_that_changes_after_loading_is_named(v3):
    data = ep.load(v3)
    (v3 / VIDEO).write_bytes(bytes((v3 / VIDEO).stat().st_size + 1))
    with pytest.raises(ep.FormatError, match=r"1\.mp4 has changed"):
        data[3]


def test_a_playlist_that_is_named_as_a_video_is_not_followed(v2):
    (v2 / VIDEO).write_text("ffconcat version 1.0\nfile 3.mp4\nfile 3.mp4\n")
    assert_refused(v2, VIDEO, "not a whole MP4")


@pytest.mark.parametrize("length", [2, 4, 10**11])
def test_rows_must_number_as_many_as_the_episode_list_says(v3, length):
    edit_table(v3 / EPISODES, {"length": lambda _: [5, 9, length, 7]})
    assert_refused(v3, "3 rows of episode 2" if length < 5 else "max_bytes", fields=["action"])


def test_a_list_of_episodes_that_was_cut_is_refused(v2):
    lines = (v2 / "meta/episodes.jsonl").read_text().splitlines()
    (v2 / "meta/episodes.jsonl").write_text("\n".join(lines[:3]))
    assert_refused(v2, "3 episodes of 4")
    (v2 / "meta/episodes.jsonl").write_text("\n".join(lines)[:-3])
    assert_refused(v2, "episodes.jsonl: line 4 is not JSON")


@pytest.mark.parametrize(
    ("key", "values_of", "phrase"),
    [
        ("x", lambda n: [None] * (len(n) - 1) + [1], "missing"),
        ("x", lambda n: n + 0.5, "does not fit int64"),
        ("x", lambda n: [[1] * (1 + number % 2) for number in n], "no array"),
        ("x", lambda n: [["one"]] * len(n), "text, not numbers"),
        ("task_index", lambda n: n * 0 + 7, "task_index 7"),
    ],
)
def test_a_bad_column_is_named_and_can_be_left_out(v2, key, values_of, phrase):
    add_feature(v2, key, {"dtype": "int64", "shape": [1]}, values_of)
    assert_refused(v2, key, phrase)
    assert len(ep.load(v2, fields=["obs"])) == 4


@pytest.mark.parametrize(
    ("entries", "phrase"),
    [
        ({"codebase_version": "v1.6"}, "v1.6"),
        ({"storage_format": "lance"}, "lance"),
        ({"fps": 0}, "fps"),
        ({"data_path": "../v2/data/0/000000.parquet"}, "outside its folder"),
        ({"data_path": "/{file_index}.parquet"}, "outside its folder"),
        ({"video_path": "..\\{video_key}"}, "outside its folder"),
        ({"data_path": "{file_index.__class__}"}, "may only name"),
        ({"data_path": "{}"}, "may only name"),
        ({"data_path": "{file_index:0999999999d}"}, "19 wide"),
        ({"data_path": "{file_index:{chunk_index}}"}, "19 wide"),
        ({"features": {"../v2": {"dtype": "video"}}}, "outside its folder"),
        ({"features": {"observation" + ".a" * 40: {"dtype": "int64"}}}, "32 parts"),
        ({"features": {"absent": {"dtype": "int64", "shape": [10**15]}}}, "no column absent"),
    ],
)
def test_what_info_json_declares_is_checked(v3, entries, phrase):
    edit_info(v3, **entries)
    assert_refused(v3, phrase)


@pytest.mark.parametrize("depth", [40, 10**6])
def test_deep_nesting_is_refused(v3, depth):
    (v3 / "meta/info.json").write_text("[" * depth + "]" * depth)
    assert_refused(v3, "meta/info.json", "nested more than 32")


def test_a_link_to_a_file_outside_the_folder_is_refused(v3, tmp_path):
    (v3 / VIDEO).rename(tmp_path / "outside.mp4")
    (v3 / VIDEO).symlink_to(tmp_path / "outside.mp4")
    assert_refused(v3, VIDEO, "leads out")


@pytest.mark.parametrize("name", ["videos", "data", "meta", VIDEO])
def test_part_of_a_dataset_may_be_linked_to_another_disk(v3, tmp_path_factory, name):
    expected, link = ep.load(v3).num_steps, v3 / name
    link.symlink_to(link.rename(tmp_path_factory.mktemp("disk") / link.name))
    assert len(np.asarray(ep.load(v3)["obs/images/top"].values)) == expected


def test_a_linked_folder_does_not_open_the_way_to_other_files(v3, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("private")
    (v3 / VIDEO).rename(elsewhere / "holiday.mp4")
    (v3 / "link").symlink_to(elsewhere)
    edit_info(v3, video_path="link/holiday.mp4")
    assert_refused(v3, "link/holiday.mp4", "leads out")


def test_wide_rows_are_refused_before_memory_is_given_to_them(v2):
    wide = {"dtype": "float64", "shape": [1000]}
    add_feature(v2, "wide", wide, lambda n: np.zeros((len(n), 1000)).tolist())
    assert_refused(v2, "wide", "max_bytes", max_bytes=100_000)


@pytest.mark.parametrize(("module", "extra"), [("pyarrow", "parquet"), ("av", "video")])
def test_a_missing_extra_names_its_install_command(v3, module, extra):
    code = f"import sys; sys.modules[{module!r}] = None; import episodic; episodic.load('.')[0]"
    result = subprocess.run([sys.executable, "-c", code], cwd=v3, capture_output=True, text=True)
    assert f'pip install ".[{extra}]"' in result.stderr


def test_a_download_without_meta_says_so(tmp_path):
    (tmp_path / "data/chunk-000").mkdir(parents=True)
    assert_refused(tmp_path, "meta/info.json is missing")
