"""The passes that make up a step. Each kernel has a list of them, which its bundle stores."""

from dataclasses import dataclass


class Phase:
    """Masks of passes. One call runs those of a kernel's passes that its mask names, in the list's order."""

    NORM = 1 | 2
    FETCH = 1 << 8  # no pass: it has a GPU copy a hyperparameter into the jobs
    STEP = ~(NORM | FETCH)


@dataclass(frozen=True)
class Pass:
    kind: str  # names the code that a back end writes for it
    bit: int
    # A pass that reads no arrays runs once for each job. The others sweep its segments.
    reads: str | None = None  # "gradient" or "all"
    writes: bool = False  # the caller's arrays
    stage: int = 0  # of the graph's nodes that it makes known

    @property
    def name(self) -> str:
        return f"{self.kind}{self.stage or ''}"


def passes_for(stages: int) -> tuple[Pass, ...]:
    """The list for a rule whose sums over the tensor are nested `stages` deep."""
    own = []
    for stage in range(1, stages + 1):
        bit = 8 if stage == 1 else Phase.FETCH << 2 * stage - 3  # bundle format 1 has the lower bits
        own += [Pass("reduce", bit, "all", stage=stage), Pass("combine", 2 * bit, stage=stage)]
    return (
        Pass("measure", 1, "gradient"),  # its squares, by segment
        Pass("total", 2),  # adds those to the gate
        Pass("prepare", 4),  # advances the clock and computes coefficients
        *own,  # the rule's sums, by segment, and then the coefficients that depend on them
        Pass("update", 32, "all", writes=True),
    )
