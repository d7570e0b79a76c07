"""Each op's `autograd.Function` by name, since Dynamo can pass a name but not a class."""

from torch.autograd import Function

FUNCTIONS: dict[str, type[Function]] = {}
