"""The ops with their derivatives. Each order of derivative is right, or raises."""

from .draw import draw, place
from .gamma import draw_log_gamma
from .limits import differentiable_once, is_free_to_read, limit_derivatives
from .normalizer import Normalizer, Term
from .rule import is_differentiated
from .versine import versine

__all__ = [
    "Normalizer",
    "Term",
    "differentiable_once",
    "draw",
    "draw_log_gamma",
    "is_differentiated",
    "is_free_to_read",
    "limit_derivatives",
    "place",
    "versine",
]
