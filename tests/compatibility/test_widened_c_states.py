"""C states that the release c7f79d1 wrote, for kernels whose slots have since grown."""

from ctypes import byref, c_int64

import numpy as np
import pytest

from tests.deploy.library.loaded import BAD_STATE, OK, OTHER_CHECKPOINT, Library, Model, Twin
from tests.deploy.programs import Case

from .test_stored_files import STORED, assert_as_the_release_went_on
from .write import LR, SHAPE, STEPS, WIDENED, values

CASES = {rule: Case(rule, {"lr": LR}, state="8bit") for rule in WIDENED}
LISTED = Case("lion", {"lr": LR}, state="8bit", mode="rows")
FENCE = bytes(range(256)) * 8


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library([*CASES.values(), LISTED], tmp_path_factory.mktemp("widened"))


class Released(Model):
    """A list whose one tensor has the release's state, in a buffer of the release's size."""

    def __init__(self, library, rule):
        super().__init__(library, CASES[rule], [SHAPE])
        stored = (STORED / "c" / f"{rule}_f32_state_8bit.bin").read_bytes()
        self.expected = np.load(STORED / "c" / f"{rule}_f32_state_8bit.npz")
        self.fenced = np.frombuffer(stored[8:] + FENCE, np.uint8).copy()
        self.state, self.weights[0][...] = self.fenced[: -len(FENCE)], self.expected["weight"]
        self.tensors[0].state, self.tensors[0].step = self.state.ctypes.data, STEPS
        self.workspace = np.zeros(self.call("workspace_bytes"), np.uint8)
        options = self.list.options
        options.workspace, options.workspace_bytes = self.workspace.ctypes.data, self.workspace.size

    def step_alone(self, grad):
        step = c_int64(self.tensors[0].step)
        arrays = self.weights[0], grad, *SHAPE, self.state, byref(step)
        return self.library.call(self.case, "", *arrays, byref(self.hyper), None)


@pytest.mark.parametrize("rule", WIDENED)
def test_it_steps_within_its_own_size(library, rule):
    alone, listed, grad = Released(library, rule), Released(library, rule), values(STEPS + 1, np.float32)
    assert alone.state.size < library.call(alone.case, "state_bytes", *SHAPE)
    assert len(library.array(alone.case, alone.state, "exp_avg")) == grad.size
    assert alone.step_alone(grad) == listed.step([grad]) == OK
    for model in (alone, listed):
        assert_as_the_release_went_on(model.weights[0], model.expected["next"])
        assert model.fenced.tobytes() == alone.state.tobytes() + FENCE
    alone.state[8] ^= 1  # that step has sealed the header
    assert library.array(alone.case, alone.state, "exp_avg") is None


@pytest.mark.parametrize("rule", WIDENED)
def test_a_checkpoint_moves_it_to_the_new_slots(library, rule, tmp_path):
    old, new = Released(library, rule), Model(library, CASES[rule], [SHAPE])
    new.weights[0][...] = old.weights[0]
    (tmp_path / "file").write_bytes(old.save())
    (twin := Twin(new)).opt.load(tmp_path / "file")
    assert new.load(old.save()) == OK
    twin.check()
    twin.step([values(STEPS + 1, np.float32)])
    assert_as_the_release_went_on(new.weights[0], old.expected["next"])
    assert old.load(new.save()) == OTHER_CHECKPOINT


def test_blocks_that_end_at_rows_are_widened_too(library, tmp_path):
    old, new = (Model(library, LISTED, [SHAPE]) for _ in "ab")
    size = library.call(LISTED, "state_bytes", *SHAPE) - 64
    assert library.call(LISTED, "init", old.memory, size, *SHAPE, byref(old.hyper)) == OK
    old.list.options.workspace_bytes = (room := np.zeros(old.call("workspace_bytes"), np.uint8)).size
    old.list.options.workspace = room.ctypes.data
    assert old.step(old.gradients()) == OK and len(library.array(LISTED, old.memory, "exp_avg_scale")) == 6
    (tmp_path / "file").write_bytes(old.save())
    (twin := Twin(new)).opt.load(tmp_path / "file")
    assert new.load(old.save()) == OK and any(library.array(LISTED, new.memory, "exp_avg"))
    twin.check()


def test_a_buffer_of_the_releases_size_can_still_be_initialised(library):
    model = Released(library, "lion")
    for size, code in ((model.state.size - 1, BAD_STATE), (model.state.size, OK)):
        assert library.call(model.case, "init", model.state, size, *SHAPE, byref(model.hyper)) == code
    assert model.step_alone(values(1, np.float32)) == OK and model.fenced.tobytes().endswith(FENCE)


def test_a_header_without_a_seal_is_held_to_what_it_could_be(library):
    model, grad = Released(library, "adamax"), values(1, np.float32)
    for bit in set(range(512)) - {192}:  # that one says whether blocks end at rows, and both are possible
        model.state[bit // 8] ^= 1 << bit % 8
        assert model.step_alone(grad) == model.step([grad]) == BAD_STATE
        if not (64 <= bit < 192 and bit % 64 < 48):  # K_array is not told the shape
            assert library.array(model.case, model.state, "exp_avg") is None
        model.state[bit // 8] ^= 1 << bit % 8
