"""`gpppl.basis_error`: the error of a basis or of `Vecchia`, at the sampled hyperparameters."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import pandas as pd
import pymc as pm

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel, require_kernel
from gpppl.kernels.approximations import (
    Approximation,
    find_approximations,
    replace_approximations,
)
from gpppl.kernels.sizing import build_sized_basis
from gpppl.kernels.vecchia import find_vecchia
from gpppl.posterior.basis_check import (
    extract_problems,
    find_checked_errors,
    measure_errors,
    select_diagnostic_draws,
)
from gpppl.posterior.model_check import read_fit
from gpppl.posterior.posterior_draws import Result
from gpppl.presets.block_problem import BlockProblem
from gpppl.presets.vecchia_selection import find_passing_neighbors
from gpppl.solvers.approximation_error import LIMITS, measure_approximation_error
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.progress import log_progress
from gpppl.utils.threads import limit_blas_threads

_TOLERANCES = (3e-2, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


@dataclass(frozen=True, repr=False)
class BasisError:
    """The result of `basis_error`."""

    status: Literal["pass", "fail"]
    """Whether all three errors are within their limits at every tested draw."""
    table: pd.DataFrame
    """The errors at a central draw of the hyperparameters, and at draws from their tails."""
    size: int
    """The number of weights in the fitted basis, or of neighbors."""
    needed: int | None
    """A `size` that passes, or None if none was found."""
    advice: str
    """The recommended change, or an empty string if the check passed."""
    unit: Literal["weights", "neighbors"] = "weights"
    """What `size` and `needed` count."""

    @property
    def kernel_error(self) -> float:
        """The largest error of the kernel, as a fraction of its variance."""
        return float(self.table["kernel_error"].max())

    @property
    def mean_shift(self) -> float:
        """The largest shift of the posterior mean, in posterior sds."""
        return float(self.table["mean_shift"].max())

    @property
    def sd_change(self) -> float:
        """The largest relative change of the posterior sd."""
        return float(self.table["sd_change"].max())

    def __repr__(self) -> str:
        return (
            f"Basis check: {self.status}, with {self.size:,} {self.unit}.\n"
            f"  Kernel error {self.kernel_error:.2%} of the variance "
            f"(limit {LIMITS.kernel_error:.0%}).\n"
            f"  The posterior mean moves by {self.mean_shift:.2g} sd (limit {LIMITS.mean_shift}), "
            f"and its sd by {self.sd_change:.1%} (limit {LIMITS.sd_change:.0%}).\n  {self.advice}"
        ).rstrip()


def basis_error(
    idata: Result,
    *,
    against: Kernel | None = None,
    gp: str | None = None,
    model: pm.Model | None = None,
) -> BasisError:
    """Compare a fit's basis or `Vecchia` approximation with the exact GP.

    Parameters
    ----------
    idata
        The result of any sampler.
    against
        A kernel with fixed parameters to compare with. It is required for a basis that
        approximates no kernel, such as `Bumps`.
    gp
        The name of the GP to check, if the model has several.
    model
        The model that was fitted. The default is the one stored in `idata`, or else the model of
        the enclosing `with` block.

    Returns
    -------
    BasisError
        `status` ("pass" or "fail"), the errors `kernel_error`, `mean_shift` and `sd_change` with
        their `table`, the basis `size`, a size that passes as `needed`, and `advice`.

    Examples
    --------
    >>> x = np.linspace(0, 5, 20)
    >>> kernel = 1 * gpppl.Hilbert(gpppl.ExpQuad(ls=1), x, 3)
    >>> model = gpppl.regression(x, np.sin(2 * x), kernel, sigma=0.3)
    >>> idata = gpppl.sample(20, model=model, random_seed=0, progressbar=False)
    >>> result = gpppl.basis_error(idata)
    >>> result.status, result.size
    ('fail', 3)
    """
    fit = read_fit(idata, model, "basis_error")
    block = fit.get_gp_block(gp)
    if against is None and not find_approximations(block.kernel):
        raise UnsupportedModelError(
            "This GP's kernel contains no approximation. Pass a kernel to compare as against=."
        )
    if against is not None:
        if require_kernel(against).is_symbolic:
            raise TypeError("against must be a kernel with fixed parameters.")
        against = against.prepare_for(fit.get_inputs(block))
    with limit_blas_threads(), log_progress("Checking the basis"):
        draws = select_diagnostic_draws(fit)
        thetas = fit.thetas[draws]
        errors = None if against else find_checked_errors(fit, thetas)
        problems = [] if errors else extract_problems(fit, block, thetas)
        errors = errors or measure_errors(problems, against)
        table = pd.DataFrame(map(asdict, errors), index=pd.Index(draws, name="draw"))
        vecchia = None if block.is_finite else find_vecchia(block.kernel)
        size = vecchia.neighbors if vecchia else block.size
        unit: Literal["weights", "neighbors"] = "neighbors" if vecchia else "weights"
        if all(error.is_within_limits for error in errors):
            return BasisError("pass", table, size, size, "", unit)
        if against:
            advice = "Use the kernel itself, or gpppl.approximate."
            return BasisError("fail", table, size, None, advice, unit)
        if vecchia is None:
            required_size, advice = _recommend_basis_size(problems, fit.get_inputs(block))
        elif required_size := find_passing_neighbors(problems, size):
            advice = f"This would do: Vecchia with neighbors={required_size}."
        else:
            advice = "More neighbors would not pass. For a smooth field, use gpppl.approximate."
    return BasisError("fail", table, size, required_size, advice, unit)


def _recommend_basis_size(
    problems: Sequence[BlockProblem], inputs: Inputs
) -> tuple[int | None, str]:
    """Return the size and a description of the first enlarged basis that passes all `problems`."""
    points = problems[0][1]
    inputs = inputs.replace_values(points)
    # Each tuple holds one approximation in the kernel, bound to each draw's hyperparameters.
    variants = list(zip(*(find_approximations(problem[0]) for problem in problems), strict=True))
    for tolerance in _TOLERANCES:
        try:
            enlarged_bases = [
                build_sized_basis(
                    type(bases[0]), bases[0].exact, [x.exact for x in bases], inputs, tolerance
                )
                for bases in variants
            ]
        except ValueError:
            break
        kernels = [_substitute_bases(problem[0], enlarged_bases) for problem in problems]
        if all(
            measure_approximation_error(kernel, *problem[1:]).is_within_limits
            for kernel, problem in zip(kernels, problems, strict=True)
        ):
            if combined_basis := kernels[0].convert_to_basis(points.shape[1]):
                size = combined_basis.count_functions(points.shape[1])
            else:
                size = sum(basis.count_functions(0) for basis in enlarged_bases)
            description = "; ".join(basis.describe_size() for basis in enlarged_bases)
            return size, f"This would do: {description}."
    return None, "No basis of this kind passes at a usable size. Use the exact GP, or another kind."


def _substitute_bases(kernel: Kernel, bases: list[Approximation]) -> Kernel:
    remaining = iter(bases)
    return replace_approximations(kernel, lambda old: next(remaining).replace(exact=old.exact))
