"""Marks for missing data, against data that is only uneven."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer

from quotorch._util.magnitudes import check_magnitudes, range_of, unit_length


@pytest.mark.parametrize("mark", [-999, -9999, 65535])
@pytest.mark.parametrize("rows", [4, 200])
def test_a_common_mark_is_refused_even_beside_larger_units(mark, rows):
    x = torch.randn(240, 6) * torch.tensor([1e6, 1, 1, 1, 1, 1])
    x[7 : 7 + rows, 3] = mark
    with pytest.raises(ValueError, match=rf"row 7 .* column 3, .*as do {rows - 1} more"):
        check_magnitudes(x)


def test_whole_rows_of_a_mark_are_refused():
    x = torch.randn(240, 6)
    x[7:200] = -3.4e38
    with pytest.raises(ValueError, match="row 7 of the features"):
        check_magnitudes(x)


def test_uneven_data_passes_in_silence():
    random = np.random.default_rng(0)
    usual = random.normal(size=(300, 16))
    for x in (
        load_breast_cancer().data,
        usual * 10.0 ** np.arange(-6, 10),
        np.floor(random.pareto(1.5, (300, 2000))) * (random.random((300, 2000)) < 0.02),
        np.c_[usual, np.full(300, 2020), 255 * (usual[:, 0] > 0), 1.7e9 + np.arange(300)],
    ):
        x = torch.tensor(x).float()
        assert check_magnitudes(x) is None
        assert check_magnitudes(x[:3], trained_on=range_of(x)) is None


def test_unit_length_is_normalize_at_any_scale():
    x = torch.randn(9, 5) * (torch.arange(9) > 0)[:, None]
    for power in (0, 100, -100):
        assert torch.equal(unit_length(x * 2.0**power), torch.nn.functional.normalize(x))
    assert torch.autograd.functional.jacobian(unit_length, x).isfinite().all()


def test_two_codes_do_not_hide_each_other():
    x = torch.randn(240, 6)
    x[3:5, 2] = torch.tensor([-9998.0, -9999.0])
    with pytest.raises(ValueError, match=r"row 4 .* -9999 in column 2"):
        check_magnitudes(x * torch.tensor([1e4, 1, 1, 1, 1, 1]))
