"""Thin adapters, each behind its own extra: `gymnasium`, `torch`, `jax`, `sb3` and `ray`."""
