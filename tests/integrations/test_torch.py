import itertools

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
    with pytest.raises(ValueError, match="same seed"):
        SamplerDataset(sampler(), 2, epochs=True, rank=0, world_size=2)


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
