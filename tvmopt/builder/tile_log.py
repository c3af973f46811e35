"""The tuning log of the products' tile, for one dtype on one target. Every rule with products shares it."""

import hashlib
import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..runtime.abi.matrices import TILE
from .log import expect, is_positive, opened, write_lines

FORMAT = 1
_KIND = "tvmopt tile log"


@dataclass
class TileLog:
    target: str
    dtype: str
    hardware: str
    winner: dict[str, Any] | None = None  # a trace, and the re-timing's verdict
    settled: bool = False  # whether the winner was chosen with all the trials known
    trials: list[dict[str, Any]] = field(default_factory=list)  # a trace, and its GFLOP/s or an error

    def _checksum(self) -> str:
        """Only TVM can tell a sound trace from a damaged one, and a cache hit must not load it."""
        traces = [each["trace"] for each in (*self.trials, *filter(None, [self.winner]))]
        return hashlib.sha256(json.dumps([TILE, self.dtype, traces]).encode()).hexdigest()[:16]

    def write(self, path: Path) -> None:
        write_lines(path, {"kind": _KIND, "format": FORMAT, "checksum": self._checksum(), **vars(self)})

    @classmethod
    def read(cls, path: Path) -> "TileLog":
        with opened(path, _KIND, FORMAT, "delete it, or tune into another folder") as content:
            log = cls(**{each.name: content[each.name] for each in fields(cls)})
            expect(content["checksum"] == log._checksum(), "its traces do not match their checksum")
            expect(all("error" in x or is_positive(x["gflops"]) for x in log.trials), "a trial has no speed")
            if log.winner is not None:
                verdict = type(log.winner["kept"]) is bool and is_positive(log.winner["speedup"])
                expect(verdict, "the winner has no verdict")
            return log
