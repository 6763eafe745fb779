# Every setting, with its default value. To change one, uncomment it.
# They are commented out because a state stores the training settings that it was created with,
# and rejects a different value for some of them. See docs/settings.md.

## Seeds every random choice. With one thread, a file gives the same vectors twice. At least 0.
#seed: 1

## Training threads in each shard. By default the usable cores, which private shards share. At least
## 1 and at most 1,024.
#threads: null

## The models to train: deepwalk, line1, line2, line_joint.
#models: [deepwalk, line1, line2]

## The length of each model's vectors. At least 2 and at most 1,024.
#dimensions: 128

graph:
  ## Whether a to b and b to a are different edges.
  #directed: false
  ## Whether a repeated edge adds its weight or replaces it. One of sum, replace.
  #repeats: sum
  ## Drop an edge not seen for this long by event time, such as 30d.
  #expire_after: null
  ## The fraction of steps and edge samples that ignore weights, to cover low-weight edges. At least
  ## 0 and at most 1.
  #unweighted: 0.05
  ## Placeholder ids such as unknown. An event that names one is dropped and counted.
  #ignore_ids: []

deepwalk:
  ## Negative sampling, or hierarchical softmax over a Huffman tree. One of negative, hierarchical.
  #objective: negative
  ## Walks in one full refresh of a vertex. Quality and CPU time rise with it. At least 1 and at
  ## most 1,000.
  #walks: 28
  ## Vertices in a walk. At least 2 and at most 200.
  #length: 20
  ## How many steps to each side a vertex predicts. By default 2, or 10 if hierarchical. At least 1
  ## and at most 20.
  #window: null
  ## The probability at each step that a walk returns to its start. At least 0 and below 1.
  #restart: 0.0
  ## Whether a walk avoids the vertices that it has visited, where possible.
  #self_avoiding: false
  ## node2vec's return parameter: above 1, a walk seldom returns to the previous vertex. At least
  ## 0.01 and at most 100.
  #p: 1.0
  ## node2vec's in-out parameter: above 1 a walk is breadth-first, and below 1 depth-first. At least
  ## 0.01 and at most 100.
  #q: 1.0

line:
  ## Edge samples for each model in one full refresh of a vertex. line1 takes four fifths. At least
  ## 1 and at most 100,000.
  #samples: 450
  ## The measure that sets how often edges are sampled at a vertex. One of degree, pagerank.
  #importance: degree
  ## A vertex with fewer edges also learns from its neighbours' neighbours. 0 is off. At least 0 and
  ## at most 10,000.
  #expand_below: 0

cluster:
  ## The Ray actors that hold the graph. 1 needs no Ray. Only rebuild changes a state's number. At
  ## least 1 and at most 64.
  #shards: 1
  ## A running Ray cluster, as HOST:PORT or auto. By default a private one starts on loopback.
  #address: null

## The RocksDB directory.
#state: state

## The minimum severity of logged messages. One of debug, info, warning, error.
#log_level: info

memory:
  ## Reading stops near this memory usage, such as 8GiB. Default: the cgroup or machine limit. At
  ## least 67,108,864.
  #limit: null

kafka:
  ## The bootstrap brokers, as host:port.
  #brokers: ['localhost:9092']
  ## The topics to read. `feed` writes to the first.
  #topics: [edges]
  ## The consumer group. It elects one writer among the daemons that read the same topics.
  #group: ripplewalk
  ## For kafka-python: TLS, SASL, api_version. A value may be {env: NAME} or {file: PATH}.
  #options: {}
  ## The start position if none is stored: earliest, a time, or offsets by TOPIC:PARTITION. Unset
  ## means earliest, but a state that was seeded from a file must set it.
  #start: null
  ## When a stored position is no longer in Kafka: stop, or skip to the available records. One of
  ## stop, skip.
  #on_gap: stop
  ## When nearly all of a topic's records are rejected: pause it, or skip them. One of pause, skip.
  #on_flood: pause
  ## Read a compacted topic of edges, although compaction deletes events. Implied by
  ## graph.repeats=replace.
  #allow_compacted: false
  ## A topic that receives the original bytes of each fully or partially rejected record.
  #dead_letters: null
  ## The topic that `erase` writes to, and that is read if it exists. By default, the first of
  ## topics with the suffix -erasures.
  #erasures: null

input:
  ## The field or column that holds the source id, such as user.id.
  #src: src
  ## The field or column that holds the target id.
  #dst: dst
  ## The field or column that holds the weight. With null, every weight is 1.
  #weight: weight
  ## The field or column that holds the event time. With null, none is read.
  #time: time
  ## The field or column that holds the operation. With null, every record is an add.
  #op: op
  ## A prefix for every source id, so that user 1 and item 1 are distinct vertices.
  #src_prefix: ''
  ## A prefix for every target id.
  #dst_prefix: ''
  ## A relation name, such as bought. A pair's relations are stored and removed separately.
  #relation: null
  ## A multiplier for the weights. Training uses the sum of a pair's scaled weights. Above 0.
  #weight_scale: 1.0
  ## The unit of numeric times: s, ms, us or ns. By default, inferred from the magnitude.
  #time_unit: null
  ## The action for a weight of zero or less: reject the edge, skip it, or remove it. One of reject,
  ## skip, remove.
  #nonpositive_weights: reject
  ## The op values that add the edge. A record with no op has the value add.
  #add: [add]
  ## The op values that remove the edge.
  #remove: [remove]
  ## The op values that erase the vertex src.
  #erase: [erase]
  ## The op values that are skipped without an error.
  #skip: []
  ## Whether a record that lacks either id is skipped instead of rejected.
  #optional: false
  ## A topic's format. A file's format is detected from its content. One of json, text, avro,
  ## json_schema, protobuf.
  #format: json
  ## The column separator: tab, space, comma, one character or ::. By default, detected.
  #separator: null
  ## The action for a record with a null value, which Debezium sends after a delete. One of reject,
  ## skip.
  #tombstones: reject
  ## Types of fields that have no schema: decimal(SCALE) in base64, date in days, or text.
  #field_types: {}
  ## The topic's registry subject, which selects the context. By default, TOPIC-value.
  #subject: null
  ## For Protobuf with no registry: a file made by protoc --descriptor_set_out.
  #descriptor_file: null
  ## The full name of the topic's message in descriptor_file, such as shop.Payment.
  #message: null
  ## Several edges for each record. An entry takes the keys above, and inherits the rest.
  #edges: []
  ## A format and mapping for each topic named. It inherits nothing from the keys above.
  #topics: {}
  registry:
    ## The Confluent Schema Registry, such as http://localhost:8081.
    #url: null
    ## The user name or API key, for basic authentication.
    #user: null
    ## The password or API secret.
    #password: null
    ## A bearer token, instead of a user and password.
    #token: null
    ## A file that holds a bearer token. It is read again for each request.
    #token_file: null
    ## For Confluent Cloud's OAuth: the registry's cluster id, such as lsrc-abc123.
    #logical_cluster: null
    ## For Confluent Cloud's OAuth: the identity pool's id, such as pool-abcd.
    #identity_pool: null
    ## The certificates that an https registry is checked against. By default, the system's.
    #ca_file: null
    ## A client certificate in PEM, for a registry that requires mutual TLS.
    #cert_file: null
    ## The private key of cert_file, unless that file holds it.
    #key_file: null
    ## The password of an encrypted private key.
    #key_password: null
  ## The encoding of text files, such as cp1252 or utf-16. Kafka records are always UTF-8.
  #encoding: utf-8
  ## The line number of a file's header, or 0 if it has none. By default, detected. At least 0 and
  ## at most 1,000.
  #header: null
  ## Whether a file's lines that start with # or % are comments. By default, detected.
  #comments: null
  ## Whether a file's lines are a vertex and its neighbours. By default, if named *.adjlist.
  #adjacency: null
  ## Columns to ignore although they seem to reverse rows, such as a delete flag or a rating.
  #unused: []
  ## Whether to skip or apply a file's first lines if they repeat all of an earlier file. By default
  ## they are skipped, and the file is refused if a removal makes that ambiguous.
  #repeated_lines: null

http:
  ## The address to listen on. Beyond loopback, only metrics and health work without a token.
  #host: 127.0.0.1
  ## The port for queries, the page, metrics and health. 0 selects a free port. At least 0 and at
  ## most 65,535.
  #port: 9464
  ## If set, queries need the header Authorization: Bearer TOKEN, on loopback too.
  #token: null
  ## Graphs with fewer vertices are searched exactly, and larger ones through an index. At least 0.
  #exact_below: 20000
  ## The fraction of one core that updates the indexes as vectors change. Above 0 and at most 1.
  #index_share: 0.04

snapshots:
  ## The daemon's snapshot location: a directory or s3://BUCKET/PREFIX. Its `latest` entry points to
  ## the newest snapshot.
  #folder: snapshots
  ## The interval between snapshots, such as 1h. A snapshot is skipped if nothing has changed.
  #every: null
  ## The number of snapshots to retain, and the number of backups. At least 1.
  #keep: 3
  ## The format of the daemon's snapshots. One of npy, word2vec, word2vec-binary, parquet.
  #format: npy
  ## Whether snapshots include the context vectors.
  #context: false
  ## The directory to which a state backup is written with each scheduled snapshot.
  #backups: null

changes:
  ## A compacted topic that receives each vertex's vectors as they change. Replicas read it.
  #topic: null
  ## A vertex is republished when a vector exceeds this cosine distance from the published one. At
  ## least 0 and at most 1.
  #distance: 0.01
  ## The minimum interval between scans for changed vectors.
  #interval: 1s
  ## The topic's partition count, if the daemon has to create it. At least 1 and at most 1,000.
  #partitions: 4

surprises:
  ## /v1/surprises lists edges that were read within the last one to two windows.
  #window: 3600s
  ## The endpoint and the topic skip edges at a vertex of lower degree, as unreliable. At least 0.
  #min_degree: 5
  ## A topic that receives the most surprising new edges.
  #topic: null
  ## The fraction of scored edges that is sent to the topic. Above 0 and at most 1.
  #share: 0.01
  ## Append every new edge's score to this JSON Lines file: a backtest, with run --step.
  #file: null
