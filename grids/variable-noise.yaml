#!/usr/bin/env -S iclsweep run
# Ottlik et al. (2024), Appendix C and Figure 4: trained on two noise levels, evaluated on many.
name: variable-noise
cells:
  task: normal_means
  noise: {choice: [0.2, 0.8]}
  k: inf
  h: 1
  epochs: [1000, 2000, 4000, 8000, 16000, 24500, 48000, 96000, 137500, 250000]
variants:
  - {m: 8, l: 1}
  - {m: 128, l: 1}
  - {m: 16, l: 2}
  - {m: 64, l: 4}
evaluate:
  baselines: [oracle, bayes_mixture, james_stein]
  distributions:
    [train, noise=0.05, noise=0.1, noise=0.15, noise=0.2, noise=0.25, noise=0.3, noise=0.35,
     noise=0.4, noise=0.45, noise=0.5, noise=0.55, noise=0.6, noise=0.65, noise=0.7, noise=0.75,
     noise=0.8, noise=0.85, noise=0.9, noise=0.95, noise=1, noise=1.05, noise=1.1, noise=1.15,
     noise=1.2, noise=1.25, noise=1.3, noise=1.35, noise=1.4, noise=1.45, noise=1.5, noise=1.55,
     noise=1.6, noise=1.65, noise=1.7, noise=1.75, noise=1.8, noise=1.85, noise=1.9, noise=1.95]
transitions:
  axis: epochs
  between: [bayes_mixture, james_stein]
