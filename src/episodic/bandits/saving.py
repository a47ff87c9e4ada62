"""How the built-in bandits and policies are saved."""

from __future__ import annotations

import inspect
from typing import Any, ClassVar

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

    def __getstate__(self) -> State:
        return vars(self)

    def __setstate__(self, state: State) -> None:
        if "num_envs" in state:  # the attributes, from `pickle`
            vars(self).update(state)
            return
        type(self).__init__(self, **state["arguments"])
        for name, attribute in self._progress.items():
            setattr(self, attribute, state[name])
