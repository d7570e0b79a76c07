"""Mixtures of von Mises-Fisher laws, and their fit by EM."""

from .distribution import VonMisesFisherMixture
from .search import Convergence

__all__ = ["Convergence", "VonMisesFisherMixture"]
