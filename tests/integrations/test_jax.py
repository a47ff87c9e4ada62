"""JAX starts threads, after which other tests could not fork safely, so it runs in a child."""

from support import run_python


def test_batches_go_through_jit_and_scan_and_their_ids_come_back():
    printed = run_python(
        """
        import jax, jax.numpy as jnp, numpy as np, episodic as ep
        from episodic.integrations.jax import to_jax

        t = np.arange(11)
        buffer = ep.Buffer(10)
        buffer.extend([{"obs": {"t": t, "pair": (t / 2,)}, "action": t[1:], "reward": t[1:]}])
        sampler = ep.Sampler(buffer, ep.Transitions(), ep.Prioritized(epsilon=0), seed=0)

        def errors(batch):
            return batch["id"], jnp.bfloat16(batch["obs"]["pair"][0] == 3.5)[:, None]

        print(sampler.update(*jax.jit(errors)(sampler.sample(4))))
        batches = to_jax(ep.Sampler(buffer, ep.Transitions(), seed=0).sample((20, 32)))
        ids, values = jax.lax.scan(lambda _, batch: (None, errors(batch)), None, batches)[1]
        print(ids.dtype, sampler.update(ids, values), set(sampler.sample(50)["id"].tolist()))
        mixed = to_jax({"task": np.array(["push"]), "name": "a", "step": 3, "flipped": t[::-1],
                        "reward": ep.Ragged.from_list([[1.0, 2.0], [3.0]]), "id": ids})
        last = jax.jit(lambda ragged: ragged.values[ragged.offsets[1:] - 1])(mixed["reward"])
        print(mixed["task"], mixed["name"], mixed["step"], mixed["flipped"][0], last)
        for name, value in (("id", 2**31), ("value", 1e300)):
            try:
                to_jax({name: np.array([value])})
            except ValueError as error:
                print(error)
        """
    )
    assert printed.splitlines()[:3] == ["4", "int32 640 {7}", "['push'] a 3 10 [2. 3.]"]
    assert "batch['value'] does not fit in float32" in printed
    assert "batch['id'] does not fit in int32" in printed
