"""A trained model with all that its preprocessing needs, and its safetensors file."""

from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from ..data.windows import Windows
from ..errors import InputError
from ..features.prototypes import Reference
from ..features.spectra import Spectra
from ..networks import NETWORKS, Network, infer
from . import tensor_file

FILE_NAME, ONNX_FILE = "model.safetensors", "model.onnx"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Model:
    network: Network
    reference: Reference
    classes: tuple[str, ...]
    channels: tuple[str, ...]
    window: int
    sample_rate: float | None

    def probabilities(self, windows: Windows) -> Tensor:
        return infer(self.network, self.network.inputs(windows, self.reference.spectra))[1]

    def to_bytes(self) -> bytes:
        description = {
            "format_version": FORMAT_VERSION,
            "network": next(k for k, kind in NETWORKS.items() if kind is type(self.network)),
            "options": self.network.options,
            "spectra": asdict(self.reference.spectra),
            "classes": self.classes,
            "channels": self.channels,
            "window": self.window,
            "sample_rate": self.sample_rate,
        }
        parts = {"network": self.network.state_dict(), "reference": self.reference.tensors()}
        tensors = {
            f"{part}/{name}": tensor.cpu().contiguous()
            for part, some in parts.items()
            for name, tensor in some.items()
        }
        return tensor_file.to_bytes(tensors, description)

    @classmethod
    def load(cls, run: Path) -> "Model":
        """Reads a run's folder, or its model file."""
        path = run / FILE_NAME if run.is_dir() else run
        if not path.is_file():
            raise InputError(f"{path}: no such file. Give the --out folder of `dstl train`")
        try:
            tensors, saved = tensor_file.read(path)
            if saved["format_version"] != FORMAT_VERSION:
                raise ValueError(
                    f"its format is version {saved['format_version']}, not {FORMAT_VERSION}"
                )
            parts: dict[str, dict[str, Tensor]] = {"network": {}, "reference": {}}
            for key, tensor in tensors.items():
                part, name = key.split("/")
                parts[part][name] = tensor
            network = NETWORKS[saved["network"]](**saved["options"])
            network.load_state_dict(parts["network"])
            reference = Reference(Spectra(**saved["spectra"]), **parts["reference"])
            names = tuple(saved["classes"]), tuple(saved["channels"])
            return cls(network.eval(), reference, *names, saved["window"], saved["sample_rate"])
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} is not a model that this dstl can read: {error}") from None
