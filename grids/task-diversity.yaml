#!/usr/bin/env -S iclsweep run
# Raventós et al. (2023): the pool size k of the transition from memorization to ridge.
name: task-diversity
cells:
  task: linear_regression
  d: 8
  points: 16
  noise: 0.5
  curriculum: false
  k: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536,
      131072, 262144, 524288, 1048576]
  batch_size: 256
  lr: 1e-3
  lr_schedule: triangle
  epochs: 500000
variants:
  - {m: 128, l: 8, h: 2}
  - {m: 64, l: 4, h: 2}
evaluate:
  baselines: [memorization, ridge]
