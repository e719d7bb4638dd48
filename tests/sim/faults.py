"""What goes wrong in a simulated run, drawn from its seed."""

from functools import partial


class Faults:
    """Makes links noisy, and causes a number of incidents: some at random times, and most at commits.

    Tying incidents to commits puts them where the flow is busy, however fast or slow it runs.
    """

    def __init__(self, world):
        self._world = world
        self._clock = world.clock
        self._random = random = world.random
        self._left = random.choice([1, 2, 3, 5, 8])
        self._chance = random.choice([0.01, 0.03, 0.1])
        self._noise = {
            "loss": random.choice([0, 0, 0, 0.01, 0.03, 0.1]),
            "duplication": random.choice([0, 0, 0.05, 0.3]),
            "jitter": random.choice([0, 0, 0.002, 0.03]),
        }
        world.note(f"faults: {self._left} incidents, {self._noise}")
        for link in world.net.links:
            link.set(**self._noise)
        world.on_start = lambda host: world.net.face(host.endpoint).set(**self._noise)
        world.on_commit = self._at_commit
        self._timer = self._clock.call_later(random.expovariate(2), self._at_any_time)

    def heal(self):
        world = self._world
        world.note("healed")
        self._timer.cancel()
        world.on_start = world.on_commit = None
        world.net.heal()
        for name in world.hosts:
            world.start(name)

    def _outage(self):
        return self._random.choice([0, 0.001, 0.01, 0.01, 0.1, 0.1, 0.3, 0.3, 1.2] * 4 + [7]) * self._random.random()

    def _at_commit(self, host, instance):
        if not self._left or self._random.random() >= self._chance:
            return None
        if self._random.random() < 0.35:
            self._clock.call_soon(self._incident)
            return None
        self._left -= 1
        self._clock.call_later(self._outage(), partial(self._world.start, host.name))
        return self._random.choice(["before", "after"])

    def _at_any_time(self):
        self._incident()
        if self._left:
            self._timer = self._clock.call_later(self._random.expovariate(2), self._at_any_time)

    def _incident(self):
        if self._left and self._world.on_commit is not None:
            self._left -= 1
            kinds = [
                self._crash,
                self._crash,
                self._blackout,
                self._partition,
                self._restart,
                self._hang_up,
                self._step,
            ]
            self._random.choice(kinds)(self._random.choice(list(self._world.hosts.values())), self._outage())

    def _crash(self, host, seconds):
        self._world.restart(host.name, seconds)

    def _blackout(self, host, seconds):
        for name in self._world.hosts:
            self._world.restart(name, seconds * self._random.random())

    def _partition(self, host, seconds):
        if links := host.forwarder.trunks + host.forwarder.clients:
            self._world.note(f"a link at {host.name} is cut for {seconds:.3f} s")
            link = self._random.choice(links)
            link.cut()
            self._clock.call_later(seconds, partial(setattr, link, "is_cut", False))

    def _restart(self, host, seconds):
        if host.forwarder.running:
            self._world.note(f"the forwarder of {host.name} is down for {seconds:.3f} s")
            host.forwarder.restart(seconds)

    def _hang_up(self, host, seconds):
        if host.up:
            self._world.note(f"{host.name} is disconnected for {seconds:.3f} s")
            self._world.net.face(host.endpoint).disconnect(seconds)

    def _step(self, host, seconds):
        skew = self._random.uniform(-200, 200)  # within what certificates allow for
        self._world.note(f"the wall clock of {host.name} steps to {skew:+.0f} s")
        self._world.step_wall(host.name, skew)
