import numpy as np

import tvmopt


def amount(own_rule, grad=1.0, **options):
    """What one step from zero subtracts."""
    grad = np.atleast_1d(np.asarray(grad, np.float32))
    weight = np.zeros_like(grad)
    tvmopt.create(own_rule, [weight], **options).step([grad])
    return -weight
