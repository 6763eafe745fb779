# The settings that the compose file's daemon, feeder, replica and standby share.
kafka:
  brokers: [kafka:19092]
changes:
  topic: vectors
snapshots:
  every: 2m
  backups: /backups
