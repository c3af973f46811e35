"""torch.optim's single-tensor code paths. Its fused CPU kernels have faults of their own."""

import torch

CLASSES = {
    "sgd": "SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "amsgrad": "Adam",
    "adamax": "Adamax",
    "nadam": "NAdam",
    "radam": "RAdam",
    "adagrad": "Adagrad",
    "adadelta": "Adadelta",
    "rmsprop": "RMSprop",
    "sparse_adam": "SparseAdam",
    "adafactor": "Adafactor",
    "asgd": "ASGD",
    "rprop": "Rprop",
}


class Unfused:
    """One parameter, copied from a NumPy array."""

    def __init__(self, rule, weight, **options):
        self.sparse = rule == "sparse_adam"
        if not self.sparse:
            options["foreach"] = False
        if rule == "amsgrad":
            options["amsgrad"] = True
        self.param = torch.tensor(weight, requires_grad=True)
        self.optimizer = getattr(torch.optim, CLASSES[rule])([self.param], **options)

    def step(self, grad, **changes):
        self.optimizer.param_groups[0].update(changes)
        grad = torch.tensor(grad)
        self.param.grad = grad.to_sparse(1) if self.sparse else grad
        self.optimizer.step()

    def step_rows(self, indices, values):
        self.param.grad = torch.sparse_coo_tensor(
            torch.tensor(indices)[None], torch.tensor(values), self.param.shape, check_invariants=True
        )
        with torch.sparse.check_sparse_tensor_invariants():
            self.optimizer.step()

    @property
    def weight(self):
        return self.param.detach().numpy()

    @property
    def state(self):
        state = self.optimizer.state[self.param]
        return {name: value.numpy() for name, value in state.items() if name != "step" and value.ndim}
