#!/usr/bin/env -S iclsweep run
# Garg et al. (2022), reduced for a CPU: the tiny model on sparse functions, networks and trees.
name: tiny-classes
cells:
  k: inf
  d: 10
  size: tiny
variants:
  - {task: sparse_regression, epochs: 32000}
  # These tasks have longer prompts, so the same training time allows fewer steps.
  - {task: [relu_network, decision_tree], epochs: 16000}
evaluate:
  distributions: [prior]
  n_examples: [2, 5, 10, 20, 35, 50]
