"""A rule that uses each kind of reduction on the others, and the same in NumPy."""

from tvmopt.rules import State, column_mean, row_mean, rule, tensor_sum, where


def woven():
    @rule(states={"columns": State(0.5, per_column=True)})
    def woven(w, g, s, h):
        rows = row_mean(g * g * s.columns)
        first = column_mean(g * g / rows) + column_mean(rows)
        second = column_mean(w * row_mean(first * g) / rows) / tensor_sum(first)
        amount = where(first > 2.5, second, g / first) + rows
        return amount, {"columns": s.columns + second * second}

    return woven


def woven_step(w, g, columns):
    def down(x):
        return x.mean(-2, keepdims=True)

    rows = (g * g * columns).mean(-1, keepdims=True)
    first = down(g * g / rows) + down(rows)
    second = down(w * (first * g).mean(-1, keepdims=True) / rows) / (first.sum() * g.shape[-2])
    return w - ((first > 2.5) * second + (first <= 2.5) * g / first + rows), columns + second * second
