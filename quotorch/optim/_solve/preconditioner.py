"""A user's preconditioner, as a checked function of the long vectors that the solvers use."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch.optim._solve.scalars import dot, norm
from quotorch.optim._solve.variables import Space


class Preconditioner:
    def __init__(self, solve: Callable[..., Any], space: Space) -> None:
        self.solve, self.space = solve, space

    def __call__(self, covector: Tensor) -> Tensor:
        variables = self.space.variables
        given = [
            one.as_weight(piece)
            for one, piece in zip(variables, self.space.split(covector.clone()), strict=True)
        ]
        answer = self.solve(*given)
        results = [answer] if isinstance(answer, Tensor | np.ndarray) else answer
        if not isinstance(results, list | tuple) or len(results) != len(variables):
            raise ValueError(
                f"the preconditioner must return a tensor for each of the {len(variables)} parameters that "
                "are trained, and it returned "
                f"{'one' if results is not answer else f'a {type(answer).__name__}'}"
            )
        pieces = []
        for variable, vector, result in zip(variables, given, results, strict=True):
            if not isinstance(result, Tensor | np.ndarray) or result.shape != vector.shape:
                found = (
                    f"the shape {tuple(result.shape)}"
                    if hasattr(result, "shape")
                    else f"a {type(result).__name__}"
                )
                raise ValueError(
                    f"the preconditioner returned {found} for {variable.name}, which needs "
                    f"{tuple(vector.shape)}"
                )
            pieces.append(variable.as_point(torch.as_tensor(result).detach().to(vector.device, copy=True)))
        vector = self.space.join(pieces)
        if 0 < (size := norm(covector)) < math.inf and not 0 < dot(covector / size, vector) < math.inf:
            raise ValueError(
                "the preconditioner is not positive definite: ⟨u, solve(u)⟩ must be finite and above zero. "
                "Shift its matrix until all of its eigenvalues are positive"
            )
        return vector

    def check_symmetry(self) -> None:
        u, v = self.space.noise(seed=3), self.space.noise(seed=4)
        of_u, of_v = self(u), self(v)
        if abs(dot(v, of_u) - dot(u, of_v)) > 0.1 * math.hypot(norm(of_u), norm(of_v)):
            raise ValueError(
                "the preconditioner is not symmetric positive definite: ⟨v, solve(u)⟩ must be ⟨u, solve(v)⟩"
            )
