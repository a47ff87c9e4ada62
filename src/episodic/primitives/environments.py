"""What an environment declares about itself."""

from __future__ import annotations

import inspect
from typing import Any


def autoreset_of(env: Any) -> tuple[int | None, Any]:
    """The `num_envs` and the autoreset mode that an environment declares."""
    base = getattr(env, "unwrapped", env)
    if hasattr(env, "step_wait") and hasattr(env, "env_method"):  # Stable-Baselines3's VecEnv
        return env.num_envs, "same_step"
    # The attribute comes first: Gymnasium shares one metadata dict among all vector environments
    # of a class, so the metadata holds the mode of whichever was made last.
    mode = getattr(base, "autoreset_mode", getattr(env, "metadata", {}).get("autoreset_mode"))
    if hasattr(env, "num_envs"):
        return env.num_envs, mode
    while env is not base:
        if type(env).__name__ == "Autoreset":  # Gymnasium's wrapper for a single environment
            return None, "next_step"
        env = env.env
    return None, None


def spaces_of(env: Any) -> dict[str, Any]:
    """The spaces or specs of one environment's "obs", "action" and "reward", where it has them."""
    declared = {}
    for field, name in (("obs", "observation"), ("action", "action"), ("reward", "reward")):
        for attribute in (f"single_{name}_space", f"{name}_space", f"{name}_spec"):
            found = getattr(env, attribute, None)
            if found is not None and not inspect.isroutine(found):
                declared[field] = found
                break
    return declared
