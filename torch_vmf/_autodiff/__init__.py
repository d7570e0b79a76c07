"""The ops with their derivatives. Each order of derivative is right, or raises."""

from .draw import draw, place
from .normalizer import Normalizer, Term
from .versine import versine

__all__ = ["Normalizer", "Term", "draw", "place", "versine"]
