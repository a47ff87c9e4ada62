"""An offline CartPole policy in JAX, trained on windows from the file that dqn_cartpole.py wrote.

It imitates the logged actions given the last few observations, drawing good episodes far more
often than bad ones. Its curve goes to offline_jax.png.
"""

import argparse

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import episodic as ep
from episodic.integrations.gymnasium import record

parser = argparse.ArgumentParser()
parser.add_argument("file", nargs="?", default="cartpole.hdf5")
parser.add_argument("--rounds", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
HISTORY = 4

data = ep.load(options.file)
moments = ep.metrics.RunningMeanVar(4)
moments.update(data["obs"].values)
data = data.map_obs(moments.normalize)
returns = data.returns()
view = ep.Windows(HISTORY, pad="edge", before=HISTORY - 1, fields=["obs", "action"])
sampler = ep.Sampler(data, view, by=np.exp((returns - returns.max()) / 30), seed=options.seed)
print(f"the data's average return: {returns.mean():.0f}")

sizes = [4 * HISTORY, 128, 128, 2]
keys = jax.random.split(jax.random.key(options.seed), 3)
params = [
    (jax.random.normal(key, (m, n)) / m**0.5, jnp.zeros(n))
    for key, m, n in zip(keys, sizes, sizes[1:])
]
momentum = jax.tree.map(jnp.zeros_like, params)


@jax.jit
def logits(params, windows):
    x = windows.reshape(len(windows), -1)
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def loss(params, batch):
    log_chances = jax.nn.log_softmax(logits(params, batch["obs"]))
    return -jnp.take_along_axis(log_chances, batch["action"][:, -1:], 1).mean()


@jax.jit
def train(params, momentum, batches, rate):
    def descend(state, batch):
        params, momentum = state
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, jax.grad(loss)(params, batch))
        return (jax.tree.map(lambda p, m: p - rate * m, params, momentum), momentum), None

    return jax.lax.scan(descend, (params, momentum), batches)[0]


def evaluate(params, count=10):
    envs = gym.make_vec("CartPole-v1", count)
    envs = record(envs, count * HISTORY, ep.EpisodeStats.for_env(envs, episodes_per_env=1))
    envs.reset(seed=options.seed)
    while not envs.stats.done:
        windows = moments.normalize(envs.buffer.current_obs(stack=HISTORY))
        envs.step(np.asarray(logits(params, windows)).argmax(1))
    return envs.stats.result()["average_return"]


curve = [evaluate(params)]
for done in range(options.rounds):
    rate = 0.03 * (1 - done / options.rounds)
    params, momentum = train(params, momentum, sampler.sample((200, 256)), rate)
    curve.append(evaluate(params))
print(f"greedy return: {curve[-1]:.0f}")

figure = Figure(layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "updates", "ylabel": "return"})
axes.plot(200 * np.arange(len(curve)), curve, "o-", label="policy")
axes.axhline(returns.mean(), color="k", linestyle=":", label="data")
axes.legend()
figure.savefig("offline_jax.png")
