{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- /* JAX's coordinator and the collectives have no other protection. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-hosts
  labels: {{- include "sliceway.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "sliceway.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "sliceway.labels" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-head
  labels: {{- include "sliceway.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "sliceway.headLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with an empty `from` would admit everyone, so it is left out. */}}
  {{- $http := dict "port" (get .Values.server "http-port" | int) }}
  {{- $grpc := dict "port" (get .Values.server "grpc-port" | int) }}
  {{- $rules := list }}
  {{- with $policy.clients }}
    {{- $rules = append $rules (dict "from" . "ports" (list $http $grpc)) }}
  {{- end }}
  {{- with $policy.rayClients }}
    {{- $rules = append $rules (dict "from" . "ports" (list (dict "port" 8265))) }}
  {{- end }}
  {{- if and .Values.podMonitor.enabled $policy.scrapers }}
    {{- $rules = append $rules (dict "from" $policy.scrapers "ports" (list $http)) }}
  {{- end }}
  ingress: {{- toYaml $rules | nindent 4 }}
{{- end }}
