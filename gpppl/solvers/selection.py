"""Select the cheapest exact solver for a kernel and its inputs."""

from gpppl.kernels.algebra import NUGGET, Kernel
from gpppl.kernels.validity import require_positive_semidefinite
from gpppl.kernels.vecchia import find_vecchia
from gpppl.solvers.base import KernelSolver
from gpppl.solvers.dense import DenseSolver
from gpppl.solvers.grouped import find_grouped_solver
from gpppl.solvers.state_space import StateSpaceSolver, split_terms
from gpppl.solvers.vecchia import split_kernel
from gpppl.solvers.vecchia_latent import LatentSolver
from gpppl.solvers.weights import BasisSolver
from gpppl.utils.memory import require_memory
from gpppl.utils.types import Array

_MIN_STATE_SPACE_POINTS = 300
"""With fewer points than this, loading the compiled recursions costs more than they save."""
_MIN_STATE_SPACE_POINTS_ONCE = 3000


def find_cheapest_solver(
    kernel: Kernel, points: Array, nugget: float = NUGGET, is_noisy: bool = True, once: bool = False
) -> KernelSolver:
    """Return the solver with the lowest cost. `once` means that it will factorize only once."""
    count, width = points.shape
    if is_noisy and (basis := kernel.convert_to_basis(width)):
        return BasisSolver(points, basis.count_functions(width))
    if find_vecchia(kernel) and split_kernel(kernel, width)[0]:
        return LatentSolver(points, kernel, nugget)
    if grouped := find_grouped_solver(kernel, points, nugget, is_noisy):
        return grouped
    if count >= (_MIN_STATE_SPACE_POINTS_ONCE if once else _MIN_STATE_SPACE_POINTS) and width == 1:
        terms = split_terms(kernel)
        if terms and (solver := StateSpaceSolver(points, terms, nugget)).is_cheaper_than_dense:
            return solver
    return DenseSolver(points, nugget)


def choose_solver(
    kernel: Kernel, points: Array, nugget: float = NUGGET, is_noisy: bool = True, once: bool = False
) -> KernelSolver:
    """Return the cheapest solver. Raise if it exceeds the memory, or if the kernel is invalid."""
    solver = find_cheapest_solver(kernel, points, nugget, is_noisy, once)
    require_memory(
        solver.nbytes + 8 * len(points) * solver.feature_count,
        f"A GP on {len(points):,} distinct inputs",
        "Use gpppl.Vecchia, a finite basis from gpppl.approximate, or fewer rows.",
    )
    if solver.has_cubic_cost and not kernel.is_symbolic:
        require_positive_semidefinite(kernel, points)
    return solver
