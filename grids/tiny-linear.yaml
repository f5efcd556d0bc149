#!/usr/bin/env -S iclsweep run
# Garg et al. (2022), B.1, B.2 and B.5, reduced for a CPU: the tiny model on linear functions, with
# and without the curriculum, under every shift of the prompt.
name: tiny-linear
cells:
  task: linear_regression
  k: inf
  d: 10
  size: tiny
  curriculum: [true, false]
  epochs: 32000
  seed: [0, 1]
evaluate:
  baselines: [least_squares, nearest_neighbors, averaging]
  distributions:
    [prior, skewed, subspace, noisy, orthants, orthogonal_query, repeated_query,
     scale_x=0.3333, scale_x=0.5, scale_x=2, scale_x=3,
     scale_w=0.3333, scale_w=0.5, scale_w=2, scale_w=3,
     scale_query=0.0625, scale_query=0.125, scale_query=0.25, scale_query=0.5,
     scale_query=2, scale_query=4, scale_query=8]
