# Required: an image built from the repository's Dockerfile, such as registry.example/epd:0.1.0.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# A hub name, or a folder in one of `volumes`. Empty means the default model.
model: ""

# These four go to every stage.
args: []  # such as [--dtype=bfloat16]. A pod's grace period is its --drain-timeout and 15 s
env: []  # such as HF_TOKEN or EPD_API_KEY, with valueFrom a Secret
volumes: []
volumeMounts: []

# A Secret whose `key` entry is the shared key. Without one, the chart makes a key and keeps it across upgrades.
existingSecret: ""
# Encrypt the traffic between stages with CURVE.
encrypt: false

# Downloaded models. With no size and no claim, each pod has a cache that ends with it.
cache:
  size: ""  # makes a claim, such as 500Gi
  storageClassName: ""
  accessMode: ReadWriteMany
  existingClaim: ""

gpuResource: nvidia.com/gpu
# The time that a pod has to download and load the model.
startupSeconds: 3600

service:
  type: ClusterIP
  port: 8000

llm:
  replicas: 1
  # The pods that one replica spans, with a rank on each GPU. --tp times --pp must be hosts times gpus.
  hosts: 1
  gpus: 0  # of each pod
  args: []  # such as [--tp=8]
  resources: {}
  pod: {}  # more fields of the pod's spec, such as nodeSelector, tolerations or affinity
  strategy: {}  # with no GPU to spare, {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}

# Workers that compute long prompts. Flags that shape the cache, such as --block-size, must be the language service's.
prefill:
  enabled: false
  replicas: 1
  hosts: 1
  gpus: null  # by default 1 if the language service has GPUs
  args: []
  resources: {}
  pod: {}
  strategy: {}

encoder:
  enabled: true  # without encoders the language service encodes locally
  replicas: 1  # unless autoscaling is enabled
  gpus: null  # by default 1 if the language service has GPUs
  args: []
  resources: {}
  pod: {}
  strategy: {}
  # Needs an adapter that serves epd_encoder_queued_seconds through the custom metrics API.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    queuedSeconds: 2  # the backlog to hold each encoder to
    behavior: {}

# vllm-router in front of the language service's replicas. It takes over `service.type`.
router:
  enabled: false
  image: ""  # by default `image`, which must then be built with EXTRAS=router
  replicas: 1
  # This follows the x-session-id header, and sends all chats without one to a single replica.
  # For clients that cannot send it, take cache_aware.
  policy: consistent_hash
  args: []
  resources: {}
  pod: {}
