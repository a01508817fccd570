"""Sizes that only a real GPU has the time for."""

import pytest
import torch
from cases import OPS, clustered, make

import dstl_ops

pytestmark = pytest.mark.parametrize("backend_name", ["gpu-cuda", "gpu-triton"])


@pytest.mark.parametrize("shape", [(5003, 4100, 70), (2000, 1777, 300), (129, 255, 5001)], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_several_panels_and_shared_sums(device, op, shape):
    case = make(op, *shape)
    case = (clustered(case, 0.05) if op == "lmmd" else case).to(device)
    with dstl_ops.use_backend("reference"):
        true_loss, true_gradient = case.map(torch.Tensor.double).run()
    loss, gradient = case.run()
    assert (loss - true_loss).abs() <= 1e-4 * true_loss + 1e-6 * case.kernel_size()
    assert (gradient - true_gradient).norm() <= 1e-4 * true_gradient.norm()
    # On a GPU the order of the blocks varies, so a race would show here.
    for _ in range(20):
        torch.testing.assert_close(case.run(), (loss, gradient), rtol=0, atol=0)


def test_gates_past_two_to_the_31(device):
    if torch.cuda.mem_get_info(device)[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")
    gates, cell = (torch.randn(8200, h, 1024, dtype=torch.half, device=device) for h in (256, 64))
    weight = torch.randn(4, 2, 7, device=device)

    def last_sample(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = dstl_ops.sa_convlstm_step(*leaves, weight)
        gradients = torch.autograd.grad(outputs, leaves, [inputs[1]] * 2)
        return [x[-1].clone() for x in (*outputs, *gradients)]

    torch.testing.assert_close(last_sample(gates, cell), last_sample(gates[-1:], cell[-1:]))
