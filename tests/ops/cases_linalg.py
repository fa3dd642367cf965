"""Products and linear algebra."""

import numpy as np

from tests.ops.table import FLAG, Case, an_axis_or_none, each, one_of
from tinygrad_lite.ops.products import affine

EINSUMS = {
    "ij,jk->ik": "nk km",
    "ij,jk": "nk km",
    "ba": "nm",
    "aB": "nm",
    "ii": "nn",
    "ii->i": "nn",
    "iji->j": "nmn",
    "iii->i": "nnn",
    "ij->": "nm",
    "i,j": "n m",
    ",i->i": " n",
    "ij,ij->ij": "nm 1m",
    "ij,kl->ik": "nm k2",
    "...ij,...jk": "*nk *k2",
    "i...i->...": "n*n",
    "i..., ... -> ...i": "n* *",
    "bij,bjk->kbi": "b2k bkn",
    "ij,jk,kl,l->i": "nm mk k2 2",
    "i,ij,i->j": "n nm n",
}
MATRIX_NORMS = one_of("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
VECTOR_NORMS = one_of(2, 1, 0, 3, 0.5, -1, np.inf, -np.inf)


def separated(a, *others):
    """Matrices of full rank, with singular values and eigenvalues far apart."""
    m, n = a.shape[-2:]
    return a / 4 + np.eye(m, n) * 5 * np.arange(1, n + 1), *others


def factorization(name, shapes, function=None, **options):
    return Case(name, shapes, function, prepare=separated, **options)


def in_torch(name):
    def function(torch, *inputs, **options):
        result = getattr(torch.linalg, name)(*inputs, **options)
        return tuple(result) if isinstance(result, tuple) else result

    return function


def symmetric(a):
    return a + a.swapaxes(-1, -2)


def squares(results):
    """Vectors are known only up to their sign."""
    return [result * result for result in results]


def full_svd(xp, a):
    u, s, vh = xp.linalg.svd(a)
    k = s.shape[-1]
    extra_u, extra_vh = u[..., k:], vh[..., k:, :]
    return s, (u[..., :k] * (s * s)[..., None, :]) @ vh[..., :k, :], extra_u @ extra_u.mT, extra_vh.mT @ extra_vh


def complete_qr(xp, a):
    q, r = xp.linalg.qr(a, "complete")
    k = min(a.shape[-2:])
    return q[..., :k], r, q[..., k:] @ q[..., k:].mT


CASES = [
    Case("affine", "*n mn m", lambda xp, x, w, b: affine(x, w, b), reference=lambda x, w, b: x @ w.T + b, torch=False),
    Case("matmul in a loop", "16 66", lambda xp, x, w: x @ w @ w + x @ w),
    *[Case(f"a @ b {shapes}", shapes, lambda xp, a, b: a @ b) for shapes in ("*nk *km", "k *km", "*nk k", "k k")],
    *each("matmul linalg.matmul", "*nk km"),
    *[Case(f"dot {shapes}", shapes) for shapes in ("k k", "*k k", "nk km", " *")],
    Case("dot of a stack", "nk 2km", torch=lambda torch, a, b: torch.tensordot(a, b, ([1], [1]))),
    Case("dot as a method", "nk k", lambda xp, a, b: a.dot(b)),
    *[Case(f"inner {shapes}", shapes) for shapes in ("*k nk", "* ")],
    Case("vdot", "nm mn"),
    Case("outer", "* n", torch=lambda torch, a, b: torch.outer(a.ravel(), b)),
    Case("linalg.outer", "n m", torch=lambda torch, a, b: torch.outer(a, b)),
    *each("vecdot linalg.vecdot", "*n *n", torch=lambda torch, a, b: torch.linalg.vecdot(a, b)),
    *each("matvec", "*nk *k"),
    *each("vecmat", "*k *kn"),
    Case("kron", "* nm"),
    Case("cross", "*3 *3", torch=lambda torch, a, b: torch.linalg.cross(*torch.broadcast_tensors(a, b))),
    Case("cross along other axes", "3n n3", axisa=0, axisc=one_of(0, 1), torch=False),
    Case("linalg.cross", "3n 3n", axis=0, torch=lambda torch, a, b, axis: torch.linalg.cross(a, b, dim=axis)),
    Case("tensordot", "nkk kkm", axes=one_of(2, 1, ([2, 1], [0, 1]), (1, -2))),
    Case("linalg.tensordot", "n m", axes=0),
    *[
        Case(f"einsum {subscripts}", shapes, lambda xp, *inputs, text=subscripts: xp.einsum(text, *inputs))
        for subscripts, shapes in EINSUMS.items()
    ],
    Case("einsum interleaved", "*nk k2", lambda xp, a, b: xp.einsum(a, [..., 5, 1], b, [1, 0], optimize=True)),
    Case("einsum interleaved with an output", "nk k", lambda xp, a, b: xp.einsum(a, [0, 1], b, [1], [1, 0])),
    *[
        Case(f"multi_dot {shapes}", shapes, lambda xp, *inputs: xp.linalg.multi_dot(inputs))
        for shapes in ("nk km", "n nk km m2", "2n nk k", "n nk k")
    ],
    Case("linalg.norm", keepdims=FLAG, ties=False),
    Case("linalg.norm of vectors", "N", ord=VECTOR_NORMS, axis=an_axis_or_none, keepdims=FLAG, ties=False),
    factorization(
        "linalg.norm of matrices", "2NM", ord=MATRIX_NORMS, axis=one_of((1, 2), (-1, 1)), keepdims=FLAG, ties=False
    ),
    Case(
        "linalg.vector_norm",
        "#NM",
        ord=VECTOR_NORMS,
        axis=one_of(None, -1, (0, -1)),
        keepdims=FLAG,
        ties=False,
        torch=in_torch("vector_norm"),
    ),
    factorization(
        "linalg.matrix_norm", "#NM", ord=MATRIX_NORMS, keepdims=FLAG, ties=False, torch=in_torch("matrix_norm")
    ),
    factorization("linalg.cond", "NN", p=one_of(None, -2, 1, "fro", np.inf), ties=False, torch=False),
    factorization("linalg.solve", "*nn *nk", torch=False),
    factorization("linalg.solve for matrices", "NN NK"),
    factorization("linalg.solve for a vector", "*nn n"),
    *[factorization(f"linalg.{name}", "*nn", torch=in_torch(name)) for name in ("inv", "slogdet")],
    Case("linalg.det", "*nn", ties=False),
    Case("linalg.det of singular matrices", "bnn", domain=(-0.125, 0.125), integers=False),
    factorization(
        "linalg.matrix_power", "bnn", lambda xp, a, n: xp.linalg.matrix_power(a / 8, n), n=one_of(3, -2, 0, 1, 6)
    ),
    factorization("linalg.pinv", "bNM"),
    factorization("linalg.pinv of one triangle", "NN", hermitian=True, torch=False),
    Case("pinv of rank one", "3 2", lambda xp, u, v: xp.linalg.pinv(xp.outer(u, v), 1e-5), domain=(1, 3)),
    factorization("linalg.matrix_rank", "#NM", tol=one_of(None, 7.5)),
    *[factorization(f"linalg.lstsq {shapes}", shapes, torch=False) for shapes in ("NM N", "NM NK")],
    factorization("lstsq solution", "NM NK", lambda xp, a, b: xp.linalg.lstsq(a, b)[0]),
    factorization("linalg.cholesky", "*nn", upper=FLAG, torch=False),
    factorization("cholesky of a symmetric matrix", "bnn", lambda xp, a: xp.linalg.cholesky(symmetric(a))),
    factorization(
        "eigh", "*nn", lambda xp, a, UPLO: squares(xp.linalg.eigh(a, UPLO)), UPLO=one_of("L", "U"), torch=False
    ),
    factorization("eigh of a symmetric matrix", "bNN", lambda xp, a: squares(xp.linalg.eigh(symmetric(a)))),
    factorization("linalg.eigvalsh", "*nn", UPLO=one_of("L", "U"), torch=False),
    factorization("svd", "bnm", lambda xp, a: squares(xp.linalg.svd(a, full_matrices=False))),
    *[factorization(f"svd in full {shapes}", shapes, full_svd, torch=False) for shapes in ("bN3", "b3N")],
    factorization("linalg.svd", "*nm", compute_uv=False),
    factorization("linalg.svdvals", "*nm", torch=in_torch("svdvals")),
    factorization("linalg.qr", "bnm", mode=one_of("reduced", "r"), ties=False, torch=False),
    factorization("linalg.qr reduced", "bNM", ties=False, torch=in_torch("qr")),
    factorization("qr complete", "b3N", complete_qr, ties=False, torch=False),
    factorization("tensorinv", "44", lambda xp, a: xp.linalg.tensorinv(a.reshape(4, 2, 2), 1)),
    factorization("tensorsolve", "44 4", lambda xp, a, b: xp.linalg.tensorsolve(a.reshape(4, 2, 2), b)),
]
