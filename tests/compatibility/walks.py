"""Steps that both the release and today's code can take, so that their results can be compared.

Under the release, `python walks.py OUT CASES [BUNDLE]` saves the results of CASES, a JSON list.
"""

import json
import sys

import numpy as np
from ml_dtypes import bfloat16

import tvmopt

DTYPES = {"float32": np.float32, "float64": np.float64, "bfloat16": bfloat16, "float16": np.float16}


def walk(create, rule, dtype, options, ways, put=np.array, get=np.array):
    """The weights, amounts, norms and decoded states after steps of each of the `ways`, by name."""
    rng, results = np.random.RandomState(0), {}

    def draw(shape):
        return put((rng.standard_normal(shape) * 10.0 ** rng.randint(-3, 1, shape)).astype(DTYPES[dtype]))

    # Enough for threads and for several partial sums, a tail alone, and two layouts that are not contiguous.
    params = [draw((131, 299)), draw((5, 1)), draw((7, 90))[:, ::3], draw((33, 6)).T]
    opt = create(rule, params, threads=2, **options)
    for number, way in enumerate(ways):
        grads, out = [draw(tuple(x.shape)) for x in params], None
        if way == "strided":
            grads = [draw(tuple(x.shape)[::-1]).T for x in params]
        elif way == "rows":
            grads = [tvmopt.Rows(put(np.array([4, 0, 4, 2])), draw((4, x.shape[1]))) for x in params]
        elif way == "out":
            out = [draw(tuple(x.shape)) for x in params]
        assert opt.step(grads, out=out)
        results |= {f"step {number}: weight {i}": get(x) for i, x in enumerate(params)}
        results |= {f"step {number}: out {i}": get(x) for i, x in enumerate(out or [])}
        results[f"step {number}: norm"] = opt.grad_norm or 0.0
    for key, entry in opt.state_dict(float32=True)["state"].items():
        results |= {f"{name} {key}": value for name, value in entry.items()}
    return {name: np.asarray(value, np.float64) for name, value in results.items()}


if __name__ == "__main__":
    sys.modules["torch"] = None  # TVM would spend seconds importing it
    out, cases, *bundle = sys.argv[1:]
    create = tvmopt.load(*bundle).create if bundle else tvmopt.create
    for place, case in enumerate(json.loads(cases)):
        np.savez(f"{out}/{place}.npz", **walk(create, *case))
