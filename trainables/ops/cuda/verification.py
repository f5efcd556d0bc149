"""Compares kernels with the reference on random inputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from trainables.ops import reference
from trainables.ops.backend import REFERENCE, Backend, Operation
from trainables.ops.cuda import adam
from trainables.ops.cuda.weight_gradient import is_deferrable
from trainables.ops.parameters import ALIGNMENT, Gradients, ParameterLayout
from trainables.ops.precision import get_precision
from trainables.ops.reference import AdamConfig

TOLERANCES = {"fp32": 2e-5, "tf32": 1e-2, "bf16": 5e-2}
"""Relative error by norm. A single TF32 product has about 5e-4, so it cannot pass as fp32."""
_CHECKED_RUNS = slice(-2, None)
_REPEATS = {"cuda": 8, "cpu": 0}
"""Further launches, which must give the same bits. One launch can miss a race."""


class MismatchError(ArithmeticError):
    """A kernel's result differs from the reference's."""


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class Probe:
    """Random arguments with the shapes and the alignment of a real call to an operation."""

    def __init__(self, fallback: Operation, arguments: tuple[Any, ...]) -> None:
        x, self.fallback, self.device = arguments[0], fallback, arguments[0].device
        self._generator = torch.Generator(x.device).manual_seed(0)
        x = self._draw_normal(*x.shape).to(x.dtype).requires_grad_()
        self.arguments = x, *tree_map_only(_is_float, self._draw_parameter, arguments[1:])
        exact_arguments = tree_map_only(Tensor, _to_float64, self.arguments)
        with Backend(REFERENCE, x.device.type).activate():
            out = fallback(*exact_arguments)
            self.out_grad = self._draw_normal(len(x), *out.shape[1:])
            self.expected = _evaluate(fallback, exact_arguments, self.out_grad[_CHECKED_RUNS])
            # An ill-conditioned input, such as a LayerNorm of width 2, allows a larger error.
            self.reference_errors = self._compute_errors(self.evaluate(fallback))

    def _draw_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device)

    def _draw_parameter(self, real: Tensor) -> Tensor:
        size = real[0].numel()
        rows = self._draw_normal(len(real), size + (real.stride(0) - size) % ALIGNMENT)
        if real.dim() == 3:
            rows /= real.shape[2] ** 0.5
        return rows[:, :size].view(real.shape).detach().requires_grad_()

    def evaluate(self, kernel: Operation) -> list[Tensor]:
        return _evaluate(kernel, self.arguments, self.out_grad)

    def make_step(self, kernel: Operation) -> Callable[[], object]:
        """Return a training step. Its update includes the cost of the gradients' partial sums."""
        if not _list_floats(self.arguments[1:]):
            return functools.partial(self.evaluate, kernel)
        return _TrainingStep(kernel, self.arguments, self.out_grad).run

    def _compute_errors(self, results: list[Tensor]) -> list[float]:
        errors = []
        for actual, expected in zip(results, self.expected, strict=True):
            difference = actual[_CHECKED_RUNS].double() - expected
            errors.append(float(difference.norm() / expected.norm().clamp(min=1e-30)))
        return errors

    def verify(self, kernel: Operation) -> float:
        """Return the largest error, or raise `MismatchError` if one exceeds the tolerance."""
        results = self.evaluate(kernel)
        errors = self._compute_errors(results)
        for error, reference_error in zip(errors, self.reference_errors, strict=True):
            tolerance = TOLERANCES[get_precision()] + 4 * reference_error
            if not error <= tolerance:
                raise MismatchError(f"relative error {error:.1e} exceeds {tolerance:.1e}")
        _require_repeatable(functools.partial(self.evaluate, kernel), results)
        if any(map(is_deferrable, _list_floats(self.arguments[1:]))):
            self._verify_update(kernel, results[2:])
        return max(errors)

    def _verify_update(self, kernel: Operation, grads: list[Tensor]) -> None:
        """Compare a step, whose products may apply Adam, with the reference's Adam on `grads`."""
        step = _TrainingStep(kernel, self.arguments, self.out_grad)
        initial = step.state.clone()
        expected = initial.clone()
        step.update(reference.adam_step, expected, step.gradients.layout.concatenate(grads))

        def run_from_initial() -> list[Tensor]:
            step.state.copy_(initial)
            step.run()
            return [step.state.clone()]

        results = run_from_initial()
        for actual, values, start in zip(results[0], expected, initial, strict=True):
            _require_close(actual - start, values - start)
        _require_repeatable(run_from_initial, results)


class _TrainingStep:
    """An operation's forward and backward pass and Adam, on a copy of its parameters as a pack."""

    def __init__(self, kernel: Operation, arguments: tuple[Any, ...], out_grad: Tensor) -> None:
        self.kernel, self.out_grad, parameters = kernel, out_grad, _list_floats(arguments[1:])
        shapes = {str(index): tuple(p.shape[1:]) for index, p in enumerate(parameters)}
        layout = ParameterLayout(shapes, ALIGNMENT)
        weights = layout.concatenate(parameters).detach()
        # With moments of 0, the update would be the sign of the gradient, which is ill-conditioned.
        squares = layout.concatenate([p.detach().square() + 1 for p in parameters])
        self.state = torch.stack([weights, 0.5 * weights, squares])
        views = [view.detach().requires_grad_() for view in layout.split(self.state[0]).values()]
        self.gradients, remaining = Gradients(views, layout, updates_early=True), iter(views)
        others = tree_map_only(_is_float, lambda _: next(remaining), arguments[1:])
        self.arguments = arguments[0].detach().requires_grad_(), *others
        self.rates = torch.full((len(weights),), 0.25, device=weights.device)
        self.step = torch.full((), 3, device=weights.device)

    def update(self, adam_step: Operation, state: Tensor, gradients: Gradients | Tensor) -> None:
        config = AdamConfig(beta2=0.9)
        adam_step(state[0], gradients, *state[1:], self.rates, self.rates, self.step, config, None)

    def run(self) -> None:
        for buffer in self.gradients.buffers:
            buffer.is_written = False
        self.gradients.autograd_results = _evaluate(self.kernel, self.arguments, self.out_grad)[2:]
        self.update(adam.adam_step, self.state, self.gradients)


def _require_repeatable(evaluate: Callable[[], list[Tensor]], expected: list[Tensor]) -> None:
    for _ in range(_REPEATS[expected[0].device.type]):
        if not all(map(torch.equal, evaluate(), expected)):
            raise MismatchError("repeated launches give different bits")


def _list_floats(arguments: Any) -> list[Tensor]:
    return list(filter(_is_float, tree_leaves(arguments)))


def _to_float64(tensor: Tensor) -> Tensor:
    tensor = tensor[_CHECKED_RUNS].detach()
    return tensor.double().requires_grad_() if tensor.is_floating_point() else tensor


def _evaluate(kernel: Operation, arguments: Any, out_grad: Tensor) -> list[Any]:
    """Return the output, then the gradient of each floating-point argument."""
    inputs = _list_floats(arguments)
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        out = kernel(*arguments)
        grads = torch.autograd.grad(out, inputs, out_grad.to(out.dtype), allow_unused=True)
    return [out.detach(), *grads]


def _verify_draws(
    kernel: Operation, reference: Operation, device: torch.device, *rest: int
) -> None:
    keys = torch.arange(-1000, 1001) * 0x1234_5678_9ABC_DEF
    if not torch.equal(kernel(keys.to(device), *rest).cpu(), reference(keys, *rest)):
        raise MismatchError("the random bits differ")


def _draw_gradients(generator: torch.Generator) -> tuple[Tensor, Gradients]:
    """Return random weights of two runs, and gradients that have five partial sums."""
    layout = ParameterLayout({"a": (3, 700), "b": (5,)}, ALIGNMENT)
    draw_normal = functools.partial(torch.randn, generator=generator, device=generator.device)
    weights = layout.concatenate([draw_normal(2, size) for size in layout.sizes])
    gradients = Gradients(list(layout.split(weights).values()), layout)
    for buffer, size in zip(gradients.buffers, layout.sizes, strict=True):
        buffer.acquire(5)[..., :size] = draw_normal(2, 5, size)
    return weights, gradients


def _require_close(actual: Tensor, expected: Tensor) -> None:
    error = float((actual - expected).norm() / expected.norm())
    if not error <= TOLERANCES["fp32"]:
        raise MismatchError(f"relative error {error:.1e} exceeds {TOLERANCES['fp32']:.1e}")


def _verify_sum(kernel: Operation, reference: Operation, device: torch.device) -> None:
    arguments = _draw_gradients(torch.Generator(device).manual_seed(0))
    _require_close(kernel(*arguments), reference(*arguments))


def _verify_adam(kernel: Operation, reference: Operation, device: torch.device) -> None:
    """The last step takes the other side of each of the kernel's compile-time branches."""
    updates = []
    for adam_step in (kernel, reference):
        generator = torch.Generator(device).manual_seed(0)
        initial, _ = _draw_gradients(generator)
        weights, state = initial.clone(), initial.new_zeros(2, *initial.shape)
        lr, decay = torch.tensor([[0.1, 0.3], [0.0, 0.5]], device=device)
        for step in torch.tensor([0, 1, 500], device=device):
            _, gradients = _draw_gradients(generator)
            adam_step(weights, gradients, *state, lr, decay, step, AdamConfig(), None)
        config, mask = AdamConfig(0.8, 0.95, 1e-6, True), (initial[0] > 0).float()
        adam_step(weights, gradients.concatenate(), *state, lr, decay, step, config, mask)
        updates.append(weights - initial)
    _require_close(*updates)


SELF_TESTS: dict[str, Callable[[Operation, Operation, torch.device], None]] = {
    "hash_splitmix64": _verify_draws,
    "draw_signed_uniform": lambda *arguments: _verify_draws(*arguments, 37),
    "adam_step": _verify_adam,
    "sum_gradients": _verify_sum,
}
"""For kernels that compile to the same code for every shape."""
