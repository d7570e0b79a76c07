"""How much two von Mises-Fisher distributions overlap."""

from torch import Tensor

from ._symmetric.overlap import BHATTACHARYYA, EXPECTED_LIKELIHOOD, Overlap
from ._tensors.geometry import expanded
from .von_mises_fisher import VonMisesFisher


def log_expected_likelihood(p: VonMisesFisher, q: VonMisesFisher) -> Tensor:
    r"""The log of the integral of p q over the sphere's area: the mutual likelihood score.

    .. math:: \log \int p\, q = \log \frac{C_d(\kappa_p)\, C_d(\kappa_q)}
        {C_d(\lVert \kappa_p \mu_p + \kappa_q \mu_q \rVert)}

    Here :math:`C_d` is the normalising constant. See
    `Jebara, Kondor and Howard (2004) <https://jmlr.org/papers/v5/jebara04a.html>`_.

    Args:
        p: distributions of any batch shape.
        q: distributions whose batch broadcasts against that of `p`. `p[:, None]` scores all pairs.

    Example:
        >>> faces = VonMisesFisher(torch.eye(2, 3), 10.0)
        >>> log_expected_likelihood(faces[:, None], faces)
        tensor([[-0.2284, -5.7397],
                [-5.7397, -0.2284]])
    """
    return _overlap(p, q, EXPECTED_LIKELIHOOD)


def bhattacharyya_distance(p: VonMisesFisher, q: VonMisesFisher) -> Tensor:
    r"""Minus the log of the integral of sqrt(p q). It is symmetric, and 0 only where p is q.

    .. math:: -\log \int \sqrt{p\, q} = \log
        \frac{C_d(\lVert \kappa_p \mu_p + \kappa_q \mu_q \rVert / 2)}
        {\sqrt{C_d(\kappa_p)\, C_d(\kappa_q)}}

    Here :math:`C_d` is the normalising constant. See
    `Jebara, Kondor and Howard (2004) <https://jmlr.org/papers/v5/jebara04a.html>`_.

    Args:
        p: distributions of any batch shape.
        q: distributions whose batch broadcasts against that of `p`. `p[:, None]` scores all pairs.

    Example:
        >>> faces = VonMisesFisher(torch.eye(2, 3), 10.0)
        >>> bhattacharyya_distance(faces[:, None], faces)
        tensor([[0.0000, 2.5824],
                [2.5824, 0.0000]])
    """
    return _overlap(p, q, BHATTACHARYYA)


def _overlap(p: VonMisesFisher, q: VonMisesFisher, kind: int) -> Tensor:
    for name, law in (("p", p), ("q", q)):
        if not isinstance(law, VonMisesFisher):
            raise ValueError(f"{name} must be a VonMisesFisher, not {type(law).__name__}")
    shape, dtype = p._shape_and_dtype(q)
    return expanded(Overlap.apply(*p._parameters, *q._parameters, kind, dtype), shape)
