"""The whole contract on plain lists: slow, and obviously right.

The observation at timestep `t` of episode `e` is `1000 * e + t`, so data shows where it came from.
"""

from dataclasses import dataclass, field

import numpy as np

import episodic as ep


@dataclass
class Episode:
    number: int
    steps: list = field(default_factory=list)  # dicts of id, reward, discount, terminated
    evicted: int = 0
    finished: bool = False
    known: bool = True

    def obs(self, t):
        if t == len(self.steps) and not self.known:
            t -= 1
        return 1000 * self.number + t

    @property
    def lost(self):
        return self.finished and not self.known and not self.steps[-1]["terminated"]

    @property
    def stored(self):
        return len(self.steps) - self.evicted

    def end(self, reads_next):
        return len(self.steps) - (reads_next and self.lost)

    def row(self, t):
        step, last = self.steps[t], self.finished and t == len(self.steps) - 1
        return {
            "obs": self.obs(t),
            "action": -self.obs(t),
            "reward": step["reward"],
            "discount": step["discount"],
            "terminated": step["terminated"],
            "truncated": last and not step["terminated"],
            "next_obs": self.obs(t + 1),
            "timestep": t,
            "step_id": step["id"],
        }

    def frames(self, t, stack):
        if stack is None:
            return self.obs(t)
        return [self.obs(max(t - back, 0)) for back in reversed(range(stack))]

    def as_dict(self, discounts):
        rows = [self.row(t) for t in range(len(self.steps))]
        names = ["obs", "action", "reward", "terminated", *["discount"] * discounts]
        final = self.obs(len(rows)) if self.known else None
        return {name: np.array([row[name] for row in rows]) for name in names} | {
            "final_obs": final
        }


class Model:
    def __init__(self, num_lanes=1, share=10**9, discounts=False):
        self.lanes = [[] for _ in range(num_lanes)]
        self.episodes, self.share, self.discounts = [], share, discounts
        self.stored_names = ["obs", "action", "reward", "terminated", "truncated"]
        self.stored_names += ["discount"] * discounts

    def open_episode(self, lane):
        latest = self.lanes[lane][-1] if self.lanes[lane] else None
        return latest if latest and not latest.finished else None

    def start(self, lane, number):
        if running := self.open_episode(lane):
            running.finished = True
        self.lanes[lane].append(Episode(number))
        self.episodes.append(self.lanes[lane][-1])

    def add(self, lane, step_id, reward, discount=1.0, terminated=False, ends=False, known=True):
        episode = self.open_episode(lane)
        step = {"id": step_id, "reward": reward, "discount": discount, "terminated": terminated}
        episode.steps.append(step)
        episode.finished, episode.known = ends, known or not ends
        if sum(each.stored for each in self.lanes[lane]) > self.share:
            next(each for each in self.lanes[lane] if each.stored).evicted += 1

    def clear(self):
        for episode in self.episodes:
            episode.evicted = len(episode.steps)

    def stored_steps(self):
        return {
            episode.steps[t]["id"]: (episode, t)
            for episode in self.episodes
            for t in range(episode.evicted, len(episode.steps))
        }

    def as_episodes(self):
        return ep.Episodes.from_list(each.as_dict(self.discounts) for each in self.episodes)

    def samples(self, view, completed_only=False):
        """What the view reads at every eligible anchor, by id."""
        read = {ep.Windows: self.window, ep.Transitions: self.transition}.get(
            type(view), self.whole
        )
        if getattr(view, "cross_episodes", False):
            read = lambda *place: self.crossing(*place, completed_only)  # noqa: E731
        found = {
            step_id: read(view, episode, t)
            for step_id, (episode, t) in sorted(self.stored_steps().items())
            if episode.finished or not completed_only
        }
        return {step_id: sample for step_id, sample in found.items() if sample is not None}

    def sizes(self, view, length):
        if isinstance(view.fields, dict):
            return view.fields
        return dict.fromkeys(view.fields or self.stored_names, length)

    def window(self, view, episode, t):
        sizes = self.sizes(view, view.length)
        end = episode.end("next_obs" in sizes or sizes.get("obs", 0) > view.length)
        first = t - view.before
        overhang = first + view.length - end
        allowed = 0
        if view.pad and episode.finished:
            allowed = view.length if view.after is None else view.after
        starts_well = first >= episode.evicted or (view.pad and not episode.evicted)
        on_stride = (t if view.pad else first) % view.stride == 0
        if t >= end or overhang > allowed or not starts_well or not on_stride:
            return None
        return self.padded(episode, first, view.length, sizes, end, view.pad)

    def padded(self, episode, first, length, sizes, end, pad):
        def value(name, t, longer):
            inside = min(max(t, 0), end - (not longer))
            if inside != t and (pad == "zero" or name == "step_id"):
                return -1 if name == "step_id" else 0
            return episode.obs(inside) if longer else episode.row(inside)[name]

        sample = {
            name: [value(name, t, size > length) for t in range(first, first + size)]
            for name, size in sizes.items()
        }
        if pad:
            sample["mask"] = [0 <= t < end for t in range(first, first + length)]
        return sample

    def whole(self, view, episode, t):
        end = episode.end("next_obs" in (view.fields or ()))
        if t or not episode.finished or not end:
            return None
        return self.padded(episode, 0, end, self.sizes(view, end), end, "zero") | {"length": end}

    def crossing(self, view, episode, t, completed_only):
        stream = []
        for each in next(lane for lane in self.lanes if any(e is episode for e in lane)):
            if not each.stored or (completed_only and not each.finished):
                continue
            count = len(each.steps)
            for at in range(each.evicted, count + (each.finished and not each.lost)):
                row = each.row(at) if at < count else dict.fromkeys(each.row(0), 0)
                if at == count:
                    row |= {"obs": each.obs(at), "timestep": at, "step_id": -1}
                row["is_first"] = at == 0
                row["is_last"] = each.finished and at == count - each.lost
                row["is_terminal"] = at > each.evicted and each.steps[at - 1]["terminated"]
                stream.append(row)
        first = [row["step_id"] for row in stream].index(episode.steps[t]["id"]) - view.before
        if first < 0 or first + view.length > len(stream) or t % view.stride:
            return None
        sizes = self.sizes(view, view.length)
        sizes = sizes | dict.fromkeys(["is_first", "is_last", "is_terminal"], view.length)
        return {name: [row[name] for row in stream[first : first + n]] for name, n in sizes.items()}

    def transition(self, view, episode, t):
        names = list(view.fields or [*self.stored_names, "next_obs"])
        end = episode.end("next_obs" in names)
        if t >= end or max(t - (view.stack or 1) + 1, 0) < episode.evicted:
            return None
        sample, reward, discount = episode.row(t), 0, 1
        for at in range(t, min(t + view.n_step, end)):
            last = episode.row(at)
            reward += discount * last["reward"]
            discount *= (view.gamma or 0) * (last["discount"] if self.discounts else 1)
            if last["terminated"]:
                discount = 0
                break
        sample |= {name: last[name] for name in ("terminated", "truncated")}
        sample |= {
            "obs": episode.frames(t, view.stack),
            "next_obs": episode.frames(at + 1, view.stack),
        }
        if view.gamma is not None:
            sample |= {"reward": reward, "discount": discount}
            names.append("discount")
        return {name: sample[name] for name in names}

    def probabilities(self, view, by, completed_only=False):
        """The exact chance of each eligible id."""
        places, anchors = self.stored_steps(), {}
        for step_id in self.samples(view, completed_only):
            anchors.setdefault(places[step_id][0].number, []).append(step_id)
        chances = {}
        for ids in anchors.values():
            episode = places[ids[0]][0]
            rules = {"length": episode.stored, "uniform": len(ids), "episode": 1}
            weight = rules[by] if isinstance(by, str) else by[self.episodes.index(episode)]
            chances |= dict.fromkeys(ids, weight / len(ids))
        return {step_id: chance / sum(chances.values()) for step_id, chance in chances.items()}
