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
        try:
            to_jax({"id": np.array([2**31])})
        except ValueError as error:
            print(error)
        """
    )
    assert printed.splitlines()[:2] == ["4", "int32 640 {7}"]
    assert "batch['id'] does not fit in int32" in printed
