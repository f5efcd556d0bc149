# From the project's root:
#   CPU   docker build -f docker/Dockerfile -t iclsweep .
#   CUDA  docker build -f docker/Dockerfile -t iclsweep:cuda --build-arg TORCH_INDEX= .
FROM python:3.14-slim-trixie

# KubeRay's probes call wget, and Triton builds its launcher with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 iclsweep

# An empty TORCH_INDEX selects PyPI's torch, which installs its CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /src/
RUN if [ -n "$TORCH_INDEX" ]; then \
      pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" -c /src/constraints.txt torch; \
    fi \
    && pip install --no-cache-dir -c /src/constraints.txt torch
COPY . /src/
RUN pip install --no-cache-dir -c /src/constraints.txt /src

USER 1000
WORKDIR /home/iclsweep
# With this file in HOME, a Ray head does not query the cloud metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir results
# A head with usage stats disabled still posts one report, so the URL is a closed local port.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    ICLSWEEP_ROOT=/home/iclsweep \
    PYTHONUNBUFFERED=1

CMD ["iclsweep", "--help"]
