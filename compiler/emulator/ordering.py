"""Happens-before, with sparse vector clocks.

A clock maps a timeline (a thread, a warp, a block, a queue of copies) to how many of its periods are known to be over.
An access is stamped with its period on three timelines, so a barrier costs one entry and not one for each thread.
Clocks are never changed once made, which lets all the threads that leave a barrier share one.
"""

from __future__ import annotations

from collections.abc import Iterable

Clock = dict[object, int]

# A release holds its clocks unmerged up to this many, since most releases are never acquired.
_LOOSE_CLOCKS = 32


def join(clocks: Iterable[Clock]) -> Clock:
    distinct = sorted({id(clock): clock for clock in clocks if clock}.values(), key=len)
    if len(distinct) < 2:
        return distinct[0] if distinct else {}
    merged = distinct.pop().copy()
    for clock in distinct:
        for timeline, periods in clock.items():
            if merged.get(timeline, 0) < periods:
                merged[timeline] = periods
    return merged


class Release:
    """Accesses that come before whoever acquires this. Immutable; `|` gives the union."""

    __slots__ = ("_after", "_before", "clocks")

    def __init__(self, *clocks: Clock) -> None:
        self.clocks = clocks
        self._before: Clock | None = None
        self._after: Clock = {}

    def __or__(self, other: Release) -> Release:
        if other is self or not other.clocks:
            return self
        if not self.clocks:
            return other
        clocks = self.clocks + other.clocks
        return Release(*clocks) if len(clocks) <= _LOOSE_CLOCKS else Release(join(clocks))

    def joined_with(self, known: Clock) -> Clock:
        # Threads tend to arrive with one shared clock, and should leave with one.
        if known is not self._before:
            if len(self.clocks) > 1:
                self.clocks = (join(self.clocks),)
            self._before, self._after = known, join((known, *self.clocks))
        return self._after


NO_RELEASE = Release()


def union(releases: Iterable[Release]) -> Release:
    distinct = set(releases) - {NO_RELEASE}
    if len(distinct) < 2:
        return distinct.pop() if distinct else NO_RELEASE
    return Release(*{id(clock): clock for release in distinct for clock in release.clocks}.values())


class Stamp:
    """Who made an access, and in which period of their own, their warp's and their block's timeline."""

    __slots__ = ("block", "block_period", "owner", "period", "warp", "warp_period")

    def __init__(
        self, owner: object, period: int, warp: object, warp_period: int, block: object, block_period: int
    ) -> None:
        self.owner = owner
        self.period = period
        self.warp = warp
        self.warp_period = warp_period
        self.block = block
        self.block_period = block_period

    def precedes(self, agent: Agent) -> bool:
        known = agent.known
        return (
            self.owner is agent.stamp.owner
            or known.get(self.block, 0) > self.block_period
            or known.get(self.warp, 0) > self.warp_period
            or known.get(self.owner, 0) > self.period
        )


class Agent:
    """Anything that accesses memory: a thread, or a transfer that runs beside it."""

    __slots__ = ("known", "stamp")

    known: Clock
    stamp: Stamp

    def release(self) -> Release:
        """Everything that this agent has done or waited for so far."""
        now = self.stamp
        self.stamp = Stamp(now.owner, now.period + 1, now.warp, now.warp_period, now.block, now.block_period)
        return Release(self.known, {now.owner: now.period + 1})

    def acquire(self, release: Release) -> None:
        if release.clocks:
            self.known = release.joined_with(self.known)


class Transfer(Agent):
    """An asynchronous operation. Make its accesses at once: whatever touches the same elements races with it, until
    that agent has acquired the transfer's `release()`.

    Transfers that complete in order may share a `queue` (any object), which keeps clocks small. Releasing one then
    releases all of that queue up to and including its `batch`.
    """

    __slots__ = ("_issuer", "name")

    def __init__(self, name: str, issuer: object, after: Release, queue: object = None, batch: int = 0) -> None:
        self.name = name
        self._issuer = issuer
        self.known = after.joined_with({})
        self.stamp = Stamp(self, 0, None, 0, self if queue is None else queue, batch)

    def release(self) -> Release:
        return Release(self.known, {self.stamp.block: self.stamp.block_period + 1})

    def __str__(self) -> str:
        return f"the {self.name} of {self._issuer}"
