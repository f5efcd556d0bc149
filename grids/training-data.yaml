#!/usr/bin/env -S iclsweep run
# Garg et al. (2022), B.6 and B.7: risk against the number of distinct prompts and functions.
name: training-data
cells:
  task: linear_regression
  k: inf
  d: 20
  size: standard
  epochs: 500000
variants:
  - {prompts: [1e3, 1e4, 1e5, 1e6, 1e7]}  # These train without a curriculum, as in the paper.
  - {k: [1e2, 1e3, 1e4, 1e5, 1e6, 32e6, inf]}
evaluate:
  baselines: [least_squares, nearest_weight]
  distributions: [train, prior]
  n_examples: [d, 2d]
