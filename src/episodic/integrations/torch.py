"""Batches as tensors, and samplers as `DataLoader` datasets."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic.integrations.leaves import converted
from episodic.integrations.torch_passes import PassCounter
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.checks import whole_number
from episodic.primitives.extras import needing
from episodic.sampling.mix import Mix
from episodic.sampling.prioritized import Prioritized
from episodic.sampling.sampler import Batch, Sampler
from episodic.sources.buffer import Buffer

with needing("torch"):
    import torch
    from torch.utils.data import IterableDataset, get_worker_info

_PLAIN_DTYPES = frozenset(map(np.dtype, (bool, np.uint8, np.int64, np.float32)))  # need no checks


def to_torch(batch: Any, device: Any = None, non_blocking: bool = False) -> Any:
    """A nest of arrays as tensors. On the CPU they share the arrays' memory, unless PyTorch
    cannot. Text stays as it is, and a `Ragged` becomes the named tuple `(values, offsets)`."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if device is None else tensor.to(device, non_blocking=non_blocking)

    def convert(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.dtype in _PLAIN_DTYPES:
            return _tensor(leaf) if device is None else moved(_tensor(leaf))
        if isinstance(leaf, torch.Tensor):
            return moved(leaf)
        return converted(leaf, lambda array: moved(_tensor(array)))

    return nest.map_leaves(convert, batch)


def _tensor(array: Array) -> torch.Tensor:
    try:
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    except ValueError:  # a stride is negative, or no multiple of the item's size
        return torch.from_numpy(array.copy())


class SamplerDataset(IterableDataset[Batch]):
    """Whole batches, for `DataLoader(dataset, batch_size=None, num_workers=...)`.

    A pass draws `num_batches` batches, without end if that is None. With `epochs`, a pass visits
    each anchor of `sampler.epoch` once instead, shared out among workers and ranks; ranks get
    equally many batches. Every worker, pass and rank has a random stream of its own, fixed by
    `seed` (by default, a number from the sampler's generator). Passes count themselves;
    `set_epoch` is for resuming. `rank` and `world_size` default to those that `torch.distributed`
    has when a pass begins.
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
        self._rank = None if rank is None else whole_number("rank", rank, least=0)
        self._world_size = (
            None
            if world_size is None
            else whole_number("world_size", world_size, least=(self._rank or 0) + 1)
        )
        if epochs and (isinstance(sampler, Mix) or num_batches is not None):
            raise ValueError("epochs=True takes a Sampler, not a Mix, and no num_batches")
        self.seed = (
            int(self._samplers()[0].rng.integers(2**62))
            if seed is None
            else whole_number("seed", seed, least=0)
        )
        self._passes = PassCounter()
        self._group_of_parent = (0, 1)

    def _samplers(self) -> list[Sampler]:
        return self.sampler.samplers if isinstance(self.sampler, Mix) else [self.sampler]

    def _group(self) -> tuple[int, int]:
        """The rank and the world size of this process, or of the one whose worker it is."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return (0, 1) if get_worker_info() is None else self._group_of_parent

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_group_of_parent": self._group()}  # a spawned worker joins no group

    @property
    def rank(self) -> int:
        return self._group()[0] if self._rank is None else self._rank

    @property
    def world_size(self) -> int:
        size = self._group()[1] if self._world_size is None else self._world_size
        return whole_number("world_size", size, least=self.rank + 1)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this one."""
        self._passes.set_next(whole_number("epoch", epoch, least=0))

    def __len__(self) -> int:
        if self.epochs:
            return self._batches_for_each_rank(len(self._anchors()))
        if self.num_batches is None:
            raise TypeError("an endless dataset has no length; pass num_batches= or epochs=True")
        return self.num_batches

    def __iter__(self) -> Iterator[Batch]:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        if info is not None and any(
            isinstance(one.source, Buffer) or isinstance(one.by, Prioritized)
            for one in self._samplers()
        ):
            raise ValueError(
                "a worker has only a copy, which new steps and priorities never reach; "
                "use num_workers=0, or sample from buffer.episodes()"
            )
        epoch = self._passes.begin()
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
        return (
            to_torch(batch)
            for ids in self._batches_of_ids(epoch)[worker::workers]
            for batch in sampler.batches(ids, self.batch_size, rng=rng)
        )

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def _anchors(self) -> Index:
        assert isinstance(self.sampler, Sampler)
        return self.sampler.epoch_ids(shuffle=False)

    def _batches_for_each_rank(self, num_anchors: int) -> int:
        """Ranks with unequal numbers would wait for each other."""
        full, rest = divmod(num_anchors, self.batch_size * self.world_size)
        count = full + bool(rest and not self.drop_last)
        if count * self.world_size > num_anchors:
            raise ValueError(
                f"{num_anchors} anchors cannot fill {count * self.world_size} batches; "
                "pass drop_last=True"
            )
        return count

    def _batches_of_ids(self, epoch: int) -> list[Index]:
        """This rank's. Its share depends on neither the seed nor the pass, so the shares are
        disjoint even when one rank has made more passes than another."""
        ids, size, world_size = self._anchors(), self.batch_size, self.world_size
        count = self._batches_for_each_rank(len(ids))
        if self.shuffle and world_size > 1:
            ids = np.random.default_rng(0).permutation(ids)
        share = ids[self.rank :: world_size]
        if self.shuffle:
            share = self._generator(epoch, self.rank).permutation(share)
        if self.drop_last or world_size == 1 or not count:
            return [share[number * size : (number + 1) * size] for number in range(count)]
        return np.array_split(share, count)
