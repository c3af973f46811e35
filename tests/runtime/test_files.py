"""Paths that lead nowhere."""

import numpy as np
import pytest

import tvmopt
from tests.harness import refused


def optimizer():
    return tvmopt.create("sgd", [np.zeros(3, np.float32)])


USES = {
    "save": lambda path: optimizer().save(path),
    "load": lambda path: optimizer().load(path),
    "bundle": tvmopt.load,
    "build": lambda path: tvmopt.build("sgd", path),
    "logs": lambda path: tvmopt.build("sgd", path.parents[1] / "unwritten", logs=path),
    "rule": lambda path: tvmopt.create(path, [np.zeros(3, np.float32)]),
}


@pytest.mark.parametrize("inside", ["", "deeper.py"])
@pytest.mark.parametrize("use", USES)
def test_a_loop_of_links_is_a_file_error(use, inside, tmp_path):
    (loop := tmp_path / "loop.py").symlink_to("loop.py")
    with refused(tvmopt.FileError, "loop.py"):
        USES[use](loop / inside)
    assert loop.is_symlink()
