"""What the planner knows of a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from tilemm.errors import OptionError

OLDEST_GENERATION = 75


@dataclass(frozen=True)
class Target:
    name: str
    generation: int  # the compute capability, as in sm_90
    sms: int
    shared_bytes: int  # the most that one block can have
    l2_bytes: int
    megahertz: int  # its highest clock
    gigabytes_a_second: int  # its memory's peak

    @property
    def arch(self) -> str:
        """The compiler's name for it. wgmma exists only under sm_90a."""
        return "sm_90a" if self.generation == 90 else f"sm_{self.generation}"


# A common card of each generation, for planning with no device at hand.
TYPICAL = {
    target.generation: target
    for target in (
        Target("T4", 75, 40, 65536, 4 << 20, 1590, 320),
        Target("A100", 80, 108, 166912, 40 << 20, 1410, 2039),
        Target("RTX 3090", 86, 82, 101376, 6 << 20, 1695, 936),
        Target("RTX 4090", 89, 128, 101376, 72 << 20, 2520, 1008),
        Target("H100", 90, 132, 232448, 50 << 20, 1980, 3352),
        Target("B200", 100, 148, 232448, 126 << 20, 1965, 7672),
        Target("RTX 5090", 120, 170, 101376, 96 << 20, 2407, 1792),
    )
}


def typical_target(arch: str) -> Target:
    for target in TYPICAL.values():
        if arch in (target.arch, f"sm_{target.generation}"):
            return target
    raise OptionError(f"arch is {arch!r}. Use one of {', '.join(t.arch for t in TYPICAL.values())}.")
