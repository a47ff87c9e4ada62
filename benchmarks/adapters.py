"""The integrations. The environments here do nothing, so that only the adapter is timed."""

import itertools
from functools import partial

import episodic as ep
from benchmarks import feeding, peers, workload
from benchmarks.harness import Job, environments
from benchmarks.workload import STANDARD


def recording(num_envs):
    def idle_env():
        import gymnasium as gym

        rows = workload.env_outputs(STANDARD, num_envs)
        upcoming = itertools.cycle([(*row[1:], {}) for row in rows])
        env = gym.vector.VectorEnv() if num_envs else gym.Env()
        for name, size in (("observation_space", 17), ("action_space", 6)):
            setattr(env, f"single_{name}" if num_envs else name, gym.spaces.Box(-9, 9, (size,)))
        if num_envs:
            env.num_envs, env.autoreset_mode = num_envs, "next_step"
        env.reset, env.step = lambda **_: (rows[0][1], {}), lambda _: next(upcoming)
        return env, rows[0][0]

    def wrapped():
        env, action = idle_env()
        from episodic.integrations.gymnasium import record

        env = record(env, 100_000)
        env.reset()
        return lambda: env.step(action)[2] is True and env.reset()

    def by_hand():
        env, action = idle_env()
        buffer, stats = ep.Buffer.for_env(env, 100_000), ep.EpisodeStats.for_env(env)
        buffer.start(env.reset()[0])

        def step():
            obs, reward, terminated, truncated, info = env.step(action)
            buffer.add(action, obs, reward, terminated, truncated, info)
            stats.update(reward, terminated, truncated)
            if terminated is True:
                buffer.start(env.reset()[0])
                stats.start()

        return step

    name = f"Gymnasium wrapper, {environments(num_envs or 1)}"
    return Job(name, {"": wrapped}, {"add and update by hand": by_hand}, allowance=3e-6)


def our_sb3_buffer(fill, **options):
    from gymnasium.spaces import Box

    from episodic.integrations.sb3 import ReplayBuffer

    buffer = ReplayBuffer(STANDARD.steps, Box(-9, 9, (17,)), Box(-1, 1, (6,)), "cpu", **options)
    if fill:
        buffer.buffer.extend(workload.episodes(STANDARD))
    return buffer


def sb3_sampling(batch, n_steps=1):
    return Job(
        f"SB3 buffer, {'3-step ' * (n_steps > 1)}sample, {batch}",
        {"": lambda: partial(our_sb3_buffer(True, n_steps=n_steps, gamma=0.99).sample, batch)},
        {"SB3": partial(peers.sb3_transitions, STANDARD, batch, n_steps, tensors=True)},
        2,
    )


def torch_jobs():
    sampler = ep.Sampler(workload.episodes(STANDARD), ep.Transitions(), seed=0)

    def to_tensors():
        from episodic.integrations.torch import to_torch

        return partial(to_torch, sampler.sample(256))

    def as_tensors():
        import torch

        batch = sampler.sample(256)
        return lambda: {name: torch.as_tensor(values) for name, values in batch.items()}

    def our_loader():
        from torch.utils.data import DataLoader

        from episodic.integrations.torch import SamplerDataset

        return partial(next, iter(DataLoader(SamplerDataset(sampler, 256), batch_size=None)))

    def their_loader():
        import torch
        from torch.utils.data import DataLoader, TensorDataset

        dataset = TensorDataset(*map(torch.from_numpy, peers.flat_steps(STANDARD).values()))
        batches = (torch.randint(STANDARD.steps, (256,)) for _ in itertools.count())
        return partial(next, iter(DataLoader(dataset, batch_size=None, sampler=batches)))

    yield Job("to_torch, 256", {"": to_tensors}, {"torch.as_tensor": as_tensors})
    yield Job(
        "DataLoader, 256", {"": our_loader}, {"TensorDataset, indexed by batch": their_loader}
    )


def jax_job():
    batch = ep.Sampler(workload.episodes(STANDARD), ep.Transitions(), seed=0).sample(256)

    def ours():
        from episodic.integrations.jax import jax, to_jax

        return lambda: jax.block_until_ready(to_jax(batch))

    def theirs():
        import jax

        return lambda: jax.block_until_ready(jax.tree.map(jax.numpy.asarray, batch))

    return Job("to_jax, 256", {"": ours}, {"jnp.asarray": theirs})


def jobs():
    yield recording(None)
    yield recording(64)
    yield sb3_sampling(32)
    yield sb3_sampling(256)
    yield sb3_sampling(256, 3)
    yield Job(
        "SB3 buffer, add",
        {"": lambda: feeding.sb3_add(STANDARD, None, our_sb3_buffer(False))},
        {"SB3": partial(feeding.sb3_add, STANDARD, None)},
    )
    yield from torch_jobs()
    yield jax_job()
