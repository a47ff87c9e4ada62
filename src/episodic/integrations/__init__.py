"""Thin adapters, each behind its own extra: `gymnasium`, `torch`, `jax` and `sb3`."""
