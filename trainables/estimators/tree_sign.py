"""The greedy tree on the signs of the inputs, which determine the task's splits."""

from trainables.estimators.tree import Tree
from trainables.settings import Size


class TreeSign(Tree):
    uses_input_signs = True

    max_depth: Size | None = 4
