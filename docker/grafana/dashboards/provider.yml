apiVersion: 1
providers:
  - name: ripplewalk
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
