"""What each operation does to channels. Importing a rule's file registers it."""

from branchify.rewrite.analyse.rules import functional, guards, layers, pointwise, shapes
from branchify.rewrite.analyse.rules.registry import find_rule, is_leaf

__all__ = ["find_rule", "functional", "guards", "is_leaf", "layers", "pointwise", "shapes"]
