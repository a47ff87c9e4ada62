"""What users can see of a `Buffer`, beside what the list model says that they should see."""

import numpy as np

import episodic as ep

VIEW = ep.Transitions(fields=["obs", "action", "reward", "terminated", "truncated", "timestep"])
NEXT = ep.Transitions(fields=["next_obs"])


def seen_in_buffer(buffer):
    def episodes(partial):
        data = buffer.episodes(partial=partial)
        return [
            (each["obs"].tolist(), each["final_obs"], each["terminated"].tolist(), first)
            for each, first in zip(data, data.first_timesteps.tolist())
        ]

    def steps(view):
        sampler = ep.Sampler(buffer, view)
        if not sampler.can_sample():
            return {}
        batch = sampler.get(sampler.ids())
        ids = batch.pop("id").tolist()
        return {i: {name: batch[name][row].item() for name in batch} for row, i in enumerate(ids)}

    try:
        current = np.atleast_2d(buffer.current_obs(stack=2)).tolist()
    except ValueError as error:
        assert "has no open episode" in str(error)
        current = None
    return {
        "sizes": (len(buffer), buffer.lengths.tolist()),
        "episodes": (episodes(False), episodes(True)),
        "steps": (steps(VIEW), steps(NEXT)),
        "current": current,
    }


def seen_in_model(model, resetting):
    """`resetting` is the lanes whose next row is a reset."""

    def described(each):
        times = range(each.evicted, len(each.steps))
        final = each.obs(len(each.steps)) if each.known else None
        flags = [each.steps[t]["terminated"] for t in times]
        return [each.obs(t) for t in times], final, flags, each.evicted

    kept = [episode for episode in model.episodes if episode.stored]
    whole = [episode for episode in kept if episode.finished and not episode.evicted]
    latest = [episodes[-1] if episodes else None for episodes in model.lanes]
    current = None
    if all(model.open_episode(lane) or lane in resetting for lane in range(len(latest))):
        current = [episode.frames(len(episode.steps), 2) for episode in latest]
    return {
        "sizes": (sum(each.stored for each in kept), [each.stored for each in kept]),
        "episodes": ([described(each) for each in whole], [described(each) for each in kept]),
        "steps": (model.samples(VIEW), model.samples(NEXT)),
        "current": current,
    }
