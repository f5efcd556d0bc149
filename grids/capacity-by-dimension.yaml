#!/usr/bin/env -S iclsweep run
# Garg et al. (2022), B.3: three model sizes against the dimension of the problem.
name: capacity-by-dimension
cells:
  task: linear_regression
  k: inf
  d: [10, 20, 30, 40, 50]
  size: [tiny, small, standard]
  epochs: 500000
  seed: [0, 1, 2]
evaluate:
  baselines: [least_squares]
  distributions:
    [prior, skewed, subspace, noisy, orthants, orthogonal_query, repeated_query, scale_x=2, scale_w=2]
  n_examples: [d-1, 2d]  # An orthogonal query exists only up to d - 1 examples.
