"""What the tests of the losses share."""

import torch
from hypothesis import strategies as st

label_lists = st.lists(st.sampled_from([-5, 0, 3, 2**40]), min_size=1, max_size=12)


def with_gradient(loss, x, labels):
    x = x.clone().requires_grad_()
    value = loss(x, labels)
    return value, torch.autograd.grad(value, x)[0]
