#!/usr/bin/env -S iclsweep run
# Garg et al. (2022): the standard model on each function class, with the paper's baselines.
name: function-classes
cells:
  task: [linear_regression, sparse_regression, relu_network, decision_tree]
  k: inf
  d: 20
  size: standard
  epochs: 500000
evaluate:
  distributions: [prior]
