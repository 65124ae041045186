"""Rings under transactions that touch more than they may keep pending.

What such a transaction leaves is partly open, so these models predict bounds. A ring holds at
least what the latest touches gave it, going back for as long as those fit within the limits. It
holds at most what it would without limits, and loses only from its old end.
"""

from expect import Rows

from models.base import Model, call
from models.ring import Touch

# A step is a touch, or an exception block of further steps.
SETUP = """
CREATE OR REPLACE FUNCTION morphreg.admit_all(plan jsonb) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    step jsonb;
    admitted bigint := 0;
BEGIN
    FOR step IN SELECT jsonb_array_elements(plan -> 'steps') LOOP
        IF step ? 'steps' THEN
            BEGIN
                admitted := admitted + morphreg.admit_all(step);
            EXCEPTION WHEN raise_exception THEN
            END;
        ELSE
            admitted := admitted + morphreg.ring_admit(
                '', step ->> 0, step ->> 1, rpad(step ->> 2, (step ->> 3)::int))::int;
        END IF;
    END LOOP;
    IF plan -> 'fails' THEN RAISE 'undo'; END IF;
    RETURN admitted;
END $$;
ALTER EXTENSION morphreg ADD FUNCTION morphreg.admit_all;
"""


def surviving_touches(plan):
    for step in [] if plan["fails"] else plan["steps"]:
        if isinstance(step, dict):
            yield from surviving_touches(step)
        else:
            actor, touched, name, width = step
            yield Touch(actor, touched, name and name.ljust(width))


class OverflowingRings(Model):
    """Too many ids for a ring, and too many rings."""

    setup = SETUP
    actors = "abcde"

    def __init__(self, rng):
        super().__init__(rng)
        self.capacity = self.pick(1, 2, 4, 6)
        self.max_actors = self.pick(1, 2, 3, 4, 100)
        self.settings = {"ring_capacity": self.capacity, "ring_max_actors": self.max_actors}
        self.history = []  # every committed touch

    def touches(self, actors):
        """One or more steps of a plan."""
        actor, count = self.pick(*actors), self.pick(1, 1, 1, 1, 2, 30)
        ids = self.rng.sample(
            range(self.capacity + 2), self.pick(1, self.capacity, self.capacity + 2)
        )
        naming = self.pick(0, 0.3, 1)
        return [
            [actor, str(self.pick(*ids)), self.maybe(str(self.rng.randrange(1000)), naming), 3]
            for _ in range(count)
        ]

    def round_trip(self):
        """From the latest ring through the others, which may push it out, and back."""
        home = self.history[-1].ring if self.history else self.actors[0]
        others = [actor for actor in self.actors if actor != home][: self.max_actors]
        steps = [step for actor in [home, *others, home] for step in self.touches([actor])]
        return {"steps": steps, "fails": False}

    def plan(self, depth=0):
        actors = self.rng.sample(self.actors, self.rng.randint(1, len(self.actors)))
        steps = []
        for _ in range(self.pick(1, 2, 4, 8)):
            nests = depth < 2 and self.rng.random() < 0.3
            steps += [self.plan(depth + 1)] if nests else self.touches(actors)
        return {"steps": steps, "fails": depth > 0 and self.rng.random() < 0.2}

    def moves(self, client):
        return [
            (2, call("admit_all", plan=self.plan())),
            (1, call("admit_all", plan=self.round_trip())),
        ]

    def readings(self):
        return [call("ring_snapshot", namespace="", actor=actor) for actor in self.actors]

    def admit_all(self, client, plan):
        touches = list(surviving_touches(plan))
        for touch in touches:
            client.defer(commit=lambda touch=touch: self.history.append(touch), subject=touch)
        return len(touches)

    def replay(self, touches, actor):
        """The ids that these touches leave in a ring, most recent first, with their names."""
        entries = {}
        for touch in touches:
            if touch.ring == actor:
                old_name = entries.pop(touch.id, None)
                entries[touch.id] = touch.name or old_name
                if len(entries) > self.capacity:
                    del entries[next(iter(entries))]
        return dict(reversed(entries.items()))

    def latest_that_fit(self, touches):
        rings = set()
        for at in reversed(range(len(touches))):
            rings.add(touches[at].ring)
            if len(rings) > self.max_actors:
                return touches[at + 1 :]
        return touches

    def must_be_evicted(self, actor):
        return all(touch.ring != actor for touch in self.latest_that_fit(self.history))

    def ring_snapshot(self, client, namespace, actor):
        pending = client.pending()
        touches = self.history + pending
        least = self.replay(self.latest_that_fit(touches), actor)
        most = {} if not pending and self.must_be_evicted(actor) else self.replay(touches, actor)
        last_names = {each.id: each.name for each in touches if each.ring == actor and each.name}

        def within_bounds(rows):
            if not isinstance(rows, list):
                return False
            # Until the commit, a ring that it is going to evict still shows older touches.
            rows = rows[: len(least)] if pending else rows
            ids = [row["id"] for row in rows]
            return (
                len(ids) >= len(least)
                and ids == list(most)[: len(ids)]
                and all(
                    row["name"] in (least.get(row["id"]), last_names.get(row["id"]))
                    or (pending and not least[row["id"]])
                    for row in rows
                )
            )

        return Rows(f"at least {list(least)} and at most {list(most)}", within_bounds)


class OverflowingMemory(OverflowingRings):
    """Too many bytes. Rings "a" and "b" can each fill the memory; the others stay small."""

    large = "ab"
    surely_fit = 30  # of their entries

    def __init__(self, rng):
        super().__init__(rng)
        self.capacity, self.max_actors = 1000, 100
        self.settings = {"ring_capacity": 1000, "ring_max_actors": 100, "ring_memory": "64kB"}

    def touches(self, actors):
        actor = self.pick(*actors)
        count, ids, width = 1, 5, 3
        if actor in self.large:
            count, ids, width = self.pick(1, 1, 20, 150), self.pick(10, 1000), 1000
        return [
            [actor, str(self.rng.randrange(ids)), str(self.rng.randrange(1000)), width]
            for _ in range(count)
        ]

    def latest_that_fit(self, touches):
        """Rings are evicted whole, so one touch of a large ring may cost all that came before."""
        small_seen, large_ring, large_ids = False, None, set()
        for at in reversed(range(len(touches))):
            touch = touches[at]
            if touch.ring in self.large:
                large_ring = large_ring or touch.ring
                large_ids.add(touch.id)
                if small_seen or touch.ring != large_ring or len(large_ids) > self.surely_fit:
                    return touches[at + 1 :]
            elif large_ring:
                return touches[at + 1 :]
            else:
                small_seen = True
        return touches

    def must_be_evicted(self, actor):
        return False
