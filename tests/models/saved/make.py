"""Writes v0.1.0.tar.xz: simulated recordings, and the runs and the sweep trained on them.

Run it with dstl_models 0.1.0 installed, in an empty folder.
"""

import tarfile
from pathlib import Path

import dstl_models
import torch

OPTIONS = {"steps": 12, "pretrain_steps": 12, "window": 1024, "stride": 512, "batch_size": 8}

manifest = dstl_models.simulate("wheelset", out="recordings", conditions=["1", "11"], seconds=0.11)
dstl_models.sweep(manifest, out="sweep", pairs=["1:11"], runs=1, workers=0, **OPTIONS)
for method in "orders", "lmmd", "dstln", "commda":
    out = Path("runs", method)
    run = dstl_models.train(manifest, source="1", target="11", out=out, method=method, **OPTIONS)
    # Coarse weights compress well, which keeps the archive small.
    for weights in run.model.network.parameters():
        if weights.numel() > 10_000:
            weights.data = weights.data.to(torch.float8_e5m2).float()
    (out / "model.safetensors").write_bytes(run.model.to_bytes())
    dstl_models.predict(out, manifest, condition="11", out=out, overwrite=True)
with tarfile.open("v0.1.0.tar.xz", "w:xz") as archive:
    for folder in "recordings", "sweep", "runs":
        archive.add(folder)
