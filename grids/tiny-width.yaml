#!/usr/bin/env -S iclsweep run
# From memorization to ridge at two widths, with the depth and steps that a large pool needs to
# come near ridge.
name: tiny-width
cells:
  task: linear_regression
  d: 4
  points: 6
  prompt_format: separate_channels
  curriculum: false
  noise: 0.5
  k: [4, 8, 16, 32, 64, 4096]
  m: [16, 32]
  l: 4
  h: 2
  mlp_ratio: 2
  batch_size: 32
  lr: 4e-3
  lr_schedule: triangle
  max_grad_norm: 1
  epochs: 50000
  seed: [0, 1, 2, 3, 4]
evaluate:
  baselines: [memorization, ridge]
