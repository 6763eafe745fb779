global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: ripplewalk
    static_configs:
      - targets: ["daemon:9464"]
    # These names resolve only while the profile `scale` runs.
    dns_sd_configs:
      - {names: [replica, standby], type: A, port: 9464}
    relabel_configs:
      - {source_labels: [__meta_dns_name], regex: (.+), replacement: "$1:9464", target_label: instance}
