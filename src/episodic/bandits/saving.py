"""How the built-in bandits and policies are saved."""

from __future__ import annotations

import copy
import inspect
from typing import Any, ClassVar

import numpy as np

from episodic.primitives.state import Saveable, State


class Resumable(Saveable):
    """Its state is the arguments of its constructor, and what has changed since.

    `save` takes only the built-in classes. `pickle` copies the attributes, so it also takes
    subclasses, whose attributes we cannot know.
    """

    # From a name in the state to the attribute that holds it.
    _progress: ClassVar[dict[str, str]] = {"rng": "rng"}

    def _argument(self, name: str) -> Any:
        """The value that would make the constructor build this object."""
        return getattr(self, name)

    def state(self) -> State:
        names = [name for name in inspect.signature(type(self)).parameters if name != "seed"]
        arguments = {name: self._argument(name) for name in names}
        progress = {name: getattr(self, attribute) for name, attribute in self._progress.items()}
        return {"arguments": arguments} | progress

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)

    def __copy__(self) -> Any:
        return copy.deepcopy(self)

    def __setstate__(self, state: State) -> None:
        if "num_envs" in state:  # the attributes, which `pickle` may give in read-only memory
            vars(self).update(state)
            for attribute in self._progress.values():
                if isinstance(state.get(attribute), np.ndarray):
                    setattr(self, attribute, np.require(state[attribute], requirements="W"))
            return
        type(self).__init__(self, **state["arguments"])
        for name, attribute in self._progress.items():
            setattr(self, attribute, state[name])
