"""The papers' networks, and the small CNN that their baselines train."""

import torch
from torch import Tensor, nn

from dstl_ops.nn import SAConvLSTM1d

from ..data.windows import Inputs, Windows, batches
from ..features import statistics
from ..features.orders import standardise
from ..features.prototypes import Prototypes
from ..features.spectra import Spectra
from ..settings import Settings
from .base import WIDTH, Network


def _as_image(signal: Tensor) -> Tensor:
    """[B, C, L] as a channels-last image of height 1, the layout that CPU kernels vectorise."""
    return signal[:, :, None].contiguous(memory_format=torch.channels_last)


def _block(inputs: int, outputs: int, kernel: int, *, stride: int = 1, pool: int = 1) -> nn.Module:
    """A 1-D convolution, batch norm, max pooling and ReLU. The last two commute."""
    padding = (kernel - stride + 1) // 2
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, (1, kernel), (1, stride), (0, padding), bias=False),
        nn.BatchNorm2d(outputs),
        nn.MaxPool2d((1, pool)) if pool > 1 else nn.Identity(),
        nn.ReLU(),
    )


def _dense(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.ReLU())


class Cnn(Network):
    """A small 1-D CNN with a wide first kernel."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__(channels=channels, classes=classes)
        self.blocks = nn.Sequential(
            _block(channels, 16, 32, stride=8),
            _block(16, 32, 4, stride=4),
            _block(32, 32, 4, stride=2),
            _block(32, 64, 4, stride=2),
        )
        self.dense = _dense(64)

    def forward(self, windows: Tensor) -> Tensor:
        embedding: Tensor = self.dense(self.blocks(_as_image(standardise(windows))).mean((2, 3)))
        return embedding


class Dstln(Network):
    """DSTLN's Table 1. A window is cut into frames, which are the ConvLSTMs' time steps."""

    FRAMES = 4

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__(channels=channels, classes=classes)
        self.sl1 = SAConvLSTM1d(channels, 20, 32, stride=8)
        self.norm1 = nn.BatchNorm1d(20)
        self.sl2 = SAConvLSTM1d(20, 20, 3)
        self.blocks = nn.Sequential(
            nn.BatchNorm2d(20), nn.MaxPool2d((1, 2)), _block(20, 64, 3), _block(64, 128, 3, pool=4)
        )
        self.fc1 = _dense(128)
        self.fc2 = nn.Linear(WIDTH, WIDTH)

    def forward(self, windows: Tensor) -> Tensor:
        frame = windows.shape[-1] // self.FRAMES
        hidden, _ = self.sl1(standardise(windows).unfold(2, frame, frame).transpose(1, 2))
        hidden, _ = self.sl2(self.norm1(hidden.flatten(0, 1)).view(hidden.shape))
        joined = hidden.transpose(2, 3).flatten(1, 2).transpose(1, 2)
        embedding: Tensor = self.fc1(self.blocks(_as_image(joined)).mean((2, 3)))
        return embedding

    def classify(self, embedding: Tensor, *, drop: bool = False) -> Tensor:
        return super().classify(self.fc2(embedding), drop=drop)


class Commda(Network):
    """CoMMDA's 2-D CNN over the matrix of channels × features, with or without its bottleneck."""

    two_stage = True
    mean: Tensor
    spread: Tensor

    def __init__(self, channels: int, classes: int, kept: list[int], bottleneck: bool) -> None:
        super().__init__(channels=channels, classes=classes, kept=kept, bottleneck=bottleneck)
        self.kept = kept
        self.register_buffer("mean", torch.zeros(channels, len(kept)))
        self.register_buffer("spread", torch.ones(channels, len(kept)))
        layers: list[nn.Module] = []
        height, width = channels, len(kept)
        for inputs, outputs in (1, 16), (16, 32):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=2, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU()]
            height, width = (height + 2) // 2, (width + 2) // 2
        layers += [nn.Flatten(), nn.Linear(32 * height * width, WIDTH), nn.ReLU()]
        self.cnn = nn.Sequential(*layers)
        self.bottleneck = _dense(WIDTH) if bottleneck else nn.Identity()

    @staticmethod
    def inputs(windows: Windows, spectra: Spectra) -> Tensor:
        return torch.cat([statistics.extract(windows[batch]) for batch in batches(windows)])

    @staticmethod
    def prepare(samples: Tensor, speeds: Tensor | None, spectra: Spectra) -> Tensor:
        return statistics.extract(samples, in_blocks=False)

    @classmethod
    def untrained(cls, source: Inputs, prototypes: Prototypes, settings: Settings) -> "Commda":
        """Fits the pruning and the scaling, on the source's training windows alone."""
        assert isinstance(source, Tensor)
        presets = {"paper": statistics.PAPER_CHOICE, "all": range(len(statistics.NAMES))}
        kept = list(presets.get(settings.features) or statistics.prune(source))
        network = cls(source.shape[1], len(prototypes.centres), kept, bottleneck=False)
        spread, mean = torch.std_mean(source[..., kept].double(), 0, correction=0)
        network.mean.copy_(mean)
        # A feature that never varied has taught nothing, so it must not count later.
        network.spread.copy_(torch.where(spread > 1e-6 * mean.abs(), spread, torch.inf))
        return network

    def second_stage(self) -> "Commda":
        """A copy of the CNN, with a bottleneck and a new output layer in place of the old."""
        network = Commda(len(self.mean), self.output.out_features, self.kept, bottleneck=True)
        reused = {k: v for k, v in self.state_dict().items() if not k.startswith("output.")}
        network.load_state_dict(reused, strict=False)
        return network

    def forward(self, matrices: Tensor) -> Tensor:
        scaled = (matrices[..., self.kept] - self.mean) / self.spread
        embedding: Tensor = self.bottleneck(self.cnn(scaled[..., None].permute(0, 3, 1, 2)))
        return embedding
