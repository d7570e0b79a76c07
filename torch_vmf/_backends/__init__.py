"""How formulas and kernels run on each back end. Nothing here knows a distribution."""
