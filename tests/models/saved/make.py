"""Writes NAME.tar.xz: simulated recordings, and the runs and the sweep trained on them.

Run `make.py NAME METHOD...` in an empty folder, with the version installed whose files are wanted.
The archive of 0.1.0 lacks the run for another machine, which came later. Never make one again.
"""

import sys
import tarfile
from pathlib import Path

import dstl_models
import torch

OPTIONS = {"steps": 12, "pretrain_steps": 12, "window": 1024, "stride": 512, "batch_size": 8}

manifest = dstl_models.simulate("wheelset", out="recordings", conditions=["1", "11"], seconds=0.11)
dstl_models.sweep(manifest, out="sweep", pairs=["1:11"], runs=1, workers=0, **OPTIONS)
for method in sys.argv[2:]:
    out = Path("runs", method)
    run = dstl_models.train(manifest, source="1", target="11", out=out, method=method, **OPTIONS)
    # Coarse weights compress well, which keeps the archive small.
    for weights in run.model.network.parameters():
        if weights.numel() > 10_000:
            weights.data = weights.data.to(torch.float8_e5m2).float()
    (out / "model.safetensors").write_bytes(run.model.to_bytes())
    dstl_models.predict(out, manifest, condition="11", out=out, overwrite=True)
# Fault lines take more revolutions. Only one of those recordings is kept.
longer = dstl_models.simulate("wheelset", out="longer", conditions=["1", "11"], seconds=0.5)
dstl_models.train(longer, source="1", target="11", out="runs/geometry", machine="other", **OPTIONS)
Path("longer/inner_11.mat").rename("runs/inner.mat")
with tarfile.open(f"{sys.argv[1]}.tar.xz", "w:xz") as archive:
    for folder in "recordings", "sweep", "runs":
        archive.add(folder)
