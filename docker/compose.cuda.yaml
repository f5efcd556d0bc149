# Overrides compose.yaml: one worker with all of the machine's GPUs.
services:
  head:
    build: &cuda
      args: {TORCH_INDEX: ""}
  worker:
    build: *cuda
    environment:
      # Compiled kernels and autotuning results persist across containers.
      TRITON_CACHE_DIR: /home/iclsweep/results/.triton
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
