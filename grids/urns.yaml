#!/usr/bin/env -S iclsweep run
# The example of docs/guides/plug-ins.md. Its task and baseline are in urns.py, in this directory.
name: urns
cells:
  task: urns:Urns
  k: [1, 2, 4, 16, 64, 256, 1024, 4096]
  m: 16
  l: 1
  h: 1
  epochs: 1500
  seed: [0, 1, 2]
