"""What a drawn call is, and the kernels that it may have."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from dstl_ops import kernels


@dataclass
class Trial:
    """`ours` and `oracle` take the inputs, and return a tuple of tensors."""

    kind: str  # "loss", "cell" or "sums", whose bounds judge.py has
    ours: Callable
    oracle: Callable
    inputs: list
    groups: dict  # by name, the indices of inputs whose gradients are judged together
    notes: list
    kernel_size: Callable = lambda: 0  # the k of docs/behaviour.md
    products: int = 0  # N²d, if the call may multiply in 16 bits
    bin_sums: int = 0  # over bins and scales, each of which takes Triton's interpreter a while
    roundings: int = 1  # to the inputs' dtype, one after another
    follows_autocast: bool = False  # whether it then computes in autocast's dtype
    movable: dict = field(default_factory=dict)  # by index, a factor on that input's direction

    def __str__(self):
        shapes = (f"{str(x.dtype)[6:]}{list(x.shape)}" for x in self.inputs)
        return f"{' '.join(shapes)}: {', '.join(self.notes)}"


def _bandwidth(draw, z):
    """Near the distance of some two rows, which may lie in one tight cluster."""
    distances = (z - z[draw.randrange(len(z))]).square().sum(1)
    distances = distances[distances > 0].tolist() or [1.0]
    return draw.choice(distances) * draw.between(0.1, 10)


def _scales(draw):
    count = draw.by_share({1: 3, 2: 2, 5: 2, 11: 1, 35: 0.3})
    if draw.chance(0.5):
        scales = [draw.between(0.02, 50) for _ in range(count)]
    else:  # each half of the one before, which a Gaussian gets by squaring
        scales = [2.0 ** (count // 3 - u) for u in range(count)]
    weights = [draw.choice([0, 0.5, 1, 3]) for _ in scales[1:]]
    return scales, draw.choice([None, [1, *weights]])


def draw_kernel(draw, z, family):
    """A function from a tensor bandwidth to the kernel, and that tensor or None."""
    if family == "Energy":
        return lambda _: kernels.Energy(), None
    if family == "Polynomial":
        gamma = draw.between(0.3, 3) / max(float(z.square().sum(1).max()), 1e-3)
        degree, offset = draw.randint(1, 4), draw.choice([0.0, 1.0, 1.0, -0.5])
        return lambda _: kernels.Polynomial(degree, gamma, offset), None
    bandwidth, tensor = draw.choice(["mean", "median", _bandwidth(draw, z)]), None
    if not isinstance(bandwidth, str) and draw.chance(0.4):
        tensor = _as_tensor(draw, bandwidth)
    more = (draw.choice([1.0, 0.3, 2.5, 40.0]),) * (family == "RationalQuadratic")
    build, arguments = getattr(kernels, family), (*_scales(draw), *more)
    return lambda given: build(bandwidth if given is None else given, *arguments), tensor


def _as_tensor(draw, bandwidth):
    dtype = torch.float32 if 1e-15 < bandwidth < 1e15 and draw.chance(0.7) else torch.float64
    return torch.full(draw.choice([(), (), (1,)]), bandwidth, dtype=dtype)


def _gaussians(draw, z):
    """The same for the papers' keywords, all of which it names."""
    keywords = {"kernel_mul": 2.0, "kernel_num": 5, "fix_sigma": None, "kernel_weights": None}
    if draw.chance(0.3):
        count = draw.by_share({1: 2, 3: 2, 4: 2, 41: 0.5})
        keywords |= {"kernel_num": count, "kernel_mul": draw.choice([0.5, 1.5, 2.0, 3.0])}
        if draw.chance(0.5):
            keywords["kernel_weights"] = [draw.between(0.1, 3) for _ in range(count)]
    keywords["detach_bandwidth"], tensor = draw.chance(0.65), None
    if draw.chance(0.3):
        keywords["fix_sigma"] = _bandwidth(draw, z)
        tensor = _as_tensor(draw, keywords["fix_sigma"]) if draw.chance(0.4) else None
    return lambda given: keywords | ({} if given is None else {"fix_sigma": given}), tensor


FAMILIES = {"Gaussian": 3, "Laplace": 2, "RationalQuadratic": 2, "Energy": 1.5, "Polynomial": 1}


def layer_keywords(draw, z, family):
    if family is None:
        return _gaussians(draw, z)
    build, tensor = draw_kernel(draw, z, family)
    return lambda given: {"kernel": build(given)}, tensor
