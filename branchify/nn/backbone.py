"""What `transform` makes of a network that ends in features."""

from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from branchify._utils.pickling import stored
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble


@stored
class Backbone(Ensemble):
    """It gives the source's embeddings or maps, in their shapes: each is the mean of the branches'.

    It has the source's plain attributes too, such as `feature_info`, `num_features` and `out_channels`.
    """

    noun = "a backbone"
    gives_features = True

    @cached_property
    def num_features(self) -> NoReturn:
        raise AttributeError  # the source's own is an attribute, and it had none

    @cached_property
    def head_hidden_size(self) -> NoReturn:
        raise AttributeError

    def each_branch(self, x: Tensor) -> list[Any]:
        features = self.trunk(x)
        return [branch(features) for branch in self.branches]

    def _finish(self, outputs: list[Any], batch: int, members: bool) -> Any:
        if members:
            return super()._finish(outputs, batch, members)
        return self._as_returned(pytree.tree_map(_mean, *outputs))

    def forward_features(self, x: Tensor) -> NoReturn:
        raise _no_head("forward_features")

    def forward_head(self, x: Tensor, pre_logits: bool = False, *, members: bool = False) -> NoReturn:
        raise _no_head("forward_head")

    def reset_classifier(self, num_classes: int, global_pool: Any = None) -> NoReturn:
        raise _no_head("reset_classifier")


def _mean(first: Any, *others: Any) -> Any:
    """A map from the trunk is the same tensor in every branch, and is handed on as it is."""
    is_shared = not isinstance(first, Tensor) or all(other is first for other in others)
    return first if is_shared else torch.stack([first, *others]).mean(0)


def _no_head(method: str) -> BranchifyError:
    return BranchifyError(
        f"A backbone has no classifier, and so no {method}. Call it, and put your own head after it. For "
        "maps in place of an embedding, build the source with global_pool='' or features_only=True."
    )
