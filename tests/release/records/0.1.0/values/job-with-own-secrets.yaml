model: s3://models/mark-model
tpu:
  generation: tpu7x
  topology: 2x2x2
  slices: 2
  hostsPerSlice: 2
  placementPolicy: mark-policy
server:
  drain-timeout: 40
  http-port: 8100
  grpc-port: 9100
  pipeline-parallel-size: 2
  lora-modules:
  - sql=s3://models/sql
  - name: chat
    path: s3://models/chat
  speculative-config:
    method: ngram
    num_speculative_tokens: 5
image:
  repository: mark-repository
  tag: mark-tag
  pullPolicy: Always
  pullSecrets:
  - mark-pull
secrets:
  apiKey:
    value: mark-apikey
  adminKey:
    value: mark-adminkey
  rayToken:
    value: mark-raytoken
  hubToken:
    value: mark-hubtoken
modelCache:
  size: 7Gi
  storageClassName: mark-model-class
compileCache:
  size: 3Gi
  storageClassName: mark-compile-class
job:
  retries: 7
service:
  type: LoadBalancer
  annotations:
    note: mark-service
networkPolicy:
  clients:
  - podSelector:
      matchLabels:
        app: mark-clients
  rayClients:
  - podSelector:
      matchLabels:
        app: mark-rayclients
  scrapers:
  - podSelector:
      matchLabels:
        app: mark-scrapers
podMonitor:
  enabled: true
  labels:
    team: mark-monitor
  endpoint:
    tlsConfig:
      serverName: mark-endpoint
dashboard:
  enabled: true
  labels:
    team: mark-dashboard
head:
  resources:
    requests:
      cpu: 3
      memory: 9Gi
    limits:
      memory: 9Gi
  nodeSelector:
    pool: mark-head-pool
  tolerations:
  - key: mark-head-taint
    operator: Exists
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchExpressions:
          - key: mark-head-affinity
            operator: Exists
  annotations:
    note: mark-head-note
worker:
  resources:
    requests:
      cpu: 3
      memory: 9Gi
    limits:
      memory: 9Gi
  nodeSelector:
    pool: mark-worker-pool
  tolerations:
  - key: mark-worker-taint
    operator: Exists
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchExpressions:
          - key: mark-worker-affinity
            operator: Exists
  annotations:
    note: mark-worker-note
env:
- name: NOTE
  value: mark-env
volumes:
- name: data
  persistentVolumeClaim:
    claimName: mark-volume
volumeMounts:
- name: data
  mountPath: /mark-mount
serviceAccountName: mark-account
podSecurityContext:
  seLinuxOptions:
    user: mark-pod-context
securityContext:
  seLinuxOptions:
    user: mark-context
