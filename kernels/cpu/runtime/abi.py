"""The tables through which a program drives the native runtime. Every field is 64 bits wide."""

from __future__ import annotations

from enum import IntEnum, auto


class Record(IntEnum):
    """Members are byte offsets. The last, SIZE, is the record's."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return 8 * count


class Header(Record):
    STEPS = auto()
    STEP_COUNT = auto()
    PATCHES = auto()
    PATCH_COUNT = auto()
    STATUS = auto()  # its address
    POOL = auto()
    PROFILE = auto()  # the address of each step's nanoseconds so far, or zero
    SIZE = auto()


class Patch(Record):
    """An argument that is the address of one of the caller's tensors."""

    ARGUMENT = auto()  # its address
    TENSOR = auto()
    SIZE = auto()


class Step(Record):
    """Tasks that may run at the same time. With a counter, it is instead the end of a loop."""

    TASKS = auto()
    TASK_COUNT = auto()
    MOST_PARTS = auto()  # how many threads it is worth
    TRIGGER = auto()  # the address of a flag without which the step is skipped, or zero
    COUNTER = auto()  # its address, or zero
    ROUNDS = auto()
    BODY_STEPS = auto()
    SIZE = auto()


class Call(Record):
    """A task: see `kernel.Task`."""

    KERNEL = auto()
    ARGUMENTS = auto()
    BEGIN = auto()
    END = auto()
    TOTAL = auto()
    SIZE = auto()


class Slot(Record):
    """How one thread is handed a part of a step. Slot 0 is the caller's, and holds the pool's own state."""

    POSTED = auto()  # whoever swaps a 1 out of this runs the part
    FINISHED = auto()
    STEP = auto()
    PART = auto()
    PARTS = auto()
    ASLEEP = auto()
    IN_USE = auto()  # slot 0: a caller has the pool
    WORKERS = auto()  # slot 0: how many threads have been started


SLOT_BYTES = 128  # two cache lines, as processors fetch them in pairs
MOST_THREADS = 64
