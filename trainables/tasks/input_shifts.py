"""Shifts of a regression prompt's inputs (Garg et al., B.1 and B.2).

Each function in `SHIFTS` takes isotropic inputs `x` (samples, points, d), one key per prompt, one
key for all prompts, and the shift's value. It returns the example inputs and the queries, both
shaped like `x`. Query n follows the first n examples.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from trainables.keys import Keys

ShiftedInputs = tuple[Tensor, Tensor]


def _orthonormalize(columns: Tensor) -> Tensor:
    """Return the Gram-Schmidt basis. Normalising the signs of QR makes it device-independent."""
    q, r = torch.linalg.qr(columns.double())
    return q * r.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]


def _apply_spectrum(x: Tensor, shared: Keys, eigenvalues: Tensor) -> ShiftedInputs:
    """Give `x` a covariance with one random eigenbasis and `eigenvalues` rescaled to trace d."""
    d = x.shape[-1]
    deviations = (eigenvalues * d / eigenvalues.sum()).sqrt()
    x = ((x.double() * deviations) @ _orthonormalize(shared.normal(d, d)).T).float()
    return x, x


def _make_ranks(x: Tensor) -> Tensor:
    return torch.arange(1, x.shape[-1] + 1, device=x.device, dtype=torch.float64)


def _skew_covariance(x: Tensor, keys: Keys, shared: Keys, value: float) -> ShiftedInputs:
    return _apply_spectrum(x, shared, _make_ranks(x) ** -2)


def _project_to_subspace(x: Tensor, keys: Keys, shared: Keys, value: float) -> ShiftedInputs:
    return _apply_spectrum(x, shared, (_make_ranks(x) <= max(1, x.shape[-1] // 2)).double())


def _scale_inputs(x: Tensor, keys: Keys, shared: Keys, value: float) -> ShiftedInputs:
    x = value * x
    return x, x


def _scale_queries(x: Tensor, keys: Keys, shared: Keys, value: float) -> ShiftedInputs:
    return x, value * x


def _restrict_to_orthant(x: Tensor, keys: Keys, shared: Keys, value: float) -> ShiftedInputs:
    """Reflect each prompt's examples into one random orthant. The queries are unchanged."""
    return x.abs() * keys.normal(1, x.shape[-1]).sign(), x


def _orthogonalize_queries(x: Tensor, keys: Keys, shared: Keys, value: float) -> ShiftedInputs:
    """Set query n to the component of x[n] orthogonal to x[:n], rescaled to the norm of x[n]."""
    prefix = x[:, : x.shape[-1]]
    queries = _orthonormalize(prefix.mT).mT.float() * prefix.norm(dim=-1, keepdim=True)
    return x, torch.cat([queries, x[:, x.shape[-1] :]], dim=1)


def _repeat_examples_as_queries(x: Tensor, keys: Keys, shared: Keys, value: float) -> ShiftedInputs:
    example_counts = torch.arange(x.shape[1], device=x.device).clamp(min=1)
    return x, x.take_along_dim(keys.integers(example_counts, x.shape[1])[..., None], dim=1)


SHIFTS: dict[str, Callable[[Tensor, Keys, Keys, float], ShiftedInputs]] = {
    "skewed": _skew_covariance,
    "subspace": _project_to_subspace,
    "scale_x=": _scale_inputs,
    "scale_query=": _scale_queries,
    "orthants": _restrict_to_orthant,
    "orthogonal_query": _orthogonalize_queries,
    "repeated_query": _repeat_examples_as_queries,
}
