"""The disk cache of the state-space loops."""

import numpy as np
from numba.core import config

import gpppl as gp
from gpppl.solvers.kalman import compile_recursions
from gpppl.solvers.state_space import KalmanFilter, StateSpaceSolver, split_terms

POINTS = np.linspace(0, 5, 8)[:, None]


def test_loops_have_distinct_cache_indexes():
    """Numba assigns entries of an index without a lock, so processes must not share one."""
    loops = [loop for order in range(4) for loop in compile_recursions(order)]
    assert len({loop._cache._cache_file._index_path for loop in loops}) == len(loops)


def test_array_layout_adds_no_entry_to_a_cache_index():
    kernel = gp.Matern32(ls=1)
    chain = StateSpaceSolver(POINTS, split_terms(kernel)).build_operator(kernel).chain
    for noise in np.ones(8), np.ones(16)[::2], np.broadcast_to(1.0, 8):
        KalmanFilter(chain, noise).whiten_once(POINTS.T)
    assert len(compile_recursions(2).factorize_chain.signatures) == 1


def test_loops_run_without_a_writable_cache_directory(monkeypatch, tmp_path):
    # No user can create a directory below a regular file.
    (tmp_path / "file").touch()
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    forward = compile_recursions.__wrapped__(1).sweep_forward
    assert forward.stats.cache_path is None

    chain = np.zeros(2), np.ones((1, 1)), np.array([1]), np.array([0]), np.zeros(1)
    vectors = np.array([[1.0, 2.0]])
    forward(chain, np.ones((2, 1)), np.full((2, 1), 0.5), np.ones(2), vectors, False)
    np.testing.assert_allclose(vectors[0], np.array([[1, 0], [0.5, 1]]) @ [1, 2])
