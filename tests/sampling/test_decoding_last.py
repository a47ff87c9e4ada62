"""Views read the keys of frames, and a batch decodes them at the end."""

import numpy as np
import pytest
from support import as_kind, everything

import episodic as ep
from episodic.storage.frames.errors import FrameError


def images(kind):
    obs = np.arange(1, 7, dtype=np.uint8).repeat(4).reshape(6, 2, 2)
    episodes = [{"obs": obs[:3], "action": [0, 0]}, {"obs": obs[3:], "action": [0, 0]}]
    return as_kind(ep.Episodes.from_list(episodes), f"{kind} of frames")


class Watching:
    """A decoder that notes its calls, and to which one frame may be damaged."""

    def __init__(self, decoder, damaged=None):
        self.decoder, self.damaged, self.calls = decoder, damaged, 0

    def decode(self, keys):
        self.calls += 1
        decoded = self.decoder.decode(keys)
        for each, frames in zip(keys, decoded):
            if len(found := each[frames[..., 0, 0] == self.damaged]):
                raise FrameError(found[0], "it is cut short")
        return decoded


def watch(source, damaged=None):
    decoders = source.store.decoders
    decoders["obs",] = Watching(decoders["obs",], damaged)
    return decoders["obs",]


@pytest.mark.parametrize(
    "view", [ep.Transitions(stack=2), ep.WholeEpisodes(["obs", "next_obs"], ragged=True)]
)
def test_all_the_leaves_of_a_field_are_decoded_in_one_call(kind, view):
    source = images(kind)
    sampler = ep.Sampler(source, [view, ep.Offsets({"obs": [-1]}, "zero", "old_"), ep.Goals()])
    decoder = watch(source)
    batch = sampler.get([0, 2])
    assert decoder.calls == 1
    assert batch["old_obs"].shape == (2, 1, 2, 2) and not batch["old_obs"].any()


@pytest.mark.parametrize(("damaged", "step"), [(5, "step 1 "), (6, "step 2, its final")])
def test_a_frame_that_does_not_decode_is_named_by_field_episode_and_step(kind, damaged, step):
    source = images(kind)
    watch(source, damaged)
    with pytest.raises(FrameError, match=f"of obs in episode 1 at {step}.*cut short"):
        everything(source, ep.Transitions())
