#!/usr/bin/env -S iclsweep run
# Garg et al. (2022), B.5: with and without the curriculum. The loss curves are in `losses/`.
name: curriculum
cells:
  task: linear_regression
  k: inf
  d: [10, 20, 30, 50]
  curriculum: [true, false]
  size: standard
  epochs: 500000
  seed: [0, 1, 2]
evaluate:
  baselines: [least_squares]
  distributions: [prior, orthants, skewed]
