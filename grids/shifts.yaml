#!/usr/bin/env -S iclsweep run
# Garg et al. (2022), B.1 and B.2: one model of linear functions, under every shift of the prompt.
name: shifts
cells:
  task: linear_regression
  k: inf
  d: 20
  size: standard
  epochs: 500000
evaluate:
  baselines: [least_squares, nearest_neighbors, averaging]
  distributions:
    [prior, skewed, subspace, noisy, orthants, orthogonal_query, repeated_query,
     scale_x=0.3333, scale_x=0.5, scale_x=2, scale_x=3,
     scale_w=0.3333, scale_w=0.5, scale_w=2, scale_w=3,
     scale_query=0.0625, scale_query=0.125, scale_query=0.25, scale_query=0.5,
     scale_query=2, scale_query=4, scale_query=8]
