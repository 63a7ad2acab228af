model: acme/mark-model
kind: RayCluster
cpu:
  workers: 3
server:
  enable-lora: true
secrets:
  apiKey:
    existingSecret: mark-apikey
  adminKey:
    existingSecret: mark-adminkey
  rayToken:
    existingSecret: mark-raytoken
  hubToken:
    existingSecret: mark-hubtoken
modelCache:
  existingClaim: mark-model-claim
compileCache:
  existingClaim: mark-compile-claim
networkPolicy:
  enabled: false
