#!/usr/bin/env -S iclsweep run
# Noisy linear regression on a pool of k weight vectors: from memorization to ridge, on a CPU.
name: regression-quickstart
cells:
  task: linear_regression
  d: 4
  points: 8
  noise: 0.5
  k: [2, 4, 8, 16, 32, 64, 128, 256]
  m: 32
  l: 3
  h: 2
  lr: 1e-3
  epochs: 5000
  seed: [0, 1, 2]
