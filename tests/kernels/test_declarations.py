"""What kernel classes declare to the other packages."""

import json

import numpy as np
import pytest

import gpppl as gp
from gpppl.kernels.registry import NAMED_KERNELS
from gpppl.kernels.saved_form import KERNEL_TYPES, NoSavedFormError, decode_kernel, encode_kernel
from gpppl.solvers.state_space import split_terms

X = np.linspace(0, 3, 7)
EXAMPLES = [
    gp.ExpQuad(ls=1),
    gp.Matern12(ls=1),
    gp.Matern32(ls=1, active_dims=0),
    gp.Matern52(ls=[1]),
    gp.RatQuad(ls=1, alpha=2),
    gp.Periodic(period=2, ls=1),
    gp.Linear(c=1),
    gp.Constant(c=2),
    gp.Bumps(X, 1),
    gp.Polynomials(2, c=0, ls=1),
    gp.Fourier(2, period=2),
    gp.Hilbert(gp.ExpQuad(ls=1), X, 5),
    gp.Harmonics(gp.Periodic(period=2, ls=1), 3),
    gp.RandomFourier(gp.Matern32(ls=1), X, 6),
    gp.Inducing(gp.Matern52(ls=1), X[::2], reference=gp.Matern52(ls=2)),
    gp.Vecchia(gp.Matern32(ls=1), X, neighbors=3),
    gp.Indicator(),
    gp.Coregion(W=X[:, None], kappa=1),
]


def test_registry_lists_each_example_with_distinct_saved_key():
    assert [type(kernel) for kernel in EXAMPLES] == list(NAMED_KERNELS.values())
    assert set(NAMED_KERNELS.values()) < set(KERNEL_TYPES.values())


@pytest.mark.parametrize("kernel", EXAMPLES, ids=repr)
def test_saved_form_restores_covariance(kernel):
    combination = 2 * kernel + 1
    restored = decode_kernel(json.loads(json.dumps(encode_kernel(combination))))
    np.testing.assert_array_equal(restored(X), combination(X))


@pytest.mark.parametrize("kernel", EXAMPLES, ids=repr)
def test_builtin_leaf_declares_role_of_each_parameter(kernel):
    (leaf,) = kernel.iterate_leaves()
    assert set(leaf.parameter_roles) == set(type(leaf).parameter_names)


def test_subclass_inherits_neither_saved_key_nor_state_space_order():
    class SquaredMatern(gp.Matern32):
        def evaluate_pairs(self, pairs):
            return super().evaluate_pairs(pairs) ** 2

    assert split_terms(SquaredMatern(ls=1)) is None
    with pytest.raises(NoSavedFormError, match="SquaredMatern"):
        encode_kernel(SquaredMatern(ls=1))


def test_custom_accepts_parameter_names_of_builtin_kernels():
    names = {name for kernel in EXAMPLES for name in kernel.parameter_names}
    kernel = gp.Custom(lambda a, b, **_: a @ b.T, **dict.fromkeys(names, 1.0))
    np.testing.assert_allclose(kernel(X), np.outer(X, X))
