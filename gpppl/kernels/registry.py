"""The built-in kernel classes. A class listed here can be saved, and named on the command line."""

from gpppl.kernels.algebra import Constant, Kernel
from gpppl.kernels.approximations import Harmonics, Hilbert, Inducing, RandomFourier
from gpppl.kernels.bases import Bumps, Fourier, Polynomials
from gpppl.kernels.categorical import Coregion, Indicator
from gpppl.kernels.formulas import ExpQuad, Linear, Matern12, Matern32, Matern52, Periodic, RatQuad
from gpppl.kernels.vecchia import Vecchia

NAMED_KERNELS: dict[str, type[Kernel]] = {
    kernel_class.__name__: kernel_class
    for kernel_class in (
        *(ExpQuad, Matern12, Matern32, Matern52, RatQuad, Periodic, Linear, Constant),
        *(Bumps, Polynomials, Fourier, Hilbert, Harmonics, RandomFourier, Inducing, Vecchia),
        *(Indicator, Coregion),
    )
}
