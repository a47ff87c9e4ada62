"""RLDS folders: what is read, which last row, and which damage is named."""

import json
import zlib

import numpy as np
import pytest
import robot_writers as write
from robot_writers import TEXT, example, features, image, sequence, tensor
from support import assert_same, everything, relative_peak_of_loading, sample_file

import episodic as ep
from episodic.formats import loading
from episodic.formats.options import LoadOptions

FIRST_SHARD, SECOND_SHARD = (f"toy-train.tfrecord-0000{n}-of-00002" for n in (0, 1))


def values(data, name):
    return np.asarray(data[name].values)


def load_one(folder, feature, *records, rows=2, **options):
    """A dataset whose steps have `x`. A record maps what follows "steps/x" in a key to its list."""
    payloads = [
        example({"steps/is_last": np.zeros(rows, bool)} | {f"steps/x{k}": v for k, v in r.items()})
        for r in records
    ]
    write.write_rlds(folder, {"is_last": tensor("bool"), "x": feature}, {"train": [payloads]})
    return ep.load(folder, last_row="step", **options)


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_by_the_standard_the_last_row_is_the_final_observation(tmp_path):
    data = ep.load(write.write_robot_rlds(tmp_path))
    assert data.lengths.tolist() == [4, 2, 3, 5] and data.final_obs_known.all()
    assert data[1]["action"].tolist() == [[1000.5], [1001.5]]
    assert data[1]["final_obs"]["state"] == 1002
    assert data[1]["final_obs"]["image"][0, 0].tolist() == [1, 2, 200]
    assert [episode["terminated"][-1] for episode in data] == [True, False, True, False]
    assert data.per_episode["about"]["id"].tolist() == [0, 1, 2, 3]


def test_a_real_last_action_without_is_last_is_a_step(tmp_path):
    data = ep.load(write.write_robot_rlds(tmp_path, is_last=False, last_action=7.0))
    assert data.lengths.tolist() == [5, 3, 4, 6] and not data.final_obs_known.any()
    assert data[0]["action"][-1] == 7 and data[0]["terminated"].tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("odd", [{"last_action": 7.0}, {"last_reward": 1.0}, {"is_last": False}])
def test_an_unsettled_last_row_must_be_chosen(tmp_path, odd):
    write.write_robot_rlds(tmp_path, **odd)
    for fields in (None, ["obs/state"]):
        with pytest.raises(ep.FormatError, match=r'last_row="step" if.*last_row="final_obs" if'):
            ep.load(tmp_path, fields=fields)
    assert ep.load(tmp_path, last_row="step").num_steps == 18
    assert ep.load(tmp_path, last_row="final_obs").num_steps == 14
    with pytest.raises(ValueError, match="last_row must be"):
        ep.load(tmp_path, last_row="final")


def test_one_odd_episode_unsettles_the_last_row(tmp_path):
    payloads = [example(write.robot_episode(e, 3, last_action=float(e == 2))) for e in range(3)]
    with pytest.raises(ep.FormatError, match="3 have is_last, 1 an action"):
        ep.load(write.write_rlds(tmp_path, write.ROBOT_STEPS, {"train": [payloads]}))


@pytest.mark.parametrize("part", [{"episodes": [1]}, {"split": "val"}])
def test_two_parts_of_a_dataset_are_never_told_to_have_different_last_rows(tmp_path, part):
    standard = example(write.robot_episode(0, 3))
    robot = example(write.robot_episode(1, 3, is_last=False, last_action=7.0))
    write.write_rlds(tmp_path, write.ROBOT_STEPS, {"train": [[standard, robot]], "val": [[robot]]})
    assert ep.load(tmp_path, episodes=[0]).metadata["last_row"] == "final_obs"
    with pytest.raises(ep.FormatError, match=r"unlike the dataset's first record.*last_row="):
        ep.load(tmp_path, **part)
    assert ep.load(tmp_path, last_row="step", **part).num_steps == 3


def test_an_episode_of_one_observation_is_left_out_with_a_warning(tmp_path):
    write.write_robot_rlds(tmp_path, rows=(3, 1, 4))
    with pytest.warns(UserWarning, match="numbered 1 .*episodes= counts records") as caught:
        assert ep.load(tmp_path).per_episode["about"]["id"].tolist() == [0, 2]
        assert ep.load(tmp_path, episodes=[2, 1, 0]).lengths.tolist() == [3, 2]
        assert len(ep.load(tmp_path, episodes=[1])) == 0
    assert [warning.filename for warning in caught] == [__file__] * 3


@pytest.mark.parametrize("name", ["features.json", "dataset_info.json"])
@pytest.mark.parametrize("format", [None, "rlds"])
def test_shards_without_their_description_say_what_is_missing(tmp_path, name, format):
    (write.write_robot_rlds(tmp_path / "1.0.0") / name).unlink()
    with pytest.raises(ep.FormatError, match=f"{name}.* is missing; download"):
        ep.load(tmp_path, format)


def test_train_is_the_default_split_and_others_are_named(tmp_path):
    write.write_robot_rlds(tmp_path / "1.0.0")
    assert ep.load(tmp_path, split="val").per_episode["about"]["id"].tolist() == [9]
    assert ep.load(tmp_path).metadata["split"] == "train"
    with pytest.raises(ep.FormatError, match=r"no split 'train\[:2\]'.*'train', 'val'.*episodes="):
        ep.load(tmp_path, split="train[:2]")
    write.write_robot_rlds(tmp_path / "1.1.0")
    with pytest.raises(ep.FormatError, match="several versions"):
        ep.load(tmp_path)


def test_only_the_shards_of_the_chosen_episodes_are_needed(tmp_path):
    (write.write_robot_rlds(tmp_path) / FIRST_SHARD).unlink()
    assert ep.load(tmp_path, episodes=[3]).lengths.tolist() == [5]
    with pytest.raises(ep.FormatError, match=f"{FIRST_SHARD} is missing.*episodes 0 to 1"):
        ep.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short in record 1"),
        (lambda data: data[:5], "cut short in record 0"),
        (lambda data: b"", "is empty"),
        (lambda data: write.record(example({})), "ends after 1 of its 2 records"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "record 0 does not match"),
        (lambda data: b"\1" + data[1:], "length of record 0"),
        (lambda data: data + data, "goes on after the 2 records"),
        (lambda data: write.LFS_POINTER, "git lfs pull"),
        (lambda data: write.with_checksum(bytes([255] * 8)) + data, "the most is 2 GiB"),
        (lambda data: write.record(b"text") * 2, "not a tf.train.Example"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, message):
    shard = write.write_robot_rlds(tmp_path) / SECOND_SHARD
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(ep.FormatError, match=f"{SECOND_SHARD}.*{message}"):
        ep.load(tmp_path, fields=["action"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filepathTemplate": "../{DATASET}"}, "outside its folder"),
        ({"filepathTemplate": "/{DATASET}"}, "outside its folder"),
        ({"filepathTemplate": "..\\{DATASET}"}, "outside its folder"),
        ({"filepathTemplate": "{DATASET.__class__}"}, "filepathTemplate has"),
        ({"filepathTemplate": "{SHARD_INDEX:>999999999}"}, "filepathTemplate has"),
        ({"shardLengths": [str(10**12)]}, "must add up"),
        ({"shardLengths": ["-1", "3"]}, "must add up"),
    ],
)
def test_what_a_split_declares_is_checked(tmp_path, change, message):
    info = write.write_robot_rlds(tmp_path) / "dataset_info.json"
    edit_json(info, lambda content: content["splits"][0].update(change))
    with pytest.raises(ep.FormatError, match=message):
        ep.load(tmp_path)


def test_array_record_is_refused_by_name(tmp_path):
    info = write.write_robot_rlds(tmp_path) / "dataset_info.json"
    edit_json(info, lambda content: content.update(fileFormat="array_record"))
    with pytest.raises(ep.FormatError, match=r"array_record.*--file_format=tfrecord"):
        ep.load(tmp_path)


def test_a_tensorflow_dataset_without_steps_is_no_rlds(tmp_path):
    write.write_robot_rlds(tmp_path)
    (tmp_path / "features.json").write_text(json.dumps(features({"image": image(2, 2, 3)})))
    with pytest.raises(ep.FormatError, match="not RLDS"):
        ep.load(tmp_path)


def test_deep_nesting_is_refused(tmp_path):
    feature = tensor("int64")
    for _ in range(40):
        feature = features({"a": feature})
    with pytest.raises(ep.FormatError, match="nested more than 32 deep"):
        load_one(tmp_path, feature, {})


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16"])
@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
def test_numbers_come_back_in_their_declared_type(tmp_path, dtype, encoding):
    given = np.array([[0, 1, 127], [128, -300, -(2**63)]]).clip(-999 if "f" in dtype else None, 999)
    given = given.astype(dtype)
    encode = {"bytes": bytes, "zlib": zlib.compress}.get(encoding)
    stored = [encode(row.tobytes()) for row in given] if encode else given
    data = load_one(tmp_path, tensor(dtype, 3, encoding=encoding), {"": stored})
    assert_same(values(data, "x"), given)


def test_a_sequence_in_a_step_is_padded_and_has_its_lengths_beside_it(tmp_path):
    first = {"/ragged_flat_values": [b"a", b"bc", b"d"], "/ragged_row_lengths_0": np.array([1, 2])}
    second = {"/ragged_flat_values": [], "/ragged_row_lengths_0": np.array([0, 0])}
    data = load_one(tmp_path, sequence(TEXT), first, second)
    assert values(data, "x").tolist() == [["a", ""], ["bc", "d"], ["", ""], ["", ""]]
    assert values(data, "x_length").tolist() == [1, 2, 0, 0]


def test_sequences_of_sequences_are_padded_at_each_level(tmp_path):
    lists = {"/ragged_flat_values": np.arange(1, 5), "/ragged_row_lengths_0": np.array([1, 2])}
    lists["/ragged_row_lengths_1"] = np.array([2, 1, 1])
    data = load_one(tmp_path, sequence(sequence(tensor("int64"))), lists)
    assert values(data, "x").tolist() == [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]
    assert values(data, "x_length_1").tolist() == [[2, 0], [1, 1]]


def test_a_tensor_of_unknown_sizes_is_padded_and_has_its_shapes_beside_it(tmp_path):
    lists = {"/value": [b"\1\2", b"\3\4"], "/shape": np.array([[1, 2], [2, 1]])}
    data = load_one(tmp_path, tensor("uint8", -1, -1, encoding="bytes"), lists)
    assert values(data, "x").tolist() == [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]
    assert values(data, "x_shape").tolist() == [[1, 2], [2, 1]]
    data = load_one(tmp_path, tensor("uint8", -1, encoding="bytes"), {"": [b"\1", b"\2\3"]})
    assert values(data, "x").tolist() == [[1, 0], [2, 3]]


def test_an_absent_optional_tensor_has_the_lowest_value_of_its_type(tmp_path):
    data = load_one(tmp_path, tensor("int8", optional=True), {}, {"": np.array([1, 2])})
    assert values(data, "x").tolist() == [-128, -128, 1, 2]
    with pytest.raises(ep.FormatError, match="steps/x: episode 0 lacks it"):
        load_one(tmp_path, tensor("int8"), {}, {"": np.array([1, 2])})


def test_pictures_are_told_by_their_bytes(tmp_path):
    gray = np.full((8, 6), 77, np.uint8)
    files = [write.picture_file(gray, "JPEG"), write.picture_file(np.dstack([gray] * 4))]
    assert_same(
        values(load_one(tmp_path, image(-1, -1, 3), {"": files}), "x"),
        np.full((2, 8, 6, 3), 77, np.uint8),
    )
    with pytest.raises(ep.FormatError, match=r"episode 0 has a picture of shape \(6, 8, 1\)"):
        load_one(tmp_path, image(-1, -1, 3), {"": [files[0], write.picture_file(gray.T.copy())]})


def test_a_sequence_of_pictures_is_a_stack_of_frames(tmp_path):
    files = [write.picture_file(frame) for frame in write.frames(1, 3)]
    lists = {"/ragged_flat_values": files, "/ragged_row_lengths_0": np.array([2, 1])}
    pixels = values(load_one(tmp_path, sequence(image(20, 20, 3)), lists), "x")[:, :, 0, 0]
    assert pixels.tolist() == [[[1, 0, 200], [1, 1, 200]], [[1, 2, 200], [0, 0, 0]]]


def test_values_outside_the_steps_go_to_per_episode(tmp_path):
    others = {"goal": image(20, 20, 3), "tags": sequence(TEXT), "kind": {"classLabel": {}}}
    payloads = [
        example(
            write.robot_episode(e, 3)
            | {"goal": [write.picture_file(write.frames(e, 1)[0])], "tags": [b"t"] * e}
            | {"kind": np.array(e)}
        )
        for e in range(3)
    ]
    write.write_rlds(tmp_path, write.ROBOT_STEPS, {"train": [payloads]}, others)
    labels = ep.load(tmp_path).per_episode
    assert labels["goal"][:, 0, 0, 0].tolist() == labels["tags_length"].tolist() == [0, 1, 2]
    assert labels["tags"].tolist() == [["", ""], ["t", ""], ["t", "t"]]
    assert ep.load(tmp_path, fields=["action"]).per_episode.keys() <= {"kind", "task"}


def test_an_unknown_kind_of_feature_can_be_left_out(tmp_path):
    feature = {"pythonClassName": "os.system", "translation": {}}
    with pytest.raises(ep.FormatError, match="steps/x: this kind of feature is not read"):
        load_one(tmp_path, feature, {})
    assert load_one(tmp_path, feature, {}, fields=["terminated"]).num_steps == 2


def test_the_older_form_of_features_is_read(tmp_path):
    def old(name, content):
        return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}

    expected = load_one(tmp_path, tensor("float32", 2), {"": np.arange(4.0)})
    steps = {
        "is_last": old("Tensor", {"shape": [], "dtype": "bool"}),
        "x": old("Tensor", {"shape": [2], "dtype": "float32", "encoding": "none"}),
    }
    episode = {"steps": old("Dataset", {"feature": old("FeaturesDict", steps), "length": None})}
    (tmp_path / "features.json").write_text(json.dumps(old("FeaturesDict", episode)))
    assert_same(ep.load(tmp_path, last_row="step"), expected)


@pytest.mark.parametrize(
    ("feature", "lists", "message"),
    [
        (tensor("float32", 3), {"": np.ones(5)}, "5 values there.*call for 6"),
        (tensor("float32"), {"": np.ones(2, int)}, "does not hold floats"),
        (tensor("int16", 2, encoding="bytes"), {"": [b"ab", b"cdefgh"]}, "bytes of shape"),
        (tensor("uint8", 2, encoding="zlib"), {"": [zlib.compress(bytes(10**7))] * 2}, "exceeds"),
        (tensor("uint8", -1, encoding="zlib"), {"": [zlib.compress(bytes(10**7))] * 2}, "exceeds"),
        (tensor("float32", 2**30, 2**30, optional=True), {}, "declares"),
        (
            sequence(tensor("float32", 0)),
            {"/ragged_flat_values": np.ones(0), "/ragged_row_lengths_0": np.array([2**30, 1])},
            "declares",
        ),
    ],
)
def test_values_that_do_not_fit_their_feature_are_refused(tmp_path, feature, lists, message):
    with pytest.raises(ep.FormatError, match=f"steps/x.*{message}"):
        load_one(tmp_path, feature, lists, max_bytes=10**6)


def test_loading_holds_little_more_than_what_it_reads(tmp_path):
    payload = example({"steps/is_last": np.arange(100) == 99, "steps/x": np.ones((100, 500))})
    steps = {"is_last": tensor("bool"), "x": tensor("float32", 500)}
    write.write_rlds(tmp_path, steps, {"train": [[payload] * 250]})
    assert relative_peak_of_loading(tmp_path) < 1.3
    data = ep.load(tmp_path)
    assert_same(loading.read(tmp_path, LoadOptions(scratch=str(tmp_path)), {}), data)


def test_the_sample_of_bridge_has_its_true_values():
    data = ep.load(sample_file("robots/rlds_octo_bridge/1.0.0"))
    assert data.lengths.tolist() == [10] * 4 and not values(data, "terminated").any()
    first = np.stack([episode["obs"]["image_0"][0] for episode in data])
    assert first.mean((1, 2, 3)) == pytest.approx([120.2048, 129.4648, 125.781, 119.0845], abs=1e-4)
    assert first[:, 0, 0].tolist() == [
        [64, 60, 48],
        [124, 110, 110],
        [122, 112, 103],
        [100, 80, 73],
    ]
    last_actions = [episode["action"][-1, 0] for episode in data]
    assert last_actions == pytest.approx([-0.0024193889, 0.0067408616, -0.000694285, 0.0046341363])
    assert values(data, "task")[-1] == "turn lever vertical to front"


@pytest.mark.filterwarnings("ignore:the records numbered 2 ")
def test_the_sample_of_every_feature_has_its_true_values():
    folder = sample_file("robots/rlds_made/1.0.0")
    assert ep.load(folder).lengths.tolist() == [4, 2]
    assert ep.load(folder, split="val").lengths.tolist() == [3]
    data = ep.load(folder, last_row="step")
    obs = {name: np.asarray(ragged.values) for name, ragged in data["obs"].items()}
    v = np.array([0, 1, 2, 3, 4, 10, 11, 12, 20])
    assert (obs["f64"][5, 0], obs["f64z"][5, 0]) == (10.100000381469727, 10.1)
    expected = {"f16": v + 0.5, "raw": -v, "neg": -v - 1, "u64": v.astype("u8") + np.uint64(2**63)}
    expected |= {"depth16": 1000 * v + 1, "depth32": (v + 0.1).astype("f4"), "png": 4 * v}
    for name, column in expected.items():
        assert obs[name].reshape(9, -1)[:, 0].tolist() == column.tolist(), name
    assert obs["arm/pose"][1].ravel().tolist() == [1 + j / 8 for j in range(6)]
    assert obs["objects"][:3].tolist() == [["", ""], ["cup", ""], ["cup", "cup"]]
    assert abs(obs["jpeg"].astype(int) - obs["png"]).mean() < 5


def test_features_that_are_empty_throughout_are_read(tmp_path):
    lists = {"/ragged_flat_values": [], "/ragged_row_lengths_0": np.array([0, 0])}
    for feature in (TEXT, image(4, 4, 3), tensor("uint8", 2, encoding="zlib")):
        assert load_one(tmp_path, sequence(feature), lists)["x"].values.shape[:2] == (2, 0)
    assert values(load_one(tmp_path, tensor("string", optional=True), {}), "x").tolist() == [""] * 2


@pytest.mark.filterwarnings("ignore:the records numbered")
def test_a_record_without_rows_is_left_out(tmp_path):
    write.write_robot_rlds(tmp_path, rows=(0, 3, 0, 2))
    assert ep.load(tmp_path).lengths.tolist() == [2, 1]
    assert ep.load(tmp_path, last_row="step").lengths.tolist() == [3, 2]


def test_a_long_instruction_is_not_held_for_each_step(tmp_path):
    lists = {
        "steps/is_last": np.arange(500) == 499,
        "steps/language_instruction": [b"a" * 999] * 500,
    }
    steps = {"is_last": tensor("bool"), "language_instruction": TEXT}
    data = ep.load(write.write_rlds(tmp_path, steps, {"train": [[example(lists)] * 140]}))
    assert data.nbytes < 10**7 and everything(data[:1], ep.Transitions())["task"][0] == "a" * 999
