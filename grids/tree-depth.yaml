#!/usr/bin/env -S iclsweep run
# Garg et al. (2022), A.3: the depth of the greedy tree. Run it with `iclsweep baselines tree-depth`.
name: tree-depth
cells:
  task: decision_tree
evaluate:
  distributions: [prior]
  baselines: [tree, tree_sign]
  n_examples: [100]
search:
  baselines: [tree, tree_sign]
