"""One shard on Ray, and one client on the same machine. Run it with `make bench-ray`."""

import itertools
import os
import signal
import tempfile
import time
import warnings
from functools import partial

import numpy as np

import episodic as ep
from benchmarks.harness import Job, SelfTimed
from benchmarks.local_ray import local_ray

BATCH, BATCHES_A_CALL = 256, 16
# For each kind: an observation's shape and dtype, the capacity, and the steps of a block.
KINDS = {"vectors": ((17,), "float32", 100_000, 512), "frames": ((84, 84), "uint8", 10_000, 128)}


def block_of(kind):
    shape, dtype, _, length = KINDS[kind]
    rng = np.random.default_rng(0)
    obs = (255 * rng.random((length + 1, *shape))).astype(dtype)
    return {
        "obs": obs[:-1],
        "next_obs": obs[1:],
        "action": rng.standard_normal((length, 6), np.float32),
        "reward": rng.standard_normal(length, np.float32),
        "terminated": np.arange(length) == length // 2,
    }


def each_of(count, run):
    """Times `count` calls at once, so that all the work that they leave under way is counted."""

    def timed():
        began = time.perf_counter()
        run(count)
        return (time.perf_counter() - began) / count

    timed()
    return SelfTimed(timed)


class Ours:
    def __init__(self, kind, shards=1, **options):
        from episodic.integrations.ray import ShardedBuffer

        shape, dtype, capacity, length = KINDS[kind]
        spec = {"obs": ep.Spec(shape, dtype), "action": ep.Spec((6,), np.float32)}
        self.sharded = ShardedBuffer(
            capacity * shards, shards, shards, spec, None, "next_step", **options
        )
        self.block = block_of(kind)
        for index in range(shards):
            self.writer = self.sharded.writer(index)
            self.writer.start(self.block["obs"][0])
            self.add(capacity // length + 1)

    def add(self, blocks):
        steps = [self.block[name] for name in ("action", "next_obs", "reward", "terminated")]
        for _ in range(blocks):
            self.writer.add_rollout(*steps, np.zeros_like(steps[-1]))
        self.writer.flush()

    def sampling(self, count):
        sampler = self.sharded.sampler(ep.Transitions())
        return each_of(count, lambda batches: [sampler.sample(BATCH)["id"] for _ in range(batches)])


class TorchRL:
    def __init__(self, kind):
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, RayReplayBuffer

        _, _, capacity, length = KINDS[kind]
        storage = partial(LazyTensorStorage, capacity)
        self.buffer = RayReplayBuffer(storage=storage, remote_config={"num_cpus": 0})
        arrays = {name: array.copy() for name, array in block_of(kind).items()}
        self.block = TensorDict(arrays, [length])
        self.add(capacity // length + 1)

    def add(self, blocks):
        for _ in range(blocks):
            self.buffer.extend(self.block)

    def sampling(self, count, at_once):
        def run(batches):
            for _ in range(batches // at_once):
                drawn = self.buffer.sample(BATCH * at_once)
                for batch in drawn.split(BATCH) if at_once > 1 else [drawn]:
                    batch["obs"]

        return each_of(count, run)


def kind_jobs(kind, add_target, sample_target):
    ours, theirs, count = Ours(kind), TorchRL(kind), 160 if kind == "vectors" else 32
    yield Job(
        f"Ray: a block of {KINDS[kind][3]} steps, {kind}",
        {"": lambda: each_of(40, ours.add)},
        {"TorchRL": lambda: each_of(40, theirs.add)},
        add_target,
        rounds=9,
        on_page=True,
    )
    for at_once, how, target in (1, "one batch", sample_target), (BATCHES_A_CALL, "many", 1.5):
        yield Job(
            f"Ray: a batch of {BATCH}, {kind}, against {how} a call",
            {"": partial(ours.sampling, count)},
            {"TorchRL": partial(theirs.sampling, count, at_once)},
            target,
            rounds=9,
            on_page=True,
        )
    ours.sharded.close(), theirs.buffer.close()


def recovery(ray, folder):
    """From a shard's death under load until it answers from its checkpoint."""

    def episodic():
        ours = Ours("vectors", shards=2, checkpoint=folder)
        sampler = ours.sharded.sampler(ep.Transitions(), ep.Prioritized())
        ours.sharded.save()
        shard = ours.sharded._cluster.shards[0]

        def run():
            sampler.flush()
            os.kill(ray.get(shard.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
            began = time.perf_counter()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                while not any("is back with" in str(each.message) for each in caught):
                    sampler.update(sampler.sample(BATCH)["id"], np.ones(BATCH))
                    ours.add(1)
            return time.perf_counter() - began

        return SelfTimed(run)

    limit = {"the limit": lambda: SelfTimed(itertools.repeat(5.0).__next__)}
    return Job(
        "Ray: a shard of 100,000 steps is killed under load, and is back",
        {"": episodic},
        limit,
        rounds=3,
    )


def jobs():
    with local_ray() as ray, tempfile.TemporaryDirectory() as folder:
        yield from kind_jobs("vectors", add_target=3, sample_target=10)
        yield from kind_jobs("frames", add_target=2, sample_target=3)
        yield recovery(ray, folder)
