import pytest

from tests.deploy.library.loaded import Library
from tests.deploy.programs import Case

ADAMW, NADAM, LAMB = (Case(rule, {"lr": 0.05}) for rule in ("adamw", "nadam", "lamb"))
NARROW, NARROW_ROWS = (
    Case("adamw", {"lr": 0.05}, "bfloat16", "stochastic", "8bit", x) for x in ("dense", "rows")
)
WIDE = Case("adamw", {"lr": 0.05}, state="8bit")
AMOUNTS, SKIPPING = Case("sgd", {"lr": 0.5}, mode="out"), Case("mxnet.adamw", {})
CASES = [ADAMW, NADAM, LAMB, NARROW, NARROW_ROWS, WIDE, AMOUNTS, SKIPPING]


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return Library(CASES, tmp_path_factory.mktemp("library"))
