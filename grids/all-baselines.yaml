#!/usr/bin/env -S iclsweep baselines
# Garg et al. (2022), A.3 and B.7: every baseline on every function class, with no model.
name: all-baselines
cells:
  task: [linear_regression, sparse_regression, relu_network, decision_tree]
  k: inf
  d: 20
variants:
  - {}
  - {task: linear_regression, k: 10000}
evaluate:
  distributions: [prior]
  n_examples: [5, 10, 20, 40, 100]
  baselines:
    [least_squares, averaging, nearest_neighbors, nearest_weight, lasso, tree, tree_sign, xgboost,
     xgboost_sign, relu_net]
