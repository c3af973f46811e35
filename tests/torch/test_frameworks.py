"""Inside the libraries that train models. `pip install -e '.[frameworks]'` brings them."""

import math

import pytest
import torch

from tests.torch.pairs import close, loss_of, network, parameters, through_file
from tvmopt.torch import SGD, AdamW

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("trained", [False, True])
def test_accelerate_holds_the_schedule_back_after_an_overflow(trained):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    params = [*parameters(), *(p.requires_grad_(trained) for p in parameters(torch.float16))]
    opt = AdamW(params, lr=1.0)
    opt, schedule = accelerator.prepare(opt, torch.optim.lr_scheduler.ExponentialLR(opt, 0.5))
    for factor, rate in (1, 0.5), (math.inf, 0.5), (1, 0.25):
        opt.zero_grad()
        accelerator.backward(factor * sum(p.float().sum() for p in params))
        opt.step()
        schedule.step()
        assert (opt.step_was_skipped, schedule.get_last_lr()) == (factor == math.inf, [rate])


def test_lightning_clips_unscaled_gradients_beside_a_frozen_float16_parameter():
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self, cls):
            super().__init__()
            self.cls, self.network = cls, network()
            self.frozen = torch.nn.Parameter(torch.ones(2, dtype=torch.float16), requires_grad=False)

        def training_step(self, seed):
            return loss_of(self.network, int(seed))

        def configure_optimizers(self):
            return self.cls(self.parameters(), lr=0.1)

    models = Model(SGD), Model(torch.optim.SGD)
    for model in models:
        mixed = lightning.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))
        trainer = lightning.Trainer(max_epochs=1, barebones=True, plugins=mixed, gradient_clip_val=0.5)
        trainer.fit(model, torch.utils.data.DataLoader(range(3)))
    close(*(model.state_dict() for model in models))
    assert (models[0].network[2].bias - network()[2].bias).abs() > 0.01


def test_omegaconf_stays_out_of_the_checkpoint():
    config = pytest.importorskip("omegaconf").OmegaConf.create("optimizer: {lr: 0.1, betas: [0.9, 0.95]}")
    opt = AdamW(parameters(), **config.optimizer)
    assert through_file(opt.state_dict())["param_groups"][0]["betas"] == (0.9, 0.95)
