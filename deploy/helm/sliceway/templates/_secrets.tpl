{{/* The secrets' names, and how a change of one reaches the pods, which read them only at start. */}}

{{/* Each of `secrets`, and the key in its Secret. */}}
{{- define "sliceway.secretKeys" -}}
{{- toJson (dict "apiKey" "api-key" "adminKey" "admin-key" "rayToken" "auth_token" "hubToken" "token") -}}
{{- end -}}

{{/* Takes the root and a key of `secrets`. */}}
{{- define "sliceway.secretName" -}}
{{- $root := first . -}}
{{- (get $root.Values.secrets (last .)).existingSecret | default (printf "%s-%s" $root.Release.Name (kebabcase (last .))) -}}
{{- end -}}

{{/*
Takes the same. For a random secret that had to be made anew, because its Secret was deleted, gives
the release's revision that did so. The Secret keeps that for later upgrades.
*/}}
{{- define "sliceway.remadeIn" -}}
{{- $root := first . -}}
{{- $given := get $root.Values.secrets (last .) -}}
{{- if and (has (last .) (list "apiKey" "rayToken")) (not (or $given.value $given.existingSecret)) -}}
  {{- with lookup "v1" "Secret" $root.Release.Namespace (include "sliceway.secretName" .) -}}
    {{- dig "metadata" "annotations" "sliceway/remade-in-revision" "" . -}}
  {{- else -}}
    {{- if $root.Release.IsUpgrade }}{{ $root.Release.Revision }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/*
JSON whose `all` lists the user's own Secrets and ConfigMaps that are read at start, each as its
kind, its name and a key. A volume counts, with all its keys, if `server` names a file in it.
*/}}
{{- define "sliceway.readAtStart" -}}
{{- $all := list -}}
{{- range $which, $key := include "sliceway.secretKeys" . | fromJson -}}
  {{- with (get $.Values.secrets $which).existingSecret }}{{ $all = append $all (list "Secret" . $key) }}{{ end -}}
{{- end -}}
{{- range .Values.env -}}
  {{- $source := .valueFrom | default dict -}}
  {{- with $source.secretKeyRef }}{{ $all = append $all (list "Secret" .name .key) }}{{ end -}}
  {{- with $source.configMapKeyRef }}{{ $all = append $all (list "ConfigMap" .name .key) }}{{ end -}}
{{- end -}}
{{- $files := pick .Values.server "api-key-file" "admin-key-file" "ssl-certfile" "ssl-keyfile" "ssl-ca-certs" "chat-template" "quantization" -}}
{{- $read := list -}}
{{- range $mount := .Values.volumeMounts -}}
  {{- $folder := printf "%s/" (toString $mount.mountPath | clean) -}}
  {{- range $files -}}
    {{- if hasPrefix $folder (printf "%s/" (toString . | clean)) }}{{ $read = append $read $mount.name }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- range $volume := .Values.volumes -}}
  {{- if has $volume.name $read -}}
    {{- range dig "projected" "sources" (list $volume) $volume -}}
      {{- with .secret }}{{ $all = append $all (list "Secret" (.secretName | default .name) "") }}{{ end -}}
      {{- with .configMap }}{{ $all = append $all (list "ConfigMap" .name "") }}{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson (dict "all" $all) -}}
{{- end -}}

{{/*
A mark that changes with any secret that is read at start; empty if all are the first random ones.
Without a cluster, as in `helm template`, only those in the values count.

Whoever can see a pod can see the mark and test guesses against it. So it has only 24 bits, and a
guess costs a run of scrypt, which is what `derivePassword` does, salted with the release's name.
*/}}
{{- define "sliceway.secretsMark" -}}
{{- $held := list -}}
{{- range $which, $_ := include "sliceway.secretKeys" . | fromJson -}}
  {{- with (get $.Values.secrets $which).value | default (include "sliceway.remadeIn" (list $ $which)) -}}
    {{- $held = append $held (list $which .) -}}
  {{- end -}}
{{- end -}}
{{- range $source := (include "sliceway.readAtStart" . | fromJson).all -}}
  {{- with lookup "v1" (first $source) $.Release.Namespace (index $source 1 | toString) -}}
    {{- $data := merge (dict) (.data | default dict) (.binaryData | default dict) -}}
    {{- with last $source }}{{ $data = pick $data (toString .) }}{{ end -}}
    {{- $held = append $held (list $source $data) -}}
  {{- end -}}
{{- end -}}
{{- with $held -}}
  {{- $salt := printf "%s/%s" $.Release.Namespace $.Release.Name -}}
  {{- derivePassword 1 "maximum" (toJson .) $salt "sliceway" | sha256sum | trunc 6 -}}
{{- end -}}
{{- end -}}
