# Scrapes every node of a Ray cluster whose head is the host `head`.
# Both the list of nodes and their metrics need Ray's token, which is read from a file.
global:
  scrape_interval: 10s

scrape_configs:
  - job_name: ray
    authorization:
      type: Bearer
      credentials_file: /run/secrets/ray_token
    http_sd_configs:
      - url: http://head:8265/api/prometheus/sd
        refresh_interval: 10s
        authorization:
          type: Bearer  # Prometheus 2.42 has no default for it here.
          credentials_file: /run/secrets/ray_token
