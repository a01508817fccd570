"""The networks. Each embeds a window as features, and classifies those."""

from .base import WIDTH, Network, infer
from .convolutional import Cnn, Commda, Dstln
from .fault_lines import FaultLineClassifier
from .spectral import Spectral

__all__ = ["NETWORKS", "WIDTH", "Network", "infer"]

NETWORKS: dict[str, type[Network]] = {
    "spectra": Spectral,
    "fault-lines": FaultLineClassifier,
    "cnn": Cnn,
    "dstln": Dstln,
    "commda": Commda,
}
