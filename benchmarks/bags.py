"""Time rowwise Adagrad on an embedding table's bags against FBGEMM's backward and update.

FBGEMM must match torch: for torch 2.13, `pip install --no-deps fbgemm-gpu-cpu==1.8.0`.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import tvmopt
from benchmarks.measure import Comparison
from benchmarks.timing import Runner, interleave

OURS = "tvmopt"
LR, EPS = 0.01, 1e-8


class Bags:
    """Batches of bags, whose rows are scattered over the table and as popular as Zipf's law says."""

    def __init__(self, height: int, width: int, bags: int, length: int, exponent: float) -> None:
        random = np.random.default_rng(0)
        odds = np.arange(1, height + 1) ** -exponent
        drawn = random.choice(random.permutation(height), (64, bags * length), p=odds / odds.sum())
        self.batches, self.offsets = torch.from_numpy(drawn), torch.arange(bags + 1) * length
        self.table = torch.from_numpy(random.random((height, width), np.float32) - 0.5)
        self.gradient = torch.from_numpy(random.standard_normal((bags, width), np.float32))


# Each contestant has a table of its own. Its forward pass, which warms the listed rows, is not timed.
Contestant = tuple[Runner, torch.Tensor]


def ours(bags: Bags, expanded: bool = False) -> Contestant:
    table, batches, indices = bags.table.clone(), itertools.cycle(bags.batches), None
    optimizer = tvmopt.create("rowwise_adagrad", [table], lr=LR, eps=EPS, threads=torch.get_num_threads())

    def forward() -> None:
        nonlocal indices
        indices = next(batches)
        torch.nn.functional.embedding_bag(indices, table, bags.offsets, mode="sum", include_last_offset=True)

    def step() -> None:
        if expanded:
            optimizer.step([tvmopt.Rows(indices, bags.gradient.repeat_interleave(bags.offsets.diff(), 0))])
        else:
            optimizer.step([tvmopt.Rows(indices, bags.gradient, bags.offsets)])

    return Runner(step, forward), table


def fbgemm(bags: Bags) -> Contestant:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training

    module = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*bags.table.shape, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)],
        optimizer=training.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
    )
    (table,), batches, pooled = module.split_embedding_weights(), itertools.cycle(bags.batches), []
    table.copy_(bags.table)
    return Runner(
        lambda: pooled.pop().backward(bags.gradient),
        lambda: pooled.append(module(next(batches), bags.offsets)),
    ), table


CONTESTANTS: dict[str, Callable[[Bags], Contestant]] = {
    OURS: ours,
    "tvmopt, with a row of values for each index": partial(ours, expanded=True),
    "FBGEMM": fbgemm,
}


def measure(bags: Bags, rounds: int) -> dict[str, Comparison | str]:
    """Each contestant against ours, or why it is absent. All must agree on the first step."""
    runners, skipped, expected = {}, {}, None
    for name, contestant in CONTESTANTS.items():
        try:
            runners[name], table = contestant(bags)
        except (ImportError, OSError) as error:
            skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        runners[name].untimed()
        runners[name].timed()
        expected = table.clone() if expected is None else expected
        if torch.equal(table, bags.table) or not torch.allclose(table, expected, rtol=0, atol=LR / 1000):
            raise RuntimeError(f"{name} did not take the same step as {OURS}")
    times = interleave(runners, rounds, always=runners)
    return {name: Comparison.of(times[OURS], times[name], 0) for name in runners} | skipped


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.bags", description=__doc__)
    sizes = {"height": 2**20, "width": 64, "bags": 2048, "length": 20}
    for name, default in {
        **sizes,
        "exponent": 1.05,
        "rounds": 21,
        "threads": torch.get_num_threads(),
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    bags = Bags(*(getattr(options, name) for name in sizes), options.exponent)
    first = bags.batches[0]
    print(f"{len(first)} indices of {len(first.unique())} rows, on {options.threads} threads\n")
    print("| Backward and update | ms | Time over tvmopt's (quartiles) |\n|---|---|---|")
    for name, x in measure(bags, options.rounds).items():
        found = (
            f"| {x}"
            if isinstance(x, str)
            else f"{x.seconds * 1e3:.2f} | {x.ratio:.2f} ({x.low:.2f}–{x.high:.2f})"
        )
        print(f"| {name} | {found} |")


if __name__ == "__main__":
    main()
