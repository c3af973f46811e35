"""8-bit state: a window onto bfloat16, with 3 mantissa bits, that a scale byte slides for each block.

Magnitude code c is worth (1 + c % 8 / 8) * 2^(c // 8 + scale - 127), except that 0 is zero and the top code
is NaN, which stands for infinity too. A signed state has 7 bits of magnitude and a non-negative one 8.
Rounding to 3 mantissa bits needs no scale, so all that follows it is 16-bit integer work.
"""

import math
from dataclasses import dataclass

from ...runtime.abi.formats import MINIFLOAT
from ..ir.emit import Value
from .storage import Random, widen

_SIGN, _KEPT, _NAN, _SMALLEST_NORMAL = 0x8000, 0x7FF0, 0x7FC0, 0x0080


@dataclass(frozen=True)
class Coding:
    """How to encode one block, in bfloat16 bit patterns held as int16."""

    base: Value  # of code 0, were it not zero
    zero_up_to: Value


@dataclass(frozen=True)
class Minifloat:
    nonnegative: bool

    @property
    def _top(self) -> int:
        return MINIFLOAT.top_code(self.nonnegative)

    @staticmethod
    def scale(byte: Value) -> Value:
        return byte.to("uint16") << 7

    def decode(self, stored: Value, byte: Value) -> Value:
        word = (
            stored.to("uint16") if self.nonnegative else stored.bits_as("int8").to("int16").bits_as("uint16")
        )
        code = (word << 4) & (self._top << 4)
        magnitude = code.equals(self._top << 4).select(
            _NAN, code.equals(0).select(code, code + self.scale(byte))
        )
        return widen(magnitude if self.nonnegative else magnitude | (word & _SIGN), "bfloat16")

    @staticmethod
    def rounded(x: Value, random: Random | None) -> Value:
        """A uint16 whose top 12 bits are x, rounded stochastically or, without `random`, to nearest."""
        carryless = (x < math.inf).select(x, math.inf)  # adding to a NaN could carry into its sign
        return x.code.high_half(carryless.bits_as("uint32") + (random(20) if random else 1 << 19))

    @staticmethod
    def peak(rounded: Value) -> Value:
        """An int16 that orders finite magnitudes. Others come out negative, so that they set no scale."""
        return ((rounded & _KEPT) + _SMALLEST_NORMAL).bits_as("int16")

    def scale_byte(self, peak: Value) -> Value:
        """The least scale that fits a block's largest `peak` under the top code."""
        excess = ((peak.to("int32") - _SMALLEST_NORMAL) >> 4) - (self._top - 1)
        return ((excess + 7) >> 3).at_least(1).to("uint8")

    def coding(self, byte: Value, random: Random | None) -> Coding:
        """A signed value below code 1 becomes that or zero, without bias. One draw serves the whole block.

        A non-negative one becomes code 1, since a divisor rounded to zero would fling its weight.
        """
        base = self.scale(byte)
        limit = byte.code.value(_SMALLEST_NORMAL, "int16")
        if not self.nonnegative:
            fraction = random(24).to("float32") * 2.0**-24 if random else 0.5
            drawn = byte.code.high_half((widen(base + 16, "bfloat16") * fraction).bits_as("uint32"))
            limit = drawn.bits_as("int16").at_least(limit)
        return Coding(base.bits_as("int16"), limit)

    def encode(self, rounded: Value, coding: Coding) -> Value:
        magnitude = (rounded & _KEPT).bits_as("int16")
        code = ((magnitude - coding.base) >> 4).at_least(1).at_most(self._top)
        code = (magnitude > coding.zero_up_to).select(code, 0).bits_as("uint16")
        return (code if self.nonnegative else code | ((rounded >> 8) & 0x80)).to("uint8")
