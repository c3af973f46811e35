"""Random bits for stochastic rounding: a hash of stream, step, occurrence and element, with no state."""

from ..ir.emit import Value

_GOLDEN = 0x9E3779B9
_GOLDEN_64 = 0x9E3779B97F4A7C15


def _mixed(x: Value) -> Value:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def step_key(stream: Value, step: Value) -> Value:
    """The int64 key of one parameter's step."""
    return _mixed(_mixed(stream.bits_as("uint64")) + step.to("int64").bits_as("uint64") * _GOLDEN_64).bits_as(
        "int64"
    )


def next_key(key: Value) -> Value:
    """The key for a row's next occurrence within a step."""
    return _mixed(key.bits_as("uint64") + _GOLDEN_64).bits_as("int64")


class Noise:
    """Random words for `lanes` elements from `index` on.

    Each word is a bijection of the key, which is fresh on every step, so one element's draws are uniform
    and independent over time. That is all that unbiased rounding needs.
    """

    def __init__(self, key: Value, index: Value, lanes: int) -> None:
        counter = key.code.ramp(index.to("uint32") * _GOLDEN + key.to("uint32"), _GOLDEN, lanes)
        self._word = counter ^ (counter >> 16)

    def bits(self, draw: int, count: int) -> Value:
        """`count` random bits. Each array that is rounded takes its own `draw`.

        Two draws share a multiply, from its two ends. Where they overlap, one's leading bits are the other's
        last, which seldom decide a rounding.
        """
        product = self._word * pow(0x85EBCA6B, draw // 2 + 1, 1 << 32)
        return product & (1 << count) - 1 if draw % 2 else product >> 32 - count
