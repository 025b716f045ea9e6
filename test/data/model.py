"""The naive twin of every buffer: Python lists of dicts, walked one step at a time."""

import copy


class Ring:
    def __init__(self, start, size):
        self.start, self.size = start, size
        self.clear()

    def clear(self):
        self.items, self.written = [], 0
        self.episode = []

    def append(self, item):
        item["slot"] = self.start + self.written % self.size
        self.written += 1
        self.items = [*self.items, item][-self.size :]
        episode = self.episode = [*self.episode, item]
        if is_done(item):
            self.episode = []
            return item["slot"], sum(i["rew"] for i in episode), len(episode), episode[0]["slot"]
        return item["slot"], 0, 0, episode[0]["slot"]

    def cut(self):
        if self.episode:
            self.items[-1]["truncated"] = True
        self.episode = []

    def earlier(self, place):
        return place if place == 0 or is_done(self.items[place - 1]) else place - 1

    def later(self, place):
        return place if place == len(self.items) - 1 or is_done(self.items[place]) else place + 1

    def stack(self, place, frames):
        places = [place]
        while len(places) < frames:
            places.insert(0, self.earlier(places[0]))
        return [self.items[p] for p in places]

    def nstep(self, place, gamma, n_step):
        total = 0
        for step in range(n_step):
            total += gamma**step * self.items[place]["rew"]
            if step == n_step - 1 or self.later(place) == place:
                break
            place += 1
        last = self.items[place]
        return total, 0 if last["terminated"] else gamma ** (step + 1), last["slot"]


class Model:
    def __init__(self, sizes, cached=False):
        self.rings = [Ring(sum(sizes[:i]), size) for i, size in enumerate(sizes)]
        self.cached = cached
        self.writable = self.rings[1:] if cached else self.rings

    def add(self, items, ids):
        results = [self.writable[i].append(dict(item)) for item, i in zip(items, ids, strict=True)]
        for env in sorted(ids) if self.cached else ():
            row = ids.index(env)
            if is_done(items[row]):
                moved = self.move(env)
                results[row] = (moved[0], *results[row][1:3], moved[3])
        return results

    def move(self, env):
        results = [self.rings[0].append(dict(item)) for item in self.writable[env].items]
        self.writable[env].clear()
        return results[-1]

    def cut(self, ids):
        for env in sorted(ids):
            self.writable[env].cut()
            if self.cached and self.writable[env].items:
                self.move(env)

    def update(self, other):
        slots = []
        for items in copy.deepcopy([ring.items for ring in other.rings if ring.items]):
            self.rings[0].cut()
            slots += [self.rings[0].append(item)[0] for item in items]
        return slots

    def reset(self):
        for ring in self.rings:
            ring.clear()

    def places(self):
        return [(ring, place) for ring in self.rings for place in range(len(ring.items))]


def is_done(item):
    return item["terminated"] or item["truncated"]
