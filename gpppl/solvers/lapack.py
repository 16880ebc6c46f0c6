"""SciPy's LAPACK for lower triangles, called so that other threads can run meanwhile.

`scipy.linalg.lapack` holds the GIL, which would serialize parallel chains. The cubic
routines go through SciPy's Cython entry points instead. Matrices are in Fortran order, and
vectors lie along the last axis.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import blas, cython_blas, cython_lapack

from gpppl.utils.types import Array

_ZERO = np.zeros(1)
_ONE = np.ones(1)
_MINUS_ONE = -_ONE
_MAX_UNSPLIT_SIZE = 96


@cache
def _load_routine(name: str) -> Callable[..., None]:
    module = cython_blas if name in cython_blas.__pyx_capi__ else cython_lapack
    capsule = module.__pyx_capi__[name]
    api = ctypes.pythonapi
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    signature = get_name(capsule)
    if b" int *" not in signature:
        raise RuntimeError(f"This SciPy's {name} has an unknown signature: {signature.decode()}")
    arguments = [ctypes.c_void_p] * (signature.count(b",") + 1)
    return ctypes.CFUNCTYPE(None, *arguments)(get_pointer(capsule, signature))


def _make_int_pointer(value: int) -> object:
    return ctypes.byref(ctypes.c_int(value))


def _get_address(matrix: Array) -> int:
    assert matrix.flags.f_contiguous and matrix.dtype == np.float64
    return matrix.ctypes.data


def factorize_in_place(matrix: Array) -> Array:
    """Overwrite the lower triangle with its Cholesky factor."""
    size = _make_int_pointer(len(matrix))
    info = ctypes.c_int()
    _load_routine("dpotrf")(b"L", size, _get_address(matrix), size, ctypes.byref(info))
    # OpenBLAS lets NaN through; it then reaches the last pivot.
    if info.value or not np.isfinite(matrix[-1, -1]):
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    return matrix


def invert_triangular(lower: Array) -> Array:
    """L⁻¹, with zeros above the diagonal."""
    inverse = lower.copy(order="F")
    size = _make_int_pointer(len(lower))
    if len(lower) > 1:
        _load_routine("dlaset")(
            b"U",
            *[_make_int_pointer(len(lower) - 1)] * 2,
            *[_get_address(_ZERO)] * 2,
            _get_address(inverse[:, 1:]),
            size,
        )
    _invert_block(inverse, 0, len(lower))
    return inverse


def _invert_block(lower: Array, start: int, stop: int) -> None:
    """Invert a diagonal block in place, by halves. That is 1.6 times as fast as OpenBLAS's way."""
    stride = _make_int_pointer(len(lower))
    base_address = _get_address(lower)

    def get_entry_address(row: int, column: int) -> int:
        return base_address + lower.itemsize * (row + column * len(lower))

    if stop - start <= _MAX_UNSPLIT_SIZE:
        size = _make_int_pointer(stop - start)
        address = get_entry_address(start, start)
        _load_routine("dtrtri")(b"L", b"N", size, address, stride, _make_int_pointer(0))
        return
    middle = start + (stop - start) // 16 * 8
    _invert_block(lower, start, middle)
    _invert_block(lower, middle, stop)
    shape = _make_int_pointer(stop - middle), _make_int_pointer(middle - start)
    for side, scale, corner in ((b"R", _MINUS_ONE, start), (b"L", _ONE, middle)):
        factor = _get_address(scale), get_entry_address(corner, corner), stride
        product = get_entry_address(middle, start), stride
        _load_routine("dtrmm")(side, b"L", b"N", b"N", *shape, *factor, *product)


def compute_triangular_gram(lower: Array) -> Array:
    """LᵀL, in the lower triangle of a new array. For L⁻¹ this is (LLᵀ)⁻¹."""
    gram = lower.copy(order="F")
    size = _make_int_pointer(len(lower))
    _load_routine("dlauum")(b"L", size, _get_address(gram), size, _make_int_pointer(0))
    return gram


def invert_factorized(lower: Array) -> Array:
    """(LLᵀ)⁻¹, in the lower triangle of a new array."""
    return compute_triangular_gram(invert_triangular(lower))


def update_symmetric(matrix: Array, scale: float, rows: Array, row_scale: float) -> Array:
    """Overwrite the lower triangle of `matrix` with scale · matrix + row_scale · rowsᵀ rows."""
    return blas.dsyrk(row_scale, rows.T, scale, matrix, lower=1, overwrite_c=1)


def mirror_lower_triangle(matrix: Array) -> Array:
    """The symmetric matrix that has the lower triangle of `matrix`."""
    return np.where(np.tri(len(matrix), dtype=bool).T, matrix.T, matrix)


def compute_congruence(lower: Array, symmetric: Array) -> Array:
    """LᵀAL, in the lower triangle of a new array, at half the cost of two products."""
    result = np.array(symmetric.T, order="F")
    size = _make_int_pointer(len(lower))
    _load_routine("dsygst")(
        _make_int_pointer(3),
        b"L",
        size,
        _get_address(result),
        size,
        _get_address(lower),
        size,
        _make_int_pointer(0),
    )
    return result


def solve_triangular(lower: Array, vectors: Array, transpose: bool = False) -> Array:
    """L⁻¹v, or L⁻ᵀv, for each vector v."""
    if vectors.ndim == 1:
        return blas.dtrsv(lower, vectors, lower=1, trans=transpose)
    return _apply_to_rows("dtrsm", lower, vectors, transpose)


def multiply_triangular(lower: Array, vectors: Array, transpose: bool = False) -> Array:
    """Lv, or Lᵀv, for each vector v."""
    if vectors.ndim == 1:
        return blas.dtrmv(lower, vectors, lower=1, trans=transpose)
    return _apply_to_rows("dtrmm", lower, vectors, transpose)


def _apply_to_rows(name: str, lower: Array, vectors: Array, transpose: bool) -> Array:
    result = np.array(vectors, dtype=float, order="C")
    assert result.shape[1:] == (len(lower),)
    size = _make_int_pointer(len(lower))
    count = _make_int_pointer(len(result))
    flags = b"L", b"L", b"T" if transpose else b"N", b"N"
    _load_routine(name)(
        *flags,
        size,
        count,
        _get_address(_ONE),
        _get_address(lower),
        size,
        _get_address(result.T),
        size,
    )
    return result
