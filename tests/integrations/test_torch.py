import copy
import itertools
import multiprocessing
import pickle
import sys

import numpy as np
import pytest
import torch
from support import assert_same, feed, model_of, nested
from torch.utils.data import DataLoader

import episodic as ep
from episodic.integrations.torch import SamplerDataset, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


def sampler(**options):
    return ep.Sampler(model_of([60, 43]).as_episodes(), ep.Transitions(), **{"seed": 0} | options)


def ids_of(loader):
    return [tuple(batch["id"].tolist()) for batch in loader]


def test_tensors_share_a_batchs_memory():
    data = ep.Episodes.from_list([nested(3)])
    batch = ep.Sampler(data, ep.Windows(2)).sample(4)
    tensors = to_torch(batch)
    assert tensors["obs"]["pair"][1].data_ptr() == batch["obs"]["pair"][1].ctypes.data
    assert to_torch(batch, "meta")["obs"]["image"].is_meta
    to_torch(data["reward"].values).zero_()
    assert data.returns().tolist() == [3]


@pytest.mark.parametrize(
    ("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_two_workers_over_two_epochs_give_four_reproducible_streams(context, persistent):
    def streams(context):
        dataset = SamplerDataset(sampler(), 16, num_batches=2)
        loader = DataLoader(
            dataset,
            None,
            num_workers=2,
            multiprocessing_context=context,
            persistent_workers=persistent,
        )
        return ids_of(loader) + ids_of(loader)

    first = streams(context)
    assert len(set(first)) == 4 and first == streams("fork")


def test_ranks_differ_and_an_endless_pass_can_be_resumed():
    def first_batches(rank, epoch):
        dataset = SamplerDataset(sampler(), 16, rank=rank, world_size=2)
        dataset.set_epoch(epoch)
        return ids_of(itertools.islice(DataLoader(dataset, None), 50))

    assert len({*first_batches(0, 0), *first_batches(1, 0), *first_batches(0, 1)}) == 150
    assert first_batches(1, 7) == first_batches(1, 7)


@pytest.mark.parametrize(("workers", "ranks"), [(0, 1), (2, 1), (2, 3)])
def test_an_epoch_is_shared_out_exactly(workers, ranks):
    datasets = [
        SamplerDataset(sampler(seed=rank), 10, epochs=True, seed=5, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    epochs = [
        [ids_of(DataLoader(each, None, num_workers=workers)) for each in datasets] for _ in range(2)
    ]
    for shares in epochs:
        assert sorted(i for share in shares for batch in share for i in batch) == list(range(103))
        assert {len(share) for share in shares} == {len(datasets[0])}
    assert epochs[0] != epochs[1]


def test_what_a_copy_would_get_wrong_is_refused():
    for each in (
        sampler(by=ep.Prioritized()),
        ep.Sampler(feed(ep.Buffer(9), [0, 1]), ep.Transitions()),
    ):
        assert len(ids_of(DataLoader(SamplerDataset(each, 2, 3), None))) == 3
        with pytest.raises(ValueError, match="num_workers=0"):
            ids_of(DataLoader(SamplerDataset(each, 2, 3), None, num_workers=1))


def flat(batches):
    return [each for batch in batches for each in batch]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batches_seen", [1, 999])
def test_epochs_stay_whole_after_one_rank_has_looked_at_batches(workers, batches_seen):
    loaders = [
        DataLoader(
            SamplerDataset(sampler(seed=rank), 10, epochs=True, rank=rank, world_size=2),
            None,
            num_workers=workers,
        )
        for rank in range(2)
    ]
    assert ids_of(itertools.islice(loaders[0], batches_seen))
    for _ in range(2):
        assert sorted(flat(ids_of(loaders[0]) + ids_of(loaders[1]))) == list(range(103))


def test_a_worker_that_missed_a_pass_joins_the_next_one():
    dataset = SamplerDataset(sampler(), 10, epochs=True)
    passes = [flat(ids_of(DataLoader(dataset, None, num_workers=count))) for count in (1, 2, 0, 2)]
    assert all(sorted(ids) == list(range(103)) for ids in passes)
    assert len(set(map(tuple, passes))) == 4
    dataset.set_epoch(1)
    assert flat(ids_of(DataLoader(dataset, None))) == passes[1]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_to_new_batches_on_each_pass(copied):
    dataset = SamplerDataset(sampler(), 16, num_batches=2)
    first = ids_of(DataLoader(dataset, None, num_workers=2))
    ours, theirs = (DataLoader(each, None, num_workers=2) for each in (dataset, copied(dataset)))
    later = ids_of(theirs) + ids_of(theirs)
    assert len({*first, *later}) == 6 and later == ids_of(ours) + ids_of(ours)


def run_rank(dataset, rank, folder):
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    loaders = [
        DataLoader(dataset, None, num_workers=2),
        DataLoader(dataset, None),
        DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn"),
    ]
    passes = [ids_of(loader) for loader in loaders]
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps((len(dataset), passes)))
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names the loopback interface")
def test_a_dataset_made_before_the_process_group_is_shared_out(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dataset, fork = SamplerDataset(sampler(), 10, epochs=True), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(dataset, rank, tmp_path)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    found = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)]
    for first, second in zip(found[0][1], found[1][1], strict=True):
        assert sorted(flat(first + second)) == list(range(103))
        assert len(first) == len(second) == found[0][0] == 6
    alone = SamplerDataset(sampler(), 10, epochs=True, rank=1, world_size=2)
    assert found[1][1] == [ids_of(DataLoader(alone, None)) for _ in range(3)]


@pytest.mark.parametrize(("drop_last", "batches"), [(False, 5), (True, 4)])
def test_an_epoch_leaves_out_episodes_of_weight_zero(drop_last, batches):
    dataset = SamplerDataset(sampler(by=[0, 1]), 10, epochs=True, drop_last=drop_last)
    seen = ids_of(DataLoader(dataset, None))
    assert len(dataset) == len(seen) == batches and min(flat(seen)) >= 60


def test_any_layout_of_numbers_becomes_a_tensor_and_text_stays():
    numbers = np.arange(4.0)
    records = np.array([(1, number) for number in numbers], "u1,f8")
    batch = {"flipped": numbers[::-1], "swapped": numbers.astype(">f8"), "field": records["f1"]}
    texts = {
        "array": np.array(["a"]),
        "objects": np.array(["a"], object),
        "str": "a",
        "list": ["a"],
    }
    tensors = to_torch(to_torch(batch | texts))
    assert all(tensors[name].tolist() == values.tolist() for name, values in batch.items())
    assert all(tensors[name] is text for name, text in texts.items())
    ragged = to_torch({"reward": ep.Ragged.from_list([[1, 2], [3]])})["reward"]
    assert (ragged.values.tolist(), ragged.offsets.tolist()) == ([1, 2, 3], [0, 2, 3])


@pytest.mark.parametrize("workers", [0, 1])
def test_ragged_batches_and_text_pass_through_a_loader(workers):
    data = ep.Episodes.from_list([{"reward": [1.0, 2.0]}, {"reward": [3.0]}])
    view = ep.WholeEpisodes(ragged=True, fields=["reward", "task"])
    each = ep.Sampler(data.with_per_episode(task=["push", "pull"]), view)
    dataset = SamplerDataset(each, 2, epochs=True, shuffle=False)
    (batch,) = DataLoader(dataset, None, num_workers=workers)
    assert batch["task"].tolist() == ["push", "pull"]
    assert torch.equal(batch["reward"].offsets, torch.tensor([0, 2, 3]))
    assert batch["reward"].values.tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_are_taken_as_priorities(dtype):
    each = sampler(by=ep.Prioritized(epsilon=0))
    errors = (torch.arange(103) == 7).to(dtype)[:, None].requires_grad_()
    assert each.update(torch.arange(103), errors) == 103
    assert set(each.sample(20)["id"]) == {7}


def test_tensors_are_taken_as_steps_and_saved_as_arrays(tmp_path):
    buffer = feed(ep.Buffer(9), [torch.zeros(2), torch.ones(2, requires_grad=True)])
    ep.save(tmp_path / "run.h5", {"obs": to_torch(buffer.current_obs())})
    assert_same(ep.load(tmp_path / "run.h5"), {"obs": np.ones(2, np.float32)})
