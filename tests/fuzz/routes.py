"""The ways in which PyTorch can reach an op. Each runs a call, and returns what it has found."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from calls import Apply
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


class Found(NamedTuple):
    values: tuple
    gradients: tuple | None = None  # of `Call.total`, for each input that learns
    slope: torch.Tensor | None = None  # of that total, along `Call.directions`
    curvatures: tuple | None = None  # the gradients of that slope


@dataclass
class Call:
    function: Callable
    inputs: list
    learnt: list  # the indices of some inputs
    upstream: list  # for each result
    directions: list  # for each input that learns
    follows_autocast: bool = False

    def leaves(self):
        return [self.inputs[i].detach().requires_grad_() for i in self.learnt]

    def arguments(self, leaves):
        arguments = list(self.inputs)
        for i, x in zip(self.learnt, leaves, strict=True):
            arguments[i] = x
        return arguments

    def __call__(self, *leaves):
        return self.function(*self.arguments(leaves))

    def total(self, values):
        return sum([(x * seed).sum() for x, seed in zip(values, self.upstream, strict=True)])

    def through(self, wrap):
        return replace(self, function=wrap(self.function))

    def examples(self, learns):
        """Other values to record on, so that a program which keeps a decision goes wrong."""
        generator = torch.Generator().manual_seed(0)

        def other(x):
            if x.ndim < 2:
                return x.clone()
            return torch.randn(x.shape, generator=generator).softmax(1).to(x)

        tensors = list(map(other, self.inputs))
        return tuple(x.requires_grad_(learns and i in self.learnt) for i, x in enumerate(tensors))


def eager(call, draw=None, **options):
    leaves = call.leaves()
    values = call(*leaves)
    if not leaves:
        return Found(values)
    options |= {"allow_unused": True, "materialize_grads": True}
    return Found(values, torch.autograd.grad(call.total(values), leaves, **options))


def without_gradient(call, draw):
    with draw.choice([torch.no_grad, torch.inference_mode])():
        return Found(call(*call.leaves()))


def autocast(call, draw):
    dtype = call.inputs[0].dtype
    dtype = dtype if call.follows_autocast else draw.choice([torch.float16, torch.bfloat16])
    context = torch.autocast(call.inputs[0].device.type, dtype)
    if draw.chance(0.5):
        return eager(call.through(context))
    with context:
        return eager(call)


class _Intercepting(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def operator(call, draw):
    with _Intercepting():
        return eager(call)


def checkpointed(call, draw):
    return eager(call.through(lambda f: partial(checkpoint, f, use_reentrant=False)))


def second_derivative(call, draw=None):
    leaves = call.leaves()
    values = call(*leaves)
    options = {"allow_unused": True, "materialize_grads": True}
    gradients = torch.autograd.grad(call.total(values), leaves, create_graph=True, **options)
    curvatures = torch.autograd.grad(_slope(call, gradients), leaves, **options)
    return Found(values, gradients, curvatures=curvatures)


def _slope(call, gradients):
    return sum([(x.double() * v).sum() for x, v in zip(gradients, call.directions, strict=True)])


def _gradient_function(call):
    def total(leaves):
        values = call(*leaves)
        return call.total(values), values

    return torch.func.grad(total, has_aux=True)


def func_grad(call, draw):
    gradients, values = _gradient_function(call)(call.leaves())
    return Found(values, gradients)


def func_second_derivative(call, draw):
    def slope(leaves):
        gradients, values = _gradient_function(call)(leaves)
        return _slope(call, gradients), (values, gradients)

    curvatures, first = torch.func.grad(slope, has_aux=True)(call.leaves())
    return Found(*first, curvatures=curvatures)


def _second_of_two(function, x, *rest):
    """Runs a function that takes a batch of first arguments, of which ours is the second."""
    return tuple([y[1] for y in function(torch.stack([x.flip(0), x]), *rest)])


def vmapped(call, draw, wrap=lambda function: function):
    dims = (0, *[None] * (len(call.inputs) - 1))
    return eager(call.through(lambda f: partial(_second_of_two, wrap(torch.vmap(f, dims)))))


def vmapped_grad(call, draw):
    stacked = [torch.stack([x, x]) for x in call.leaves()]
    gradients, values = torch.vmap(_gradient_function(call))(stacked)
    return Found([x[1] for x in values], [x[1] for x in gradients])


def jvp(call, draw):
    primals = tuple(x.detach() for x in call.leaves())
    values, tangents = torch.func.jvp(call, primals, tuple(call.directions))
    return Found(values, slope=call.total(tangents))


def dual_numbers(call, draw):
    with forward_ad.dual_level():
        pairs = zip(call.leaves(), call.directions, strict=True)
        duals = call(*[forward_ad.make_dual(x.detach(), v) for x, v in pairs])
        values, tangents = zip(*map(forward_ad.unpack_dual, duals), strict=True)
        return Found(values, slope=call.total(tangents))


def functionalized(call, draw):
    return eager(call.through(torch.func.functionalize))


def _compile(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(Apply(function), fullgraph=True, backend=backend)


def compiled(call, draw, backend="aot_eager"):
    return eager(call.through(partial(_compile, backend=backend)))


def exported(call, draw):
    examples, strict = call.examples(draw.chance(0.5)), draw.chance(0.3)
    program = torch.export.export(Apply(call.function), examples, strict=strict)
    return eager(replace(call, function=program.module()))


def traced(call, draw):
    examples = call.examples(draw.chance(0.5))
    return eager(call.through(lambda f: torch.jit.trace(Apply(f), examples, check_trace=False)))


def onnx(call, draw):
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    module = Apply(call.function).eval()
    program = torch.onnx.export(module, call.examples(False), dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feed = zip(session.get_inputs(), call.inputs, strict=True)
    values = session.run(None, {x.name: y.cpu().contiguous().numpy() for x, y in feed})
    return Found(list(map(torch.from_numpy, values)))


def _has_onnx_dtypes(trial):
    """The exporter rounds constants to float32, NumPy has no bfloat16, and onnxruntime convolves
    only in float32.
    """
    floats = {x.dtype for x in trial.inputs if x.is_floating_point()}
    return floats <= ({torch.float32} if trial.kind == "cell" else {torch.float32, torch.float16})


def _stays_in_its_dtype(trial):
    return not trial.follows_autocast or trial.inputs[0].dtype.itemsize == 2


class Route(NamedTuple):
    run: Callable
    share: float  # of the trials, which is small where one takes long
    needs_tensors: bool = True  # as its results, which have a gradient
    takes: Callable = lambda trial: True


ROUTES = {
    "eager": Route(eager, 60, needs_tensors=False),
    "no-grad": Route(without_gradient, 4, needs_tensors=False),
    "autocast": Route(autocast, 6, False, _stays_in_its_dtype),
    "operator": Route(operator, 3),
    "checkpoint": Route(checkpointed, 1),
    "second-derivative": Route(second_derivative, 4),
    "func-grad": Route(func_grad, 2),
    "func-second-derivative": Route(func_second_derivative, 2),
    "vmap": Route(vmapped, 2),
    "vmap-grad": Route(vmapped_grad, 2),
    "jvp": Route(jvp, 2),
    "dual-numbers": Route(dual_numbers, 1),
    "functionalize": Route(functionalized, 2),
    "compile": Route(compiled, 1.5),
    "compile-vmap": Route(partial(vmapped, wrap=_compile), 0.5),
    "inductor": Route(partial(compiled, backend="inductor"), 0.05),
    "export": Route(exported, 1.5),
    "jit-trace": Route(traced, 1),
    "onnx": Route(onnx, 0.3, takes=_has_onnx_dtypes),
}
