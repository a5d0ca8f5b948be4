"""The arguments that every built-in phase environment takes to describe its schedule."""

from collections.abc import Sequence

from phasejax.core.schedule import Schedule


def resolve_timing(
    *,
    phases: int | None,
    dwell: int | Sequence[int] | None,
    schedule: Schedule | None,
    cycles: int | None,
    listed: dict[str, object],
    defaults: tuple[int, int, int],
) -> tuple[Schedule, int]:
    """The schedule and the cycles in an episode.

    `listed` holds the arguments that may give one entry a phase, and `defaults` is (phases, dwell, cycles).
    """
    lengths = {name: len(value) for name, value in listed.items() if _is_list(value)}  # type: ignore[arg-type]
    if schedule is None:
        if phases is None:
            phases = next(iter(lengths.values()), len(dwell) if _is_list(dwell) else defaults[0])  # type: ignore[arg-type]
        schedule = Schedule.cycle(phases, defaults[1] if dwell is None else dwell)
    elif not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a Schedule, not {schedule!r}")
    elif phases is not None or dwell is not None:
        raise ValueError("a schedule already fixes phases and dwell; pass either it or them")
    for name, length in lengths.items():
        if length != schedule.phases:
            raise ValueError(f"{name} has {length} entries for {schedule.phases} phases; give one a phase")
    if cycles is None:
        cycles = defaults[2] if schedule.periodic else 1
    return schedule, cycles


def _is_list(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
