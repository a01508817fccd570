"""One way to call every loss, so that one suite covers them all, and what "accurate" means."""

import math
from dataclasses import dataclass, field, replace
from functools import cache

import oracle
import torch

import dstl_ops
from dstl_ops.backends import selection

UNDERFLOW = 1e-30  # the far tail of a Gaussian may be flushed to 0
LEAST_NORMAL = 1e-36

# Where plain PyTorch in float32 misses a bound too, twice its error is the bound, up to this many
# times the usual one. conftest.py reports each result that needed it.
MAX_WIDENING = 10
WIDENED = []


def allowed_error(error, bound, plain_error):
    """`bound`, or a wider one if `error` needs it. `plain_error` is a function, as it is slow."""
    if error <= bound or not math.isfinite(plain := plain_error()):
        return bound
    WIDENED.append(error / bound if bound else math.inf)
    return max(bound, min(2 * plain, MAX_WIDENING * bound))


@dataclass
class Case:
    op: str
    features: list  # source and target of each layer in turn
    classes: tuple = ()
    keywords: dict = field(default_factory=dict)

    def call(self, library, features, classes=None, **more):
        function = getattr(library, self.op)
        layers = (features[::2], features[1::2]) if self.op == "jmmd" else features
        classes = self.classes if classes is None else classes
        return function(*layers, *classes, **self.keywords, **more)

    def __call__(self, *features):
        return self.call(dstl_ops, list(features))

    def map(self, change):
        return replace(self, features=[change(x) for x in self.features])

    def to(self, device):
        moved = self.map(lambda x: x.to(device))
        keywords = {k: v.to(device) if torch.is_tensor(v) else v for k, v in self.keywords.items()}
        return replace(moved, classes=tuple(x.to(device) for x in self.classes), keywords=keywords)

    def leaves(self):
        return [x.detach().requires_grad_() for x in self.features]

    def run(self, library=dstl_ops):
        """The loss and all gradients as one vector, on the CPU."""
        leaves = self.leaves()
        loss = self.call(library, leaves)
        gradients = torch.autograd.grad(loss, leaves)
        return loss.detach().cpu(), torch.cat([g.flatten().cpu() for g in gradients])

    def kernel_size(self):
        """The k of docs/behaviour.md, to which the absolute error of the loss is in proportion."""
        if self.op == "coral":
            return 0
        others = ("classes", "estimator", "alpha", "beta", "source_weights", "target_weights")
        kernel = {name: value for name, value in self.keywords.items() if name not in others}
        estimator = self.keywords.get("estimator", "biased")
        features = [x.detach().cpu().double() for x in self.features]
        if estimator == "biased" and "kernel" not in kernel:  # only k(0) matters, and any rows do
            features = [torch.eye(2).double() for _ in features]
        matrix = oracle.joint_gram(features[::2], features[1::2], **kernel).detach().abs()
        size = max(matrix.diag().mean(), matrix.mean())
        if estimator != "biased":
            size = min(size, 10 * matrix.fill_diagonal_(0).mean())
        return float(size) * abs(self.keywords.get("beta", 1))


VARIANTS = {
    "lmmd": ("lmmd", {}),
    "lmmd-all": ("lmmd", {"classes": "all"}),
    "mk_mmd": ("mk_mmd", {}),
    "mk_mmd-unbiased": ("mk_mmd", {"estimator": "unbiased"}),
    "mk_mmd-linear": ("mk_mmd", {"estimator": "linear"}),
    "jmmd": ("jmmd", {}),
    "coral": ("coral", {}),
    "cor_mmd": ("cor_mmd", {"alpha": 30.0, "beta": 0.7}),
}
OPS = ["lmmd", "mk_mmd", "jmmd", "coral", "cor_mmd"]
KERNEL_VARIANTS = [name for name in VARIANTS if name != "coral"]


def make(variant, n=13, m=9, width=7, classes=4, dtype=torch.float32, seed=0, **keywords):
    op, own = VARIANTS[variant]
    m = n if own.get("estimator") == "linear" else m
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    features = [normal(n, width), 1.2 * normal(m, width) + 0.3]
    probabilities = [(2 * normal(rows, classes)).softmax(1) for rows in (n, m)]
    if op == "jmmd":
        features += probabilities
    labelled = (probabilities[0].argmax(1), probabilities[1].to(dtype)) if op == "lmmd" else ()
    return Case(op, [x.to(dtype) for x in features], labelled, own | keywords)


def clustered(case, spread, seed=0):
    """Moves the first layer's rows into tight clusters far apart, one per class."""
    source, target = case.features[:2]
    if case.classes:
        labels = [case.classes[0], case.classes[1].argmax(1)]
        confident = torch.nn.functional.one_hot(labels[1], case.classes[1].shape[1])
        case = replace(case, classes=(labels[0], confident.to(source.dtype)))
    else:
        labels = [torch.arange(len(x)) % 3 for x in (source, target)]
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(int(torch.cat(labels).max()) + 1, source.shape[1], generator=generator)
    moved = [centres[label] + spread * x for label, x in zip(labels, (source, target), strict=True)]
    return replace(case, features=moved + case.features[2:])


def collapsed(case, classes):
    """As training leaves features: tight classes, with some rows between them and some repeated."""
    generator = torch.Generator().manual_seed(1)
    centres = torch.randn(classes, case.features[0].shape[1], generator=generator).relu()
    moved = []
    for domain, x in enumerate(case.features[:2]):
        labels = torch.randint(classes, x.shape[:1], generator=generator)
        if case.classes:
            labels = case.classes[1].argmax(1) if domain else case.classes[0]
        x = centres[labels] + 0.02 * x
        x[::17] = (x[::17] + centres[0]) / 2
        x[5::11] = x[4:-1:11]
        moved.append(x)
    return replace(case, features=moved + case.features[2:])


def assert_accurate(case, device, relaxed=False):
    """Holds a case to the bounds of docs/behaviour.md, and returns its loss and gradient."""
    loss, gradient = case.to(device).run()
    true_loss, true_gradient = case.map(torch.Tensor.double).run(oracle)
    dtype = case.features[0].dtype
    assert loss.shape == ()
    assert loss.dtype == torch.promote_types(dtype, torch.float32)

    def errors(loss, gradient):
        return float((loss - true_loss).abs()), float((gradient.double() - true_gradient).norm())

    relative, absolute, of_gradient = (
        (1e-10, 1e-13, 1e-10) if dtype == torch.float64 else (1e-4, 1e-6, 1e-4)
    )
    rows, width = sum(map(len, case.features[:2])), case.features[0][0].numel()
    is_large = rows * rows * width >= selection.select(torch.device(device)).min_half_products
    if relaxed or (dtype.itemsize == 2 and is_large and "cor" not in case.op):  # 16-bit products
        relative, absolute, of_gradient = 1e-3, 1e-5, 3e-3
    loss_bound = relative * float(true_loss.abs()) + absolute * case.kernel_size() + LEAST_NORMAL
    # No kernel can do better than rounding the true gradient to the features' dtype.
    rounding = 2 * errors(true_loss, true_gradient.to(dtype))[1]
    gradient_bound = of_gradient * float(true_gradient.norm()) + rounding + UNDERFLOW

    loss_error, gradient_error = errors(loss, gradient)
    if dtype != torch.float64:
        plain = cache(lambda: errors(*case.map(torch.Tensor.float).run(oracle)))
        loss_bound = allowed_error(loss_error, loss_bound, lambda: plain()[0])
        gradient_bound = allowed_error(gradient_error, gradient_bound, lambda: plain()[1])
    assert loss_error <= loss_bound, f"loss {loss} against {true_loss}"
    assert gradient_error <= gradient_bound, f"gradient of norm {true_gradient.norm()}"
    return loss, gradient
