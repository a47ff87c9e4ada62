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
    ended_empty: bool = False  # it was cut off with no step stored, so its stream has no final row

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

    @property
    def stream_rows(self):
        return len(self.steps) + (self.finished and not self.lost and not self.ended_empty)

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


@dataclass
class OneOf:
    """In a sample, the values that some keys may have together, as a list of tuples."""

    keys: tuple
    options: list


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
            running.finished, running.ended_empty = True, not running.stored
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
        """What the view, or a list of one and those after it, reads at every anchor, by id."""
        views = view if isinstance(view, list) else [view]
        completed_only = completed_only or any(isinstance(each, ep.Goals) for each in views)

        def read(each, *place):
            if isinstance(each, ep.Goals):
                return self.goals(each, *place, getattr(views[0], "stack", None))
            if isinstance(each, ep.Windows) and each.cross_episodes:
                return self.crossing(each, *place, completed_only)
            readers = {
                ep.Windows: self.window,
                ep.Transitions: self.transition,
                ep.WholeEpisodes: self.whole,
                ep.Offsets: self.offsets,
            }
            return readers[type(each)](each, *place)

        found = {}
        for step_id, (episode, t) in sorted(self.stored_steps().items()):
            if episode.finished or not completed_only:
                parts = [read(each, episode, t) for each in views]
                if None not in parts:
                    found[step_id] = {key: value for part in parts for key, value in part.items()}
        return found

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
        pad = None if view.ragged else "zero"
        return self.padded(episode, 0, end, self.sizes(view, end), end, pad) | {"length": end}

    def offsets(self, view, episode, t):
        end = episode.end("next_obs" in view.fields)
        sample, masks = {}, {}
        for name, offsets in view.fields.items():
            steps = [t + offset for offset in offsets]
            masks[name] = [0 <= at < end for at in steps]
            missing = episode.evicted and min(steps) < episode.evicted
            to_come = not episode.finished and max(steps) >= end
            if t >= end or missing or to_come or (view.pad is None and not all(masks[name])):
                return None
            sample[view.prefix + name] = [
                self.padded(episode, at, 1, {name: 1}, end, view.pad)[name][0] for at in steps
            ]
        return sample | {view.prefix + "mask": masks}

    def goals(self, goals, episode, t, stack):
        last = len(episode.steps) - (not episode.known)  # of the observations that are known
        if goals.future and t == last:
            return None
        offsets = [0] * bool(goals.anchor) + [last - t] * bool(goals.final)
        offsets += range(1, last - t + 1) if goals.future else []
        options = [(episode.frames(t + offset, stack), offset) for offset in offsets]
        for other, at in self.stored_steps().values() if goals.random else ():
            if other.finished and max(at - (stack or 1) + 1, 0) >= other.evicted:
                options.append((other.frames(at, stack), -1))
        return {goals.name: OneOf((goals.name, f"{goals.name}_offset"), options)}

    def crossing(self, view, episode, t, completed_only):
        stream, rows_before, place = [], 0, None
        for each in next(lane for lane in self.lanes if any(e is episode for e in lane)):
            if each is episode:
                place = rows_before + t
            rows_before += each.stream_rows
            if not each.stored or (completed_only and not each.finished):
                continue
            if each.evicted:  # no window reaches across missing steps
                if place is not None and each is not episode:
                    break
                stream = []
            count = len(each.steps)
            for at in range(each.evicted, count + (each.finished and not each.lost)):
                row = each.row(at) if at < count else dict.fromkeys(each.row(0), 0)
                if at == count:
                    row |= {"obs": each.obs(at), "timestep": at, "step_id": -1}
                row["is_first"] = at == 0
                row["is_last"] = each.finished and at == count - each.lost
                row["is_terminal"] = at > 0 and each.steps[at - 1]["terminated"]
                stream.append(row)
        first = [row["step_id"] for row in stream].index(episode.steps[t]["id"]) - view.before
        if first < 0 or first + view.length > len(stream) or place % view.stride:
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
