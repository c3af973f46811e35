"""Finds the basic blocks and the loops in x86-64 and aarch64 assembly."""

import re
from dataclasses import dataclass, field

_LABEL = r"\.LBB\d+_\d+"
_NEVER_FALLS_THROUGH = re.compile(r"(jmp|b|br|retq?)\b")


@dataclass(eq=False)
class Block:
    instructions: list = field(default_factory=list)
    before: list = field(default_factory=list)
    after: list = field(default_factory=list)


def blocks(listing, function):
    """A function's basic blocks, linked by its branches. The first is its entry."""
    text = re.search(rf"(?ms)^{function}:.*?^\.Lfunc_end", listing)[0]
    found, labelled = [Block()], {}
    for line in text.splitlines():
        if label := re.match(f"({_LABEL}):", line):
            found.append(labelled.setdefault(label[1], Block()))
        elif re.match(r"\s+[a-z]", line):
            found[-1].instructions.append(" ".join(re.split(r"//|\s# ", line)[0].split()))
            if re.search(_LABEL, line):
                found.append(Block())
    for block, following in zip(found, [*found[1:], None], strict=True):
        last = block.instructions[-1] if block.instructions else ""
        block.after = [labelled[label] for label in re.findall(_LABEL, last)]
        if following and not _NEVER_FALLS_THROUGH.match(last.replace("b.", "b_")):
            block.after.append(following)
        for other in block.after:
            other.before.append(block)
    return found


def reached(starts, way, barred=()):
    seen, waiting = set(), list(starts)
    while waiting:
        if (block := waiting.pop()) not in seen and block not in barred:
            seen.add(block)
            waiting += getattr(block, way)
    return seen


def innermost_loops(found):
    """Each as a set of blocks: a head, and those that lead back to it and can't be reached without it."""
    live, loops = reached(found[:1], "after"), []
    for head in found:
        latches = (set(head.before) & live) - reached(found[:1], "after", [head])
        if latches:
            loops.append({head} | reached(latches, "before", [head]) & live)
    return [loop for loop in loops if not any(other < loop for other in loops)]
