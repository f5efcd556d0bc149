#!/usr/bin/env -S iclsweep run
# Raventós et al. (2023), reduced for a CPU: from memorization to ridge, at three widths.
name: tiny-task-diversity
cells:
  task: linear_regression
  d: 4
  points: 8
  noise: 0.5
  k: [2, 4, 8, 16, 32, 64]
  m: [8, 16, 32]
  l: 3
  h: 2
  lr: 1e-3
  lr_schedule: triangle
  epochs: 6000
  seed: [0, 1, 2]
evaluate:
  baselines: [memorization, ridge]
