"""The loss, optimiser and augmentation that a user gives as code."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class UserFunctions(NamedTuple):
    """The user's loss, optimiser and augmentation. Each is None where the run uses a built-in one."""

    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    optimizer: Callable[..., Any] | None = None
    augment: Callable[..., Any] | None = None

    @property
    def given(self) -> dict[str, Callable[..., Any]]:
        return {name: function for name, function in self._asdict().items() if function is not None}

    def to(self, device: torch.device) -> "UserFunctions":
        """A module, such as a loss with class weights, is copied to the device."""
        modules = {name: each for name, each in self.given.items() if isinstance(each, nn.Module)}
        return self._replace(**{name: copy.deepcopy(each).to(device) for name, each in modules.items()})


BUILT_IN = UserFunctions()
