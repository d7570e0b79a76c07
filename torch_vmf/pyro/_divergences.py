"""HMC's warm-up leaps far from the posterior, at times past what a law can compute."""

from pyro.ops.integrator import register_exception_handler

# Pyro and TorchScript raise errors anew, with other types, so only the words can be recognised.
_REFUSALS = "natural has a singular value of", "the quadrature cannot resolve this density"


def _is_refusal(error: Exception) -> bool:
    return any(words in str(error) for words in _REFUSALS)


# The sampler then counts a divergence, and rejects the step.
register_exception_handler("torch_vmf", _is_refusal, warn_on_overwrite=False)
