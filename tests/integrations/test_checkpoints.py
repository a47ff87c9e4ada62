"""A whole PyTorch or JAX checkpoint is saved, and training goes on from it as if unbroken."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import model_of, run_python

import episodic as ep


def round_trip(tmp_path, value):
    ep.save(tmp_path / "checkpoint.h5", value)
    return ep.load(tmp_path / "checkpoint.h5")


def torch_run(dtype):
    layers = torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
    model = torch.nn.Sequential(*layers).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(run, sampler, dtype):
    losses = []
    for _ in range(4):
        obs = torch.from_numpy(sampler.sample(8)["obs"]).to(dtype)[:, None]
        loss = (run["model"](obs) - obs).square().mean()
        run["optimizer"].zero_grad()
        loss.backward()
        run["optimizer"].step()
        run["schedule"].step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorch_training_resumes_exactly(tmp_path, dtype):
    run, sampler = torch_run(dtype), ep.Sampler(model_of([9]).as_episodes(), ep.Transitions())
    train(run, sampler, dtype)
    states = {name: part.state_dict() for name, part in run.items()}
    saved = round_trip(tmp_path, states | {"sampler": sampler, "rng": torch.get_rng_state()})
    unbroken = train(run, sampler, dtype)

    resumed = torch_run(dtype)
    for name, part in resumed.items():
        part.load_state_dict(saved[name])
    torch.set_rng_state(saved["rng"])
    assert train(resumed, saved["sampler"], dtype) == unbroken
    assert saved["model"]._metadata == states["model"]._metadata


def test_tensors_keep_their_dtype_shape_and_values(tmp_path):
    numbers = torch.arange(6.0).reshape(2, 3)
    dtypes = [torch.bool, torch.uint8, torch.half, torch.bfloat16, torch.float8_e4m3fn]
    tensors = [numbers.to(dtype).T for dtype in dtypes]
    tensors += [numbers[0, 1].bfloat16(), numbers[:0], (numbers * 1j).conj()]
    tensors.append(torch.nn.Parameter(numbers))
    for loaded, tensor in zip(round_trip(tmp_path, tensors), tensors, strict=True):
        assert (loaded.dtype, loaded.shape) == (tensor.dtype, tensor.shape)
        assert loaded.tolist() == tensor.tolist()
    with pytest.raises(TypeError, match="/0 is not a dense tensor"):
        round_trip(tmp_path, [numbers.to_sparse()])


class Momentum(NamedTuple):
    count: jax.Array
    trace: dict


class Empty(NamedTuple):
    pass


@jax.jit
def jax_step(state):
    key, subkey = jax.random.split(state["key"])
    noise = jax.random.normal(subkey, (3,), jnp.bfloat16)
    momentum, empty = state["optimizer"]
    trace = jax.tree.map(lambda t, w: t / 2 + w + noise, momentum.trace, state["params"])
    params = jax.tree.map(lambda w, t: w - state["rate"] * t, state["params"], trace)
    optimizer = (Momentum(momentum.count + 1, trace), empty)
    return state | {"key": key, "params": params, "optimizer": optimizer}


@pytest.mark.parametrize(
    "key", [jax.random.key(1), jax.random.key(2, impl="rbg"), jax.random.PRNGKey(3)]
)
def test_jax_training_resumes_exactly(tmp_path, key):
    params = {"w": jnp.ones(3, jnp.bfloat16)}
    optimizer = (Momentum(jnp.zeros((), jnp.int32), params), Empty())
    state = jax_step({"key": key, "params": params, "optimizer": optimizer, "rate": 0.1})
    saved = round_trip(tmp_path, state)
    assert jax.tree.structure(saved) == jax.tree.structure(state)
    same = jax.tree.map(
        lambda a, b: a.dtype == b.dtype and bool((a == b).all()), jax_step(saved), jax_step(state)
    )
    assert jax.tree.all(same)


def test_numpy_arrays_of_bfloat16_stay_so(tmp_path):
    values = jax.device_get(jnp.array([1.5, -2], jnp.bfloat16))
    array, scalar = round_trip(tmp_path, [values, values[0]])
    assert type(array) is np.ndarray and array.dtype == values.dtype
    assert array.tolist() == [1.5, -2] and type(scalar) is type(values[0]) and scalar == 1.5


def test_without_the_frameworks_a_checkpoint_loads_as_numpy_or_says_what_it_needs(tmp_path):
    values = [torch.arange(2), torch.tensor([1.5]).bfloat16(), jnp.array(-2, jnp.bfloat16)]
    ep.save(tmp_path / "usual.h5", [*values, Momentum(jax.random.key(7), {})])
    ep.save(tmp_path / "rare.h5", torch.ones(1).to(torch.float8_e5m2))
    code = """
        import sys
        sys.modules.update(torch=None, jax=None, ml_dtypes=None)
        import episodic as ep
        *arrays, momentum = ep.load(sys.argv[1] + "/usual.h5")
        print(*(f"{a.dtype}{a.tolist()}" for a in [*arrays, momentum.count]))
        try:
            ep.load(sys.argv[1] + "/rare.h5")
        except ModuleNotFoundError as error:
            print(error)
    """
    usual, rare = run_python(code, tmp_path).splitlines()
    assert usual == "int64[0, 1] float32[1.5] float32-2.0 uint32[0, 7]"
    assert rare.endswith("pip install ml_dtypes")
