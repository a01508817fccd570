"""Random choices, and rows as real batches have them: collapsed, repeated, outlying, far off."""

import random

import torch

DTYPES = {torch.float32: 6, torch.float64: 1, torch.float16: 1, torch.bfloat16: 1.5}


class Draw(random.Random):
    """`notes` collects what a reader of a failure needs to know about the data."""

    def __init__(self, seed):
        super().__init__(seed)
        self.generator, self.notes = torch.Generator().manual_seed(self.getrandbits(63)), []

    def by_share(self, shares):
        return self.choices(list(shares), list(shares.values()))[0]

    def chance(self, probability, note=None):
        happens = self.random() < probability
        self.notes += [note] * (happens and note is not None)
        return happens

    def between(self, least, most):
        """Log-uniform."""
        return least * (most / least) ** self.random()

    def size(self, least, most):
        """Often on or beside a power of two, where vectors, warps and tiles end."""
        size = int(self.between(least, most + 1))
        if self.chance(0.3):
            size = (1 << size.bit_length() - 1) + self.choice([-1, 0, 0, 1])
        return min(max(size, least), most)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def indices(self, end, count):
        return torch.randint(end, (count,), generator=self.generator)

    def mask(self, count, probability):
        return torch.rand(count, generator=self.generator) < probability

    def layout(self):
        """A function that gives the same values other strides, or another alignment."""
        layouts = {
            "contiguous": lambda x: x,
            "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
            "spaced": lambda x: torch.stack([x, x], -1)[..., 0],
            "unaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
        }
        name = self.choice(list(layouts)) if self.chance(0.3) else "contiguous"
        self.notes += [name] * (name != "contiguous")
        return layouts[name]


def batch_shape(draw, least_rows):
    """Source rows, target rows and features, within what the oracle can do in a moment."""
    most_rows, widths = draw.by_share(
        {(6, (1, 40)): 2, (40, (1, 600)): 4, (31, (1500, 5000)): 2, (200, (1, 300)): 5}
        | {(420, (1, 24)): 0.5, (900, (1, 4)): 0.1}
    )
    n = draw.size(max(least_rows, most_rows // 4), most_rows)
    m = n if draw.chance(0.3) else draw.size(least_rows, most_rows)
    return *draw.sample([n, m], 2), draw.size(*widths)


def rows(draw, labels, n, width, dtype, allows_extremes):
    """The stack of both batches in float64, with values that `dtype` holds."""
    count = len(labels)
    z = draw.normal(count, width)
    z[n:] = z[n:] * draw.uniform(0.7, 1.4) + draw.uniform(-0.5, 0.5)
    if draw.chance(0.4):
        spread = 0 if draw.chance(0.1) else draw.between(1e-4, 0.2)
        draw.notes.append(f"collapsed to {spread:.1g}")
        z = draw.normal(int(labels.max()) + 1, width)[labels] + spread * z
        if draw.chance(0.3, "stragglers"):
            z[::7] = (z[::7] + z[-1]) / 2
    if draw.chance(0.15, "rectified"):
        z = z.relu()
    if draw.chance(0.05, "whole numbers"):
        z = z.round()
    if draw.chance(0.1, "lopsided"):
        z = z * draw.normal(width).mul(2).exp().clamp(max=100)
    if draw.chance(0.05, "nearly identical"):
        twins = min(n, count - n)
        z[n : n + twins] = z[:twins] + draw.between(1e-2, 0.3) * z[n : n + twins]
    if draw.chance(0.2, "repeated rows"):
        copies = draw.size(1, count)
        z[draw.indices(count, copies)] = z[draw.indices(draw.size(1, count), copies)]
    is_narrow = dtype is torch.float16
    if draw.chance(0.15):
        size = draw.between(10, 1e3 if is_narrow else 1e6)
        columns = draw.choice([draw.randrange(width), slice(None)])
        draw.notes.append(f"an outlier of {size:.1g}")
        z[draw.randrange(count), columns] += size
    if draw.chance(0.1, "far from the origin"):
        z = z + draw.between(3, 1000 if dtype.itemsize > 2 else 30)
    if draw.chance(0.2) and not is_narrow:
        is_extreme = allows_extremes and draw.chance(0.3)
        scale = draw.between(1e-20, 1e12) if is_extreme else draw.between(1e-2, 10)
        draw.notes.append(f"scaled by {scale:.1g}")
        z = z * scale
    return z.to(dtype).double()


def probabilities(draw, labels, classes):
    logits = draw.normal(len(labels), classes)
    logits[torch.arange(len(labels)), labels] += draw.between(0.1, 20)
    return logits.softmax(1)


def row_weights(draw, count):
    """With at least two above 0, as the unbiased estimator needs."""
    weights = draw.normal(count).mul(draw.between(0.1, 2)).exp()
    if draw.chance(0.3, "weights of 0"):
        weights[2:] *= draw.mask(count, 0.5)[2:]
    return weights
