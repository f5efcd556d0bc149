#!/usr/bin/env -S iclsweep run
# Garg et al. (2022), B.4: the variation of the error curves across seeds.
name: seeds
cells:
  task: linear_regression
  k: inf
  d: [10, 20, 30, 40, 50]
  size: standard
  epochs: 500000
  seed: [0, 1, 2]
evaluate:
  baselines: [least_squares]
  distributions:
    [prior, skewed, subspace, noisy, orthants, orthogonal_query, repeated_query, scale_x=2, scale_w=2]
