"""Batches as tensors, and samplers as `DataLoader` datasets."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Index
from episodic.primitives.checks import whole_number
from episodic.primitives.extras import needing
from episodic.sampling.mix import Mix
from episodic.sampling.prioritized import Prioritized
from episodic.sampling.sampler import Batch, Sampler

with needing("torch"):
    import torch
    from torch.utils.data import IterableDataset, get_worker_info

_MOST_WORKERS = 256


def to_torch(batch: Any, device: Any = None, non_blocking: bool = False) -> Any:
    """A nest of arrays as tensors. On the CPU they share the arrays' memory, unless those are
    read-only. Text stays as it is."""

    def convert(array: Any) -> Any:
        array = np.asarray(array)
        if array.dtype.kind in "SU":
            return array
        tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
        return tensor if device is None else tensor.to(device, non_blocking=non_blocking)

    return nest.map_leaves(convert, batch)


class SamplerDataset(IterableDataset[Batch]):
    """Whole batches, for `DataLoader(dataset, batch_size=None, num_workers=...)`.

    A pass draws `num_batches` batches, without end if that is None. With `epochs`, a pass visits
    each eligible anchor once instead, shared out among workers and ranks; ranks get equally many
    batches. Every worker, pass and rank has a random stream of its own, fixed by `seed` (by
    default, a number from the sampler's generator). Passes count themselves; `set_epoch` is for
    resuming. `rank` and `world_size` default to those of `torch.distributed`.
    """

    def __init__(
        self,
        sampler: Sampler | Mix,
        batch_size: int,
        num_batches: int | None = None,
        *,
        epochs: bool = False,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.sampler, self.batch_size = sampler, whole_number("batch_size", batch_size)
        self.num_batches = None if num_batches is None else whole_number("num_batches", num_batches)
        self.epochs, self.shuffle, self.drop_last = epochs, shuffle, drop_last
        group = torch.distributed
        joined = group.is_available() and group.is_initialized()
        self.rank = whole_number(
            "rank", (group.get_rank() if joined else 0) if rank is None else rank, least=0
        )
        world_size = (group.get_world_size() if joined else 1) if world_size is None else world_size
        self.world_size = whole_number("world_size", world_size, least=self.rank + 1)
        if epochs and (isinstance(sampler, Mix) or num_batches is not None):
            raise ValueError("epochs=True takes a Sampler, not a Mix, and no num_batches")
        if epochs and shuffle and seed is None and self.world_size > 1:
            raise ValueError("ranks must shuffle alike to share an epoch; give each the same seed=")
        self.seed = int(self._samplers()[0].rng.integers(2**62)) if seed is None else seed
        # Workers get a copy of the dataset for each pass, so passes are counted in shared memory:
        # one count for each worker of each possible number of workers.
        self._passes = torch.zeros(_MOST_WORKERS**2 // 2 + _MOST_WORKERS, dtype=torch.int64)
        self._passes.share_memory_()

    def _samplers(self) -> list[Sampler]:
        return self.sampler.samplers if isinstance(self.sampler, Mix) else [self.sampler]

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this one."""
        self._passes.fill_(whole_number("epoch", epoch, least=0))

    def __len__(self) -> int:
        if self.epochs:
            assert isinstance(self.sampler, Sampler)
            return len(self._shares(self.sampler.ids()))
        if self.num_batches is None:
            raise TypeError("an endless dataset has no length; pass num_batches= or epochs=True")
        return self.num_batches

    def __iter__(self) -> Iterator[Batch]:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        if info is not None and any(
            one.source.store.live or isinstance(one.by, Prioritized) for one in self._samplers()
        ):
            raise ValueError(
                "a worker has only a copy, which new steps and priorities never reach; "
                "use num_workers=0, or sample from buffer.episodes()"
            )
        place = workers * (workers - 1) // 2 + worker
        epoch = int(self._passes[place])
        self._passes[place] += 1
        rng = self._generator(epoch, self.rank, workers, worker)
        if not self.epochs:
            turns = (
                itertools.count()
                if self.num_batches is None
                else range(worker, self.num_batches, workers)
            )
            return (to_torch(self.sampler.sample(self.batch_size, rng=rng)) for _ in turns)
        sampler = self.sampler
        assert isinstance(sampler, Sampler)
        shares = self._shares(sampler.epoch_ids(self.shuffle, rng=self._generator(epoch)))
        return (
            to_torch(batch)
            for ids in shares[worker::workers]
            for batch in sampler.batches(ids, self.batch_size, rng=rng)
        )

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def _shares(self, ids: Index) -> list[Index]:
        """This rank's batches of ids. Ranks with unequal numbers would wait for each other."""
        step = self.batch_size * self.world_size
        ids = ids[: len(ids) // step * step] if self.drop_last else ids
        if self.world_size == 1 or not len(ids):
            return [ids[at : at + step] for at in range(0, len(ids), step)]
        count = -(-len(ids) // step) * self.world_size
        if count > len(ids):
            raise ValueError(f"{len(ids)} anchors cannot fill {count} batches; pass drop_last=True")
        return np.array_split(ids, count)[self.rank :: self.world_size]
