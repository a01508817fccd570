"""LMMD trains a network on the CWRU bearing data through the real source of the GPU kernels."""

import dstl_models
import pytest
import torch
from emulation import EmulatedCudaBackend

import dstl_ops


@pytest.fixture
def train(shared, tmp_path):
    for reader in ("chardet", "pymatreader"):
        pytest.importorskip(reader, reason="needs the extra [models], to read the recordings")

    def train(**options):
        manifest = shared / "data" / "cwru" / "manifest.csv"
        task = {"source": "3", "target": "0", "method": "lmmd", "baseline": False}
        return dstl_models.train(manifest, **task, out=tmp_path, overwrite=True, **options)

    return train


def test_steps_in_emulation_match_the_cpu_back_end(train, choose):
    short = {"steps": 6, "stride": 4096, "device": "cpu"}
    with dstl_ops.use_backend("cpu"):
        on_cpu = train(**short)
    backend = choose(EmulatedCudaBackend())
    emulated = train(**short)
    assert backend.queue.launches >= short["steps"]

    def losses(run):
        names = "classification_loss", "adaptation_loss"
        return torch.tensor([[point[name] for name in names] for point in run.metrics["history"]])

    # Each step's losses depend on the gradients of all the steps before it.
    assert losses(on_cpu)[1:].min() > 0
    torch.testing.assert_close(losses(emulated), losses(on_cpu), rtol=1e-4, atol=0)


@pytest.mark.parametrize("backend_name", ["gpu-cuda", "gpu-triton"])
def test_a_gpu_reaches_98_percent(train, device):
    assert train(device=str(device)).metrics["target_test_accuracy"] >= 0.98
