# Mount dashboards/grafana/dashboards at the path below.
apiVersion: 1

providers:
  - name: iclsweep
    type: file
    options:
      path: /etc/grafana/dashboards
