# docs/docker.md describes the services. Every port is published on loopback only.
name: ripplewalk

x-ripplewalk: &ripplewalk
  build: {context: .., dockerfile: docker/Dockerfile}
  environment:
    RIPPLEWALK_HTTP_TOKEN: # taken from your environment
  configs:
    - {source: ripplewalk, target: /data/config.yaml}
  depends_on:
    topic: {condition: service_completed_successfully}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 2m # a clean stop stores every changed vector

services:
  kafka:
    image: &kafka apache/kafka:4.1.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: SERVICES://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: SERVICES://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: SERVICES:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: SERVICES
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:19092"]
      interval: 15s
      timeout: 15s
      start_period: 1m
    restart: unless-stopped

  topic:
    image: *kafka
    command: >-
      /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092
      --create --if-not-exists --topic edges --partitions 4
    depends_on:
      kafka: {condition: service_healthy}

  daemon:
    <<: *ripplewalk
    command: [run]
    ports: ["127.0.0.1:9464:9464"]
    volumes: ["daemon:/data", "backups:/backups"]

  feeder:
    <<: *ripplewalk
    entrypoint: [sh, /feeder.sh]
    volumes: ["./feeder.sh:/feeder.sh:ro"]
    healthcheck: {disable: true}
    restart: "no"

  replica:
    <<: *ripplewalk
    profiles: [scale]
    command: [serve]
    ports: ["127.0.0.1:9465:9464"]

  standby:
    <<: *ripplewalk
    profiles: [scale]
    entrypoint: [sh, /standby.sh, /daemon-backups/latest]
    ports: ["127.0.0.1:9466:9464"]
    volumes:
      - ./standby.sh:/standby.sh:ro
      - backups:/daemon-backups:ro
      - standby:/data
      - standby-backups:/backups

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.cors.origin=http://localhost:9090 # by default, any web page may query it
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment: # anyone on this machine may look, and there is no default password
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/ripplewalk.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    restart: unless-stopped

configs:
  ripplewalk: {file: ./ripplewalk.yaml}

volumes:
  kafka:
  daemon:
  backups:
  standby:
  standby-backups:
  prometheus:
