"""What an environment declares about itself."""

from __future__ import annotations

import inspect
from typing import Any

# The wrappers of these modules change no observation, action or reward, but hide attributes.
_PASSIVE_WRAPPERS = (
    "gymnasium.wrappers.common",
    "gymnasium.wrappers.rendering",
    "gymnasium.wrappers.vector.common",
    "gymnasium.wrappers.vector.dict_info_to_list",
    "gymnasium.wrappers.vector.rendering",
    "episodic.integrations.gymnasium",
)


def autoreset_of(env: Any) -> tuple[int | None, Any]:
    """As `declared_autoreset`, but an environment that is known to break its mode is refused."""
    options = getattr(getattr(getattr(env, "unwrapped", env), "spec", None), "kwargs", {})
    if options.get("life_loss_info") and not options.get("episodic_life"):
        raise ValueError(
            "with life_loss_info=True, ALE sets terminated at a lost life and does not reset, "
            "which no autoreset mode describes; use episodic_life=True, or let "
            "episodic.integrations.gymnasium.record(envs, capacity) store the steps"
        )
    return declared_autoreset(env)


def declared_autoreset(env: Any) -> tuple[int | None, Any]:
    """The `num_envs` and the autoreset mode that an environment declares."""
    base = getattr(env, "unwrapped", env)
    if hasattr(env, "step_wait") and hasattr(env, "env_method"):  # Stable-Baselines3's VecEnv
        return env.num_envs, "same_step"
    num_envs = _declared(env, "num_envs")
    if num_envs is not None:
        # The attribute comes first: Gymnasium shares one metadata dict among all vector
        # environments of a class, so the metadata holds the mode of whichever was made last.
        in_metadata = getattr(env, "metadata", {}).get("autoreset_mode")
        return num_envs, getattr(base, "autoreset_mode", in_metadata)
    while env is not base:
        if type(env).__name__ == "Autoreset":  # Gymnasium's wrapper for a single environment
            return None, "next_step"
        env = env.env
    return None, None


def spaces_of(env: Any) -> dict[str, Any]:
    """The spaces or specs of one environment's "obs", "action" and "reward", where it has them."""
    if any(kind.__module__.startswith("pettingzoo.") for kind in type(env).__mro__):
        return {"obs": _SpaceOfEachAgent(), "action": _SpaceOfEachAgent()}
    declared = {}
    for field, name in (("obs", "observation"), ("action", "action"), ("reward", "reward")):
        for attribute in (f"single_{name}_space", f"{name}_space", f"{name}_spec"):
            found = _declared(env, attribute)
            if found is not None and not inspect.isroutine(found):
                declared[field] = found
                break
    return declared


def _declared(env: Any, name: str) -> Any:
    while not hasattr(env, name) and type(env).__module__ in _PASSIVE_WRAPPERS:
        env = getattr(env, "env", None)
    return getattr(env, name, None)


class _SpaceOfEachAgent:
    """Stands in for a space that the caller's `spec=` must replace."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise ValueError(
            "this environment has spaces for each agent, so say what one step holds with spec=, "
            'such as spec={"obs": {agent: env.observation_space(agent) for agent in '
            'env.possible_agents}, "action": ..., "reward": ...}'
        )
