"""Positive semi-definite kernel models."""

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_parameter, check_axes, own_parameters

_ROUNDING = 8  # times size times epsilon, relative to the largest eigenvalue


class PSDModel:
    """f(x) = k(x)^T matrix k(x), with k(x)[i] = exp(-|(x - anchors[i]) / lengthscale|^2 / 2).

    Args:
        matrix: (anchor, anchor), symmetric or Hermitian, and positive semi-definite to rounding.
        anchors: (anchor, variable).
        lengthscale: one positive number, or one for each variable.
    """

    def __init__(
        self, matrix: ArrayLike, anchors: ArrayLike, *, lengthscale: ArrayLike = 1.0
    ) -> None:
        names = ["The matrix", "anchors", "lengthscale"]
        matrix, anchors = as_parameter(matrix, names[0]), as_parameter(anchors, names[1])
        widths = as_parameter(lengthscale, names[2])
        if anchors.is_complex() or widths.is_complex():
            raise TypeError("anchors and lengthscale must be real. Only the matrix may be complex.")
        if isinstance(lengthscale, int | float):
            widths = widths.to(torch.promote_types(matrix.dtype.to_real(), anchors.dtype))
        epsilon = torch.finfo(matrix.dtype).eps  # of the matrix as given, before promotion
        self.matrix, *rest = own_parameters([matrix, anchors, widths], names)
        self.anchors, self.lengthscale = (tensor.real.contiguous() for tensor in rest)
        check_axes(self.anchors, "anchors", "anchor", "variable")
        count, num_variables = self.anchors.shape
        if self.matrix.shape != (count, count):
            raise ValueError(
                f"The matrix has shape {tuple(self.matrix.shape)}, but there are {count} anchors. "
                f"Give it the shape ({count}, {count}), with anchors as (anchor, variable)."
            )
        if (
            self.lengthscale.shape not in ((), (1,), (num_variables,))
            or (self.lengthscale <= 0).any()
        ):
            raise ValueError(
                f"lengthscale is {self.lengthscale.tolist()}. "
                f"Give one positive number, or one for each of the {num_variables} variables."
            )
        _check_psd(self.matrix, epsilon)
        if torch.finfo(self.dtype).eps < epsilon:  # what was rounding is no longer, so remove it
            values, vectors = torch.linalg.eigh(self.matrix / 2 + self.matrix.mH / 2)
            self.matrix = (vectors * values.clamp(min=0)) @ vectors.mH

    @property
    def dtype(self) -> torch.dtype:
        """That of the matrix. Anchors and lengthscale have its real counterpart."""
        return self.matrix.dtype

    def __repr__(self) -> str:
        count, num_variables = self.anchors.shape
        return f"PSDModel(anchors={count}, variables={num_variables}, dtype={self.dtype})"


def _check_psd(matrix: Tensor, epsilon: float) -> None:
    wide = matrix.to(torch.promote_types(matrix.dtype, torch.float64))
    # An inverse is symmetric to only some of its digits, and the function ignores the rest.
    asymmetry = (wide - wide.mH).abs()
    if asymmetry.max() > epsilon**0.5 * wide.abs().max():
        i, j = divmod(int(asymmetry.argmax()), len(wide))
        raise ValueError(
            f"The matrix is not symmetric: entries ({i}, {j}) and ({j}, {i}) differ by "
            f"{asymmetry[i, j].item():g}. Pass (A + A^H) / 2, which gives the same real part "
            "of k^T A k."
        )
    wide, rounding = wide / 2 + wide.mH / 2, _ROUNDING * len(wide) * epsilon
    shift = (rounding * wide.diagonal().abs().max()).expand(len(wide))
    if not torch.linalg.cholesky_ex(wide + shift.diag()).info:  # much faster than eigenvalues
        return
    eigenvalues = torch.linalg.eigvalsh(wide)
    if eigenvalues[0] < -rounding * eigenvalues.abs().max():
        raise ValueError(
            f"The matrix is not positive semi-definite: it has the eigenvalue "
            f"{eigenvalues[0].item():.6g}. Build it as B^H B, or set its negative eigenvalues to 0."
        )
