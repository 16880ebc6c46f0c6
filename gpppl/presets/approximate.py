"""`gpppl.approximate`: a finite basis for a kernel, sized for a stated error."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import pymc as pm

from gpppl.inputs.frames import Inputs, read_inputs
from gpppl.kernels.algebra import (
    Kernel,
    require_kernel,
)
from gpppl.kernels.domains import read_domain
from gpppl.kernels.parameters import ParameterRole, is_symbolic
from gpppl.kernels.sizing import approximate_kernel
from gpppl.presets.default_priors import choose_kernel_priors
from gpppl.utils.types import Array, ColumnLike, TableLike

_PRIOR_QUANTILES = (0.05, 0.95)

type LengthscaleRange = Sequence[float | Sequence[float] | Array] | Array
type Method = Literal["hilbert", "inducing"]


def approximate(
    kernel: Kernel,
    X: TableLike,
    tol: float = 0.01,
    *,
    ls_range: LengthscaleRange | None = None,
    domain: Sequence[ColumnLike] | None = None,
    method: Method | None = None,
) -> Kernel:
    """Return a finite basis whose kernel is within `tol` of `kernel`, relative to its variance.

    Parameters
    ----------
    kernel : Kernel
        Each summand and factor is approximated separately. Finite ones are kept, and periodic ones
        get their Fourier series.
    X : array-like or table
        The inputs, with a row per point.
    tol : float, default 0.01
        The largest error of the covariance, as a fraction of the variance.
    ls_range : (low, high), optional
        The lengthscales at which the basis must be accurate. For a random or omitted lengthscale,
        the default is the 5% and 95% quantiles of its prior.
    domain : (low, high), optional
        Where the basis may be evaluated. The default is the range of `X`, extended by a tenth at
        each end.
    method : {"hilbert", "inducing"}, optional
        By default, up to three inputs get Hilbert functions, unless more than 3,000 are needed.

    Returns
    -------
    Kernel
        A finite kernel with the same parameters as `kernel`.

    Examples
    --------
    >>> X = np.linspace(0, 10, 30)
    >>> kernel = gpppl.ExpQuad(ls=2.0)
    >>> basis = gpppl.approximate(kernel, X, tol=0.01)
    >>> bool(np.abs(basis(X) - kernel(X)).max() < 0.01)
    True
    """
    if not 0 < tol < 1:
        raise ValueError(f"tol must lie between 0 and 1, not {tol}.")
    if method not in (None, "hilbert", "inducing"):
        raise ValueError(f"method must be 'hilbert' or 'inducing', not {method!r}.")
    if ls_range is not None and (
        len(ls_range) != 2
        or not np.all((np.asarray(ls_range[0]) > 0) & (np.asarray(ls_range[0]) <= ls_range[1]))
    ):
        raise ValueError("ls_range must be (low, high), with 0 < low ≤ high.")
    inputs = read_inputs(X)
    corners = None if domain is None else np.array(read_domain(inputs, domain))
    aligned = require_kernel(kernel).align_to(inputs)
    build_examples = partial(_bind_range_ends, inputs=inputs, ls_range=ls_range)
    return approximate_kernel(aligned, inputs, tol, corners, method, build_examples)


def _bind_range_ends(
    leaf: Kernel, inputs: Inputs, ls_range: LengthscaleRange | None
) -> list[Kernel]:
    """Return `leaf` with its parameters at the lower ends of their ranges, and at the upper."""
    values = leaf.get_parameters()
    if any(value is None for value in values):
        with pm.Model(model=None):
            completed = choose_kernel_priors(inputs, leaf).complete_kernel(leaf)
        values = list(completed.iterate_leaves())[-1].get_parameters()
    leaf.bind_parameters(iter(values)).check_input_count(inputs.values.shape[1])
    ranges = []
    for name, value in zip(leaf.parameter_names, values, strict=True):
        is_relative = leaf.parameter_roles.get(name) is ParameterRole.RELATIVE_LENGTHSCALE
        if name == "ls" and ls_range is not None and not is_relative:
            ranges.append([np.asarray(end, dtype=float)[()] for end in ls_range])
        elif is_symbolic(value):
            draws = pm.draw(value, 2000, random_seed=0, mode="FAST_COMPILE")
            ranges.append(list(np.quantile(draws, _PRIOR_QUANTILES, axis=0)))
        else:
            ranges.append([value, value])
    return [leaf.bind_parameters(ends[side] for ends in ranges) for side in (0, 1)]
