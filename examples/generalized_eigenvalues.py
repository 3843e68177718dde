"""The lowest modes of a string that is heavier at one end: Kx = λMx, with a preconditioner."""

import quotorch as qt
import geoopt
import scipy.linalg
import torch
from matplotlib.figure import Figure

torch.manual_seed(0)
n = 300
places, eye = torch.linspace(0, 1, n + 2, dtype=torch.float64)[1:-1], torch.eye(n, dtype=torch.float64)
stiffness = (2 * eye - eye[1:].T @ eye[:-1] - eye[:-1].T @ eye[1:]) * (n + 1) ** 2
mass, factor = torch.diag(1 + 20 * places**2), torch.linalg.cholesky(stiffness)

X = geoopt.ManifoldParameter(qt.manifolds.GeneralizedStiefel(mass).random(n, 3, dtype=torch.float64))
result = qt.optim.minimize(
    lambda: (X * (stiffness @ X)).sum(), X, preconditioner=lambda u: torch.cholesky_solve(u, factor)
)
print(result)
values, turn = torch.linalg.eigh(X.detach().T @ stiffness @ X.detach())  # the modes within the span
assert result.converged
assert torch.allclose(values, torch.from_numpy(scipy.linalg.eigvalsh(stiffness, mass)[:3]))

figure = Figure(figsize=(4.5, 3), layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "place on the string", "ylabel": "displacement"})
axes.plot(places, (X.detach() @ turn).numpy(), label=[f"λ = {value:.2f}" for value in values])
axes.legend(frameon=False)
figure.savefig("generalized_eigenvalues.png")
