"""Train a small NumPy network on scikit-learn's handwritten digits with compiled AdamW and Muon steps.

python examples/digits.py [--bundle DIR]
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import tvmopt

Arrays = list[np.ndarray]
LAYERS = (64, 256, 128, 10)
LR, WEIGHT_DECAY = 2e-3, 0.01


def load_data() -> Arrays:
    """Training images, held-out images, training labels, held-out labels."""
    images, labels = load_digits(return_X_y=True)
    return train_test_split((images / 16).astype(np.float32), labels, stratify=labels, random_state=0)


def initial_params() -> Arrays:
    rng, params = np.random.default_rng(0), []
    for inputs, outputs in zip(LAYERS, LAYERS[1:], strict=False):
        params += [rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)), np.zeros(outputs)]
    return [param.astype(np.float32) for param in params]


def batches(images: np.ndarray, labels: np.ndarray, epochs: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(1)
    for _ in range(epochs):
        for batch in np.array_split(rng.permutation(len(images)), len(images) // 64):
            yield images[batch], labels[batch]


def forward(params: Arrays, images: np.ndarray) -> Arrays:
    """Each layer's input, then the logits."""
    values = [images]
    for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
        values.append(np.maximum(values[-1] @ weight + bias, 0))
    return [*values, values[-1] @ params[-2] + params[-1]]


def loss_and_grads(params: Arrays, images: np.ndarray, labels: np.ndarray) -> tuple[float, Arrays]:
    *inputs, logits = forward(params, images)
    logits -= logits.max(axis=1, keepdims=True)
    log_probabilities = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    targets = np.eye(LAYERS[-1], dtype=np.float32)[labels]
    error = (np.exp(log_probabilities) - targets) / len(labels)
    grads: Arrays = []
    for layer_input, weight in zip(inputs[::-1], params[-2::-2], strict=True):
        grads = [layer_input.T @ error, error.sum(axis=0), *grads]
        error = (error @ weight.T) * (layer_input > 0)
    return float(-(targets * log_probabilities).sum() / len(labels)), grads


class NumpyAdamW:
    """The same update in plain NumPy, for comparison."""

    def __init__(self, params: Arrays) -> None:
        self.slots = [(param, np.zeros_like(param), np.zeros_like(param)) for param in params]
        self.steps = 0

    def step(self, grads: Arrays) -> None:
        self.steps += 1
        for (param, mean, square), grad in zip(self.slots, grads, strict=True):
            mean += 0.1 * (grad - mean)
            square += 0.001 * (grad * grad - square)
            param *= 1 - LR * WEIGHT_DECAY
            param -= LR / (1 - 0.9**self.steps) * mean / (np.sqrt(square / (1 - 0.999**self.steps)) + 1e-8)


@threadpool_limits.wrap(1)  # the network is too small to gain from threads
def train(name: str, make_optimizer: Callable, data: Arrays) -> None:
    images, held_out_images, labels, held_out_labels = data
    params, seconds = initial_params(), []
    optimizer = make_optimizer(params)
    for batch in batches(images, labels, epochs=20):
        _, grads = loss_and_grads(params, *batch)
        start = time.perf_counter()
        optimizer.step(grads)
        seconds.append(time.perf_counter() - start)
    accuracy = np.mean(forward(params, held_out_images)[-1].argmax(axis=1) == held_out_labels)
    print(f"{name:7} held-out accuracy {accuracy:.1%}, median step {np.median(seconds) * 1e6:.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--bundle", metavar="DIR", help="with adamw, and perhaps muon_adamw")
    bundle = parser.parse_args().bundle
    try:
        source, data = tvmopt.load(bundle) if bundle else tvmopt, load_data()
        create = partial(source.create, lr=LR, weight_decay=WEIGHT_DECAY, threads=1)
        train("tvmopt", partial(create, "adamw"), data)
        if bundle and "muon_adamw" in source.rules:
            train("Muon", partial(create, "muon_adamw"), data)
    except tvmopt.Error as error:
        sys.exit(f"error: {error}")
    train("NumPy", NumpyAdamW, data)


if __name__ == "__main__":
    main()
