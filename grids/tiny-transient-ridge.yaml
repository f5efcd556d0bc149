#!/usr/bin/env -S iclsweep run
# Carroll et al. (2025), reduced for a CPU: the risk on fresh functions along each run. With so
# little noise, memorization and ridge differ most after one example.
name: tiny-transient-ridge
cells:
  task: linear_regression
  prompt_format: separate_channels
  d: 2
  points: 3
  noise: 0.1
  k: 32
  m: 32
  l: 2
  h: 2
  batch_size: 64
  lr: 3e-3
  max_grad_norm: 1
  warmup_steps: 200
  epochs: {logspace: [250, 64000, 9]}
  seed: [0, 1, 2]
evaluate:
  baselines: [memorization, ridge]
  n_examples: 1
  samples: 8192
  keep_weights: last
