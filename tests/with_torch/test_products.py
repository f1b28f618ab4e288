"""Large products by oneDNN, which go through a private function of torch's."""

import pytest
import torch

from distrl.backends.torch import ops


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
def test_a_large_layer_has_the_values_and_gradients_of_torchs_own(monkeypatch):
    monkeypatch.setattr(ops, "_has_slow_products", lambda: True)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((200, 150), (150, 170), (170,))]
    ours, usual = ops.TorchOps(portable=False).dense(*inputs), ops.TorchOps().dense(*inputs)
    assert "OneDnn" in ours.grad_fn.name()
    slope = torch.randn_like(usual)
    results = [(y, *torch.autograd.grad(y, inputs, slope)) for y in (ours, usual)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
