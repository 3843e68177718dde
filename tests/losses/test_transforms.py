"""Every loss under torch.func."""

import pytest
import torch
from torch import func

import quotorch as qt
from tests.optim.test_without_host_reads import LABELS, LOSSES

ALL = LOSSES | {
    "wlmnc": lambda x, y: qt.losses.WLMNCLoss()(x.square(), y, torch.arange(4)),
    "gathered": qt.losses.GatheredLoss(qt.losses.TripletLoss(max_positives=1)),
}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_the_transforms_equal_autograd(name):
    def loss(x):
        return ALL[name](x, LABELS)

    batches, direction = torch.randn(2, 12, 4).double() / 2, torch.randn(12, 4).double()
    gradients = torch.stack([torch.autograd.functional.jacobian(loss, x) for x in batches])
    assert gradients.any()
    torch.testing.assert_close(func.grad(loss)(batches[0]), gradients[0])
    torch.testing.assert_close(func.vmap(func.grad(loss))(batches), gradients)
    torch.testing.assert_close(
        func.jvp(loss, (batches[0],), (direction,))[1], (gradients[0] * direction).sum()
    )
    torch.testing.assert_close(
        func.hessian(loss)(batches[0]), torch.autograd.functional.hessian(loss, batches[0])
    )
