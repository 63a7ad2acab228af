{{- range $which, $key := dict "apiKey" "api-key" "adminKey" "admin-key" "rayToken" "auth_token" "hubToken" "token" }}
{{- $given := get $.Values.secrets $which }}
{{- if and (not $given.existingSecret) (or $given.value (has $which (list "apiKey" "rayToken"))) }}
{{- $name := include "sliceway.secretName" (list $ $which) }}
{{- /* A random value must survive upgrades, since clients and running pods hold it. */}}
{{- $before := lookup "v1" "Secret" $.Release.Namespace $name | dig "data" $key "" | b64dec }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "sliceway.labels" $ | nindent 4 }}
data:
  {{ $key }}: {{ coalesce $given.value $before (randAlphaNum 48) | b64enc | quote }}
{{- end }}
{{- end }}
