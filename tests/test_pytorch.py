"""Every op under PyTorch's features.

A plain eager call is the standard here: the ops' own suites hold that to an oracle.
"""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from calls import LOSSES, OPS, Apply, make, make_smooth, total
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

import dstl_ops
from dstl_ops.backends.reference import losses as reference

GPUS = ["gpu-cuda", "gpu-triton"]
# What only traces or transforms a call never sees the back end, so one on a CPU is enough for it.
FAST = ["cpu-baseline", *GPUS]
KERNELS = [*FAST, "emulated"]
on = partial(pytest.mark.parametrize, "backend_name")
every_loss = pytest.mark.parametrize("op", LOSSES)


@pytest.fixture(params=["reference", *KERNELS])
def backend_name(request):
    return request.param


@pytest.fixture(params=OPS)
def op(request):
    return request.param


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


class OperatorLog(TorchDispatchMode):
    """Keeps the first call of each of this library's operators, cut off from the graph."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        def leaf(x):  # The operators that backward calls have no derivative of their own.
            in_backward = torch._C._current_graph_task_id() >= 0
            return x.detach().requires_grad_(x.requires_grad and not in_backward)

        if operator.namespace == "dstl_ops":
            self.calls.setdefault(operator, tree_map_only(torch.Tensor, leaf, args))
        return operator(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


def through_operator(module):
    """The module on the route that tracers take, which any dispatch mode brings about."""

    def call(*inputs):
        with OperatorLog():
            return module(*inputs)

    return call


@pytest.fixture(params=[lambda module: module, through_operator], ids=["eager", "operator"])
def route(request):
    return request.param


@on(KERNELS)
def test_opcheck(device, op):
    call = make(op, device)
    with OperatorLog() as log:
        call.run()
    assert len(log.calls) == (1 if op in LOSSES else 2)  # a loss has no backward of its own
    for operator, args in log.calls.items():
        torch.library.opcheck(operator, args)


def test_gradcheck(device, op, route):
    call = make_smooth(op, device)
    function = route(call.as_function)
    assert torch.autograd.gradcheck(
        function, call.leaves(), fast_mode=True, check_batched_grad=True
    )


@on(KERNELS)
@every_loss
def test_vmap_and_grad_take_the_kernels(device, op, monkeypatch):
    call = make(op, device)
    first, *rest = call.leaves()
    stack = torch.stack([first, 1.5 * first, first + 1], 1).detach().requires_grad_()

    def loss(x):
        return total(call.as_function(x, *rest))

    values = torch.stack([loss(x) for x in stack.unbind(1)])
    (gradient,) = torch.autograd.grad(values.sum(), stack)
    monkeypatch.setattr(reference, "discrepancy", None)
    found = torch.vmap(loss, 1)(stack)
    assert_close((found, *torch.autograd.grad(found.sum(), stack)), (values, gradient))
    assert_close(torch.vmap(torch.func.grad(loss), 1, 1)(stack), gradient)
    with torch.no_grad():
        assert_close(torch.vmap(torch.vmap(loss, 1))(stack[None]), values[None])


@on(FAST)
@every_loss
def test_second_derivatives_through_function_transforms(device, op):
    call = make_smooth(op, device)
    first, *rest = call.leaves()

    def loss(x):
        return total(call.as_function(x, *rest))

    def penalised(gradient_of):
        return lambda x: loss(x).square() + gradient_of(x).square().sum()

    plain = penalised(lambda x: torch.autograd.grad(loss(x), x, create_graph=True)[0])
    expected = torch.autograd.grad(plain(first), first)[0]
    assert_close(torch.func.grad(penalised(torch.func.grad(loss)))(first), expected)


@on(FAST)
def test_a_traced_gradient_keeps_its_derivative(device):
    source, target = make_smooth("mk_mmd", device).leaves()
    gradient = torch.func.grad(partial(dstl_ops.mk_mmd, target=target.detach(), fix_sigma=3.0))
    assert torch.autograd.gradcheck(make_fx(gradient)(source), source, fast_mode=True)


@on(FAST)
def test_vmap_over_what_is_no_feature(device):
    source, target, labels, probs = make("lmmd", device).inputs

    def loss(labels, weights, bandwidth):
        weighted = dstl_ops.mk_mmd(source, target, source_weights=weights, fix_sigma=bandwidth)
        return dstl_ops.lmmd(source, target, labels, probs) + weighted

    labels = torch.stack([labels, labels.flip(0)])
    arguments = labels, labels + 1.0, source.new_tensor([2.0, 5.0])
    assert_close(torch.vmap(loss)(*arguments), torch.stack(list(map(loss, *arguments))))


@on(FAST)
def test_a_function_transform_under_compile(device):
    call = make("cor_mmd", device)
    gradient = torch.func.grad(lambda source, target: dstl_ops.cor_mmd(source, target))
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*[x.detach() for x in call.inputs]), gradient(*call.inputs))


@on(FAST)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace.*deprecated")
def test_jit_trace(device, op):
    example, call = make(op, device), make(op, device, 11)
    traced = torch.jit.trace(example.module, example.inputs)
    expected = call.run()
    call.module = traced
    assert_close(call.run(), expected)


@pytest.mark.parametrize("record", ["trace", "trace-learned", "export", "export-learned"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace.*deprecated")
def test_a_recorded_program_learns_weights_and_bandwidths(record):
    def loss(source, target, weights, bandwidth):
        return dstl_ops.cor_mmd(source, target, fix_sigma=bandwidth) + dstl_ops.mk_mmd(
            source, target, target_weights=weights, fix_sigma=bandwidth
        )

    generator = torch.Generator().manual_seed(0)
    values = [torch.rand(shape, generator=generator) + 0.5 for shape in [(7, 3), (9, 3), (9,), ()]]
    leaves = [x.double().requires_grad_() for x in values]
    example = tuple(x if "learned" in record else x.detach() for x in leaves)
    if "trace" in record:
        program = torch.jit.trace(Apply(loss), example)
    else:
        program = torch.export.export(Apply(loss), example).module()
    assert torch.autograd.gradcheck(program, leaves)


@on(FAST)
def test_compile_with_changing_batch_sizes(device, op):
    module = make(op, device).module
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, fullgraph=True, backend=counter)
    for rows in (7, 10, 17, 150):
        call = make(op, device, rows)
        call.module = module
        assert_close(call.run(compiled), call.run())
    assert counter.frame_count == 2  # for the first sizes, and for all others


@on(KERNELS)
def test_inductor(device):
    calls = [make(op, device) for op in OPS]

    def everything():
        return [call.module(*call.inputs) for call in calls]

    def run(function):
        outputs = function()
        leaves = [x for call in calls for x in call.leaves()]
        return outputs, torch.autograd.grad(total(outputs), leaves)

    assert_close(run(torch.compile(everything, fullgraph=True)), run(everything))


@on(FAST)
def test_compile_follows_keywords_that_change(device):
    inputs = make("cor_mmd", device).inputs
    compiled = torch.compile(dstl_ops.cor_mmd, fullgraph=True, dynamic=True, backend="aot_eager")
    for step in (1, 2, 3):
        keywords = {"alpha": 0.1 * step, "kernel_num": step, "fix_sigma": 2.5 * step}
        assert_close(compiled(*inputs, **keywords), dstl_ops.cor_mmd(*inputs, **keywords))


@on(FAST)
def test_compile_takes_one_tensor_twice(device):
    def loss(source, target):
        return dstl_ops.jmmd([source, source], [target, target], fix_sigma=None)

    call = make("mk_mmd", device)
    assert_close(call.run(torch.compile(loss, fullgraph=True, backend="aot_eager")), call.run(loss))


@on(FAST)
def test_compile_never_drops_a_second_derivative(device, op):
    call = make(op, device)
    loss = total(torch.compile(call.module, fullgraph=True, backend="aot_eager")(*call.inputs))
    last = call.leaves()[-1]
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        (gradient,) = torch.autograd.grad(loss, last, create_graph=True)
        torch.autograd.grad(loss + gradient.square().sum(), last)


def test_a_decomposed_program_gives_a_bandwidth_its_gradient():
    """Decomposing drops every `detach`."""
    module = Apply(lambda x, y, bandwidth: dstl_ops.mk_mmd(x, y, fix_sigma=bandwidth))
    inputs = *torch.randn(2, 9, 4), torch.tensor(3.0, requires_grad=True)
    program = torch.export.export(module, inputs).run_decompositions().module()
    assert_close(*[torch.autograd.grad(f(*inputs), inputs[2]) for f in (program, module)])


@on(FAST)
@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
def test_export(device, op, strict):
    """Traced without gradients, saved, loaded, and then trained on another batch size."""
    example, call = make(op, device), make(op, device, 11)
    sizes = {name: torch.export.Dim(name, min=2, max=9999) for name in "nm"}
    shapes = [name and {0: sizes[name]} for name in example.batch_dims]
    program = torch.export.export(
        Apply(call.module),
        tuple(x.detach() for x in example.inputs),
        dynamic_shapes=(tuple(shapes),),
        strict=strict,
    )
    assert "dstl_ops" in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    expected = call.run()
    call.module = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(call.run(), expected)


@on(FAST)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_scaler(device, op, route, dtype):
    """A scaled step moves the weights as float32 does, and an overflow skips the step."""
    call = make(op, device)
    first, *rest = call.inputs
    linear = torch.nn.Linear(first.shape[-1], first.shape[-1], bias=False, device=device)
    torch.nn.init.eye_(linear.weight)
    optimizer = torch.optim.SGD(linear.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(device.type, init_scale=256)
    (expected,) = torch.autograd.grad(total(call.module(linear(first), *rest)), linear.weight)

    def step(features):
        optimizer.zero_grad()
        before = linear.weight.clone()
        with torch.autocast(device.type, dtype):
            outputs = route(call.module)(linear(features), *rest)
        assert op not in LOSSES or outputs.dtype == torch.float32
        scaler.scale(total(outputs)).backward()
        scaler.step(optimizer)
        scaler.update()
        return not torch.equal(linear.weight, before)

    assert step(first)
    assert (linear.weight.grad - expected).norm() <= 16 * torch.finfo(dtype).eps * expected.norm()
    assert not step(first * torch.inf)
    assert scaler.get_scale() == 128


class AfterLinear(torch.nn.Module):
    """Under autocast the first input leaves this in 16 bits, and the others stay as they are."""

    def __init__(self, call):
        super().__init__()
        first, self.module = call.inputs[0], call.module
        self.weight = torch.nn.Parameter(torch.eye(first.shape[-1], device=first.device))

    def forward(self, first, *rest):
        return self.module(torch.nn.functional.linear(first, self.weight), *rest)


@on([*KERNELS, "interpreted"])
@pytest.mark.parametrize("record", ["trace", "export"])
@pytest.mark.parametrize("op", ["lmmd", "jmmd", "step", "layer-state"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace.*deprecated")
def test_a_float32_program_runs_under_autocast(device, op, record):
    call = make(op, device)
    # These values pass through bfloat16 unchanged, so only the first input's gradient is rounded.
    call.inputs[0] = call.inputs[0].detach().bfloat16().float().requires_grad_()
    expected, module = call.run(), call.module if op == "layer-state" else AfterLinear(call)
    if record == "trace":
        program = torch.jit.trace(module, call.inputs)
    else:
        program = torch.export.export(Apply(module), tuple(call.inputs)).module()
    with torch.autocast(device.type, torch.bfloat16):
        outputs, (first, *gradients) = call.run(program)
    assert_close((outputs, gradients), (expected[0], list(expected[1][1:])))
    assert_close(first.bfloat16(), expected[1][0].bfloat16())


@on(KERNELS)
def test_no_launch_takes_a_tensor_of_another_dtype(device, op):
    """Each tensor that an operator is given is halved in turn."""
    with OperatorLog() as log:
        make(op, device).run()
    for operator, arguments in log.calls.items():
        leaves, structure = tree_flatten(tree_map_only(torch.Tensor, torch.detach, arguments))
        for i, x in enumerate(leaves):
            if not isinstance(x, torch.Tensor):
                continue
            narrow = x.half() if x.is_floating_point() else x.int()
            given, rounded = ([*leaves[:i], y, *leaves[i + 1 :]] for y in (narrow, narrow.to(x)))
            try:
                found = operator(*tree_unflatten(given, structure))
            except TypeError as error:
                assert "a kernel takes" in str(error)
                continue
            expected = operator(*tree_unflatten(rounded, structure))
            for y, true in zip(tree_leaves(found), tree_leaves(expected), strict=True):
                # The layer follows its weights, and then computes in float16.
                assert (y - true).norm() <= 16 * torch.finfo(torch.half).eps * true.norm()


def test_another_default_device(device, op):
    """Whatever is made without naming a device lands on "meta", and has no values."""
    call = make(op, device)
    expected = call.run()
    with torch.device("meta"):
        assert_close(call.run(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [9, 2100])
@on(["reference", *FAST])
def test_medians_and_tests_under_another_default_device(device, rows):
    source, target = torch.randn(rows, 2, device=device), torch.randn(7, 2, device=device)

    def run():
        loss = dstl_ops.mk_mmd(source, target, kernel=dstl_ops.kernels.Laplace("median"))
        on_arrays = (
            dstl_ops.mmd_test(np.arange(5.0), np.arange(6.0), seed=0) if device.type == "cpu" else 0
        )
        return loss, dstl_ops.mmd_test(source, target, permutations=19, seed=0), on_arrays

    expected = run()
    with torch.device("meta"):
        found = run()
    assert_close(found, expected, rtol=0, atol=0)


@every_loss
def test_the_scale_comes_in_before_a_gradient_is_rounded_to_half(device, op, route):
    call = make(op, device, dtype=torch.float16)
    wide = [x.float() if x.is_floating_point() else x for x in call.inputs]
    for scale in (2.0**-6, 2.0**17):  # the greater is infinite in float16
        found = torch.autograd.grad(scale * route(call.module)(*call.inputs), call.leaves())
        assert_close(found, torch.autograd.grad(scale * call.module(*wide), call.leaves()))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(device, op, route, mode):
    call = make(op, device)
    with mode():
        outputs = tree_leaves(route(call.module)(*[x.clone() for x in call.inputs]))
    assert not any(x.requires_grad for x in outputs)
    assert_close(outputs, call.run()[0])


@every_loss
def test_a_teacher_may_run_in_inference_mode(device, op, route):
    call = make(op, device)
    source = call.inputs[0]
    with torch.inference_mode():
        rest = [x.clone() for x in call.inputs[1:]]
    for create_graph in (False, True):
        loss = total(route(call.module)(source, *rest))
        (gradient,) = torch.autograd.grad(loss, source, create_graph=create_graph)
        assert_close(gradient, call.run()[1][0])


@pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
def test_checkpointing(device, op, reentrant):
    call = make(op, device)
    outputs = checkpoint(call.as_function, *call.leaves(), use_reentrant=reentrant)
    total(outputs).backward()
    assert_close((outputs, [x.grad for x in call.leaves()]), call.run())


def test_backward_twice(device, op, route):
    call = make(op, device)
    scalar = total(route(call.module)(*call.inputs))
    scalar.backward(retain_graph=True)
    (2 * scalar).backward()
    assert_close([x.grad for x in call.leaves()], [3 * x for x in call.run()[1]])
    with pytest.raises(RuntimeError, match="second time"):
        scalar.backward()


@on(FAST)
@every_loss
def test_a_loss_may_be_changed_in_place(device, op, route):
    call = make(op, device)
    changed = call.run(lambda *inputs: route(call.module)(*inputs).mul_(3))
    assert_close(changed, call.run(lambda *inputs: 3 * call.module(*inputs)))


@on(FAST)
@pytest.mark.parametrize("create_graph", [False, True])
def test_an_argument_may_depend_on_another(device, route, create_graph):
    x = make("coral", device).inputs[0]
    loss = route(dstl_ops.cor_mmd)(x, x.sin())
    source, target = x.detach().requires_grad_(), x.detach().sin().requires_grad_()
    dstl_ops.cor_mmd(source, target).backward()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=create_graph)
    assert_close(gradient, source.grad + target.grad * x.cos())


@on(KERNELS)
def test_tensor_subclasses(device, op):
    call = make(op, device)
    found = call.run(lambda *inputs: call.module(*[x.as_subclass(Subclass) for x in inputs]))
    assert_close(found, call.run())


@on(KERNELS)
def test_lazily_negated_views(device, op):
    """Their memory has the other sign. They may be inputs, or upstream gradients."""

    def negated(x):
        return torch._neg_view(-x) if x.is_floating_point() else x

    call = make(op, device)
    assert_close(call.run(lambda *inputs: call.module(*map(negated, inputs))), call.run())
    outputs = tree_leaves(call.module(*call.inputs))
    found, expected = (
        torch.autograd.grad(outputs, call.leaves(), upstream, retain_graph=True)
        for upstream in (list(map(negated, outputs)), outputs)
    )
    assert_close(found, expected)


def test_tensors_without_data(op):
    def layout(call):
        return [(x.shape, x.dtype) for x in tree_leaves(call.run())]

    call = make(op)
    assert layout(make(op, "meta")) == layout(call)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = copy.copy(call)
        fake.inputs = [mode.from_tensor(x) for x in call.inputs]
        found = layout(fake)
    assert found == layout(call)


@on(KERNELS)
def test_python_threads(device, op):
    calls = [make(op, device, rows) for rows in (5, 40, 90, 200)]
    expected = [call.run() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda call: call.run(), calls * 5)), expected * 5)


@on(["cpu-baseline"])
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_data_loader_worker(device, op, threads):
    """The parent has used its OpenMP threads, so a child that asked for them would hang."""
    threads(2)
    call = make(op, device, 300)

    def outputs(_=None):
        return [x.detach() for x in tree_leaves(call.module(*call.inputs))]

    expected = outputs()
    loader = torch.utils.data.DataLoader(
        [0], collate_fn=outputs, num_workers=1, multiprocessing_context="fork", timeout=300
    )
    assert_close(list(loader), [expected])


small_and_tiled = pytest.mark.parametrize("rows", [6, 700])


@on(GPUS)
@small_and_tiled
def test_a_side_stream(device, op, rows):
    call = make(op, device, rows)
    expected = call.run()
    late = make(op, device, rows)
    values = late.inputs[0].detach().clone()
    late.inputs[0].detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # so that a kernel on another stream would read the zeros
        late.inputs[0].detach().copy_(values)
        found = late.run()
    torch.cuda.synchronize()
    assert_close(found, expected)


@on(GPUS)
@small_and_tiled
def test_cuda_graph_capture(device, op, rows):
    call, fresh = make(op, device, rows), make(op, device, rows)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call.run()  # loads and compiles kernels, which capture forbids
    with torch.cuda.graph(graph, stream=stream):
        captured = call.run()
    for _ in range(2):
        for own in (call, fresh):
            own.inputs[0].detach().mul_(1.5)
        graph.replay()
        assert_close(captured, fresh.run())


@on(GPUS)
@small_and_tiled
def test_compile_with_cuda_graphs(device, op, rows):
    """The first call warms up, the second records, and the others replay."""
    call = make(op, device, rows)
    compiled = torch.compile(call.module, fullgraph=True, mode="reduce-overhead")
    skipped = counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        call.inputs[0].detach().mul_(1.5)
        found = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), call.run(compiled))
        assert_close(found, call.run())
    assert counters["inductor"]["cudagraph_skips"] == skipped


@on(GPUS)
@small_and_tiled
def test_no_host_sync(device, op, rows):
    """Torch's own check cannot see into an extension, so the host must also outrun the GPU."""
    call = make(op, device, rows)
    expected = call.run()
    call.run()  # fills the allocator's cache
    slept = torch.cuda.Event()
    torch.cuda._sleep(1_000_000_000)
    slept.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = call.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not slept.query()
    assert_close(found, expected)
