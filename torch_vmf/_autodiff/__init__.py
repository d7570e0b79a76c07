"""The ops with their derivatives. Each order of derivative is right, or raises."""

from .divergence import vmf_divergence
from .draw import draw, draw_uniform, new_seed, place
from .gamma import draw_log_gamma_ratio
from .limits import differentiable_once, is_free_to_read, limit_derivatives
from .normalizer import Normalizer, Term
from .rule import Rule, Underivable, is_differentiated
from .versine import versine

__all__ = [
    "Normalizer",
    "Rule",
    "Term",
    "Underivable",
    "differentiable_once",
    "draw",
    "draw_log_gamma_ratio",
    "draw_uniform",
    "is_differentiated",
    "is_free_to_read",
    "limit_derivatives",
    "new_seed",
    "place",
    "versine",
    "vmf_divergence",
]
