# A Ray head, workers, Prometheus and Grafana on one machine. See docs/guides/deployment.md.
name: iclsweep

x-node: &node
  build: {context: .., dockerfile: docker/Dockerfile}
  init: true
  shm_size: 1gb
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in docker/.env}
  volumes:
    - results:/home/iclsweep/results
    - ../grids:/home/iclsweep/grids:ro

services:
  head:
    <<: *node
    # The head's CPUs are reserved for the driver. The dashboard listens on the container network.
    command: >-
      ray start --head --block --port=6379 --num-cpus=0 --num-gpus=0
      --dashboard-host=0.0.0.0 --dashboard-port=8265 --object-store-memory=500000000
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      # `ray health-check` passes before the head is ready, and a worker started then exits.
      test: ray job list --address=http://127.0.0.1:8265
      interval: 10s
      retries: 12

  worker:
    <<: *node
    # By default, each worker would claim all of the machine's cores.
    command: >-
      ray start --block --address=head:6379 --num-cpus=${WORKER_CPUS:-2}
      --object-store-memory=500000000
    restart: on-failure
    deploy: {replicas: "${WORKERS:-2}"}
    depends_on:
      head: {condition: service_healthy}

  # Prometheus has no authentication, so it publishes no port. Only Grafana queries it.
  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [ray_token]
    volumes:
      - ../dashboards/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.0.2
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in docker/.env}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../dashboards/grafana/provisioning:/etc/grafana/provisioning:ro
      - ../dashboards/grafana/dashboards:/etc/grafana/dashboards:ro

secrets:
  ray_token: {environment: RAY_AUTH_TOKEN}

volumes:
  results:
  prometheus:
