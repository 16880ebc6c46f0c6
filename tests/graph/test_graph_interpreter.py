"""The NumPy interpreter of PyTensor graphs, against `pytensor.function`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytensor.xtensor as px
import pytest
import scipy.sparse
import scipy.stats
from pytensor.compile.builders import OpFromGraph

from gpppl.graph.interpreter import BatchedGraphFunction, GraphFunction, evaluate_graph
from gpppl.utils.errors import UnsupportedModelError

VECTOR = pt.dvector("vector", shape=(4,))
SCALAR = pt.dscalar("scalar")
RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(4, 4))
VECTORS = np.array([RNG.normal(size=4), [-30.0, -1e-9, 0.0, 30.0], RNG.normal(size=4)])
SCALARS = np.array([0.7, -0.2, 1.5])
INT8 = pt.as_tensor(np.array([1, 2, 100, 127], dtype="int8"))


def build_covariance(x, a):
    return pt.exp(-((x[:, None] - x) ** 2)) + (1 + a**2) * pt.eye(4)


def apply_subgraph(x, a):
    inner = pt.dvector()
    first, second = OpFromGraph([inner], [pt.tanh(inner), inner.sum()])(a * x)
    return first + second


EXPRESSIONS = {
    "variadic arithmetic": lambda x, a: pt.add(x, a, 1) * pt.mul(x, a, 2) / (3 + a) - x**2,
    "links": lambda x, a: pt.stack([pt.sigmoid(x), pt.softplus(x), pt.log1mexp(-abs(x) - a**2)]),
    "special functions": lambda x, a: pt.gammaln(abs(x) + 1) + pt.erfc(x) + pt.i0(a),
    "narrow integers": lambda x, a: pt.log(INT8.astype("float64")) + INT8 * x + (INT8 + INT8),
    "booleans": lambda x, a: (x > 0) * a + ((x > a) | (x < -1)),
    "casts": lambda x, a: x.astype("int64") // 2 + x.astype("float32"),
    "switch and clip": lambda x, a: pt.switch(x > a, 1, pt.clip(x, -1, a + 1)),
    "reductions": lambda x, a: x.sum() + x.max() + x.prod() + pt.cumsum(x) + pt.all(x > a),
    "logsumexp": lambda x, a: pt.logsumexp(x[:, None] * MATRIX + a, axis=1),
    "softmax": lambda x, a: pt.special.softmax(x[:, None] * MATRIX + a, axis=-1),
    "indexing": lambda x, a: x[[3, 0, 0, 1]] + x[::-1] + x[np.arange(4) == 2] + x[1] * a,
    "index updates": lambda x, a: x[[0, 2]].set(a)[[1, 1]].inc(x[:2]),
    "shapes": lambda x, a: pt.concatenate([x.reshape((2, 2)).T.ravel(), pt.full(x.shape, a)]),
    "products": lambda x, a: MATRIX @ x + x @ MATRIX + x @ x + pt.outer(x, x)[0] * a,
    "einsum": lambda x, a: pt.einsum("ij,j->i", MATRIX, x) * a,
    "Cholesky": lambda x, a: pt.linalg.cholesky(build_covariance(x, a)) @ x,
    "solve": lambda x, a: pt.linalg.solve(build_covariance(x, a), x),
    "two outputs": lambda x, a: pt.linalg.eigh(build_covariance(x, a))[0],
    "subgraph": apply_subgraph,
    "ifelse": lambda x, a: pytensor.ifelse(a > 0, x, -2 * x),
    "sparse": lambda x, a: pytensor.sparse.dot(scipy.sparse.csr_matrix(np.triu(MATRIX)), a * x),
    "named dimensions": lambda x, a: (
        (px.as_xtensor(x, dims=("i",)) * px.as_xtensor(a * x, dims=("j",))).sum("i").values
    ),
    "gradient": lambda x, a: pytensor.grad(pt.logsumexp(a * pt.tanh(MATRIX @ x)[[0, 0, 2]]), x),
    "constant": lambda x, a: pt.exp(pt.as_tensor(MATRIX)),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_interpreter_matches_pytensor_function(name):
    output = EXPRESSIONS[name](VECTOR, SCALAR)
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        mode = pytensor.compile.Mode("py", "fast_compile" if name == "named dimensions" else None)
        reference = pytensor.function([VECTOR, SCALAR], output, mode=mode, on_unused_input="ignore")
        expected = np.array([reference(x, a) for x, a in zip(VECTORS, SCALARS, strict=True)])
    function = GraphFunction([VECTOR, SCALAR], [output])
    single = np.array([function(x, a)[0] for x, a in zip(VECTORS, SCALARS, strict=True)])
    (batched,) = BatchedGraphFunction([VECTOR, SCALAR], [output])(len(SCALARS), VECTORS, SCALARS)
    for actual in (single, batched):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12, strict=True)


def test_known_output_of_a_node_is_not_overwritten():
    eigenvalues, eigenvectors = pt.linalg.eigh(SCALAR * pt.eye(2))
    function = GraphFunction(
        [SCALAR], [eigenvalues + eigenvectors[0]], {eigenvectors: np.ones((2, 2))}
    )
    np.testing.assert_allclose(function(3.0)[0], [4.0, 4.0])


def test_batched_function_is_thread_safe():
    function = BatchedGraphFunction([VECTOR], [pt.zeros(4)[[0, 2]].set(VECTOR[:2])])
    batches = np.random.default_rng(0).normal(size=(4, 3000, 4))
    with ThreadPoolExecutor(4) as pool:
        results = np.array(list(pool.map(lambda x: function(len(x), x)[0], batches)))
    np.testing.assert_array_equal(results[..., [0, 2]], batches[..., :2])


def test_symbolic_random_variable_is_drawn_from_rng():
    mixture = pm.NormalMixture.dist([0.25, 0.75], pt.stack([-SCALAR, SCALAR]), 1.0)
    function = GraphFunction([SCALAR], [mixture], rng=np.random.default_rng(0))
    draws = [function(2.0)[0] for _ in range(1000)]
    normal = scipy.stats.norm
    result = scipy.stats.kstest(
        draws, lambda x: 0.25 * normal.cdf(x + 2) + 0.75 * normal.cdf(x - 2)
    )
    assert result.pvalue > 1e-3


def test_random_variable_without_rng_is_unsupported():
    with pytest.raises(UnsupportedModelError, match="draws from"):
        evaluate_graph(pm.Normal.dist() + 1)
