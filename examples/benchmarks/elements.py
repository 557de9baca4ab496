"""Finite-element systems by scikit-fem, each with about so many unknowns."""

import numpy as np
import skfem
from scipy import sparse
from skfem.helpers import ddot, div, dot, grad
from skfem.models.elasticity import lame_parameters, linear_elasticity


def _square(cells):
    return skfem.MeshTri.init_tensor(*[np.linspace(-1, 1, cells + 1)] * 2)


def stokes(unknowns):
    """A driven cavity by Taylor-Hood elements, and its b. The pressure's mean is free."""
    mesh = _square(round((unknowns / 9) ** 0.5) + 1)
    velocity = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP2()))
    pressure = velocity.with_element(skfem.ElementTriP1())
    A = skfem.BilinearForm(lambda u, v, _: ddot(grad(u), grad(v))).assemble(velocity)
    B = skfem.BilinearForm(lambda u, q, _: -div(u) * q).assemble(velocity, pressure)
    K = sparse.block_array([[A, B.T], [B, None]], format="csr")
    lid, given = velocity.get_dofs(lambda x: x[1] == 1).all("u^1"), np.zeros(K.shape[0])
    given[lid] = 1 - velocity.doflocs[0, lid] ** 4
    return _condensed(K, 0 * given, given, velocity.get_dofs().all())


def convection(unknowns, diffusion=1e-4):
    """A hot wall in a recirculating wind, with streamline upwinding (SUPG); and its b."""
    cells = round(unknowns**0.5) + 1
    basis = skfem.Basis(_square(cells), skfem.ElementTriP1())

    @skfem.BilinearForm
    def form(u, v, w):
        x, y = w.x
        wind = np.array([2 * y * (1 - x * x), -2 * x * (1 - y * y)])
        tau = 1 / np.hypot(2 * np.hypot(*wind) / w.h, 12 * diffusion / w.h**2)
        along = dot(wind, grad(u))
        return diffusion * dot(grad(u), grad(v)) + along * (v + tau * dot(wind, grad(v)))

    given = (basis.doflocs[0] == 1).astype(float)
    return _condensed(form.assemble(basis), 0 * given, given, basis.get_dofs().all())


def elastic_body(unknowns):
    """The stiffness and mass of a steel block that is clamped at one end."""
    cells = round((unknowns / 9) ** (1 / 3))
    edges = (np.linspace(0, length, n * cells + 1) for length, n in ((3, 3), (1, 1), (0.8, 1)))
    basis = skfem.Basis(skfem.MeshHex.init_tensor(*edges), skfem.ElementVector(skfem.ElementHex1()))
    K = linear_elasticity(*lame_parameters(2e11, 0.3)).assemble(basis)
    M = skfem.BilinearForm(lambda u, v, _: 7800 * dot(u, v)).assemble(basis)
    free = basis.complement_dofs(basis.get_dofs(lambda x: x[0] == 0))
    return tuple(sparse.csr_array(each)[free][:, free] for each in (K, M))


def _condensed(A, b, given, fixed):
    A, b = skfem.condense(sparse.csr_matrix(A), b, x=given, D=fixed, expand=False)
    return sparse.csr_array(A), b
