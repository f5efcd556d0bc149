#!/usr/bin/env -S iclsweep run
# Ottlik et al. (2024), footnote 3: their default model, with LayerNorm biases that start at 1.
# Long runs have three seeds only at the values of k around their transition.
name: norm-bias
cells:
  task: normal_means
  norm_bias_init: 1
  k: [1, 2, 4, 8, 16, 32, 64]
  m: 16
  l: 4
  h: 4
  epochs: [300, 900, 2700, 8100]
  seed: [0, 1, 2]
variants:
  - {}
  - {k: [32, 64], epochs: [24300, 72900, 100000]}
  - {k: [16, 128], epochs: [24300, 72900, 100000], seed: 0}
evaluate:
  samples: 512
  distributions: [train, prior]
  baselines: [memorization, shrinkage]
