{{/*
The workers' hardware, and whether the layout in `server` can run on it. The rules are those of
orchestrator/planning/planner.py that hold for every model; a test compares the two.
*/}}

{{- define "sliceway.chipsPerSlice" -}}
{{- $chips := 1 -}}
{{- range splitList "x" .Values.tpu.topology }}{{ $chips = mul $chips (atoi .) }}{{ end -}}
{{- $chips -}}
{{- end -}}

{{- define "sliceway.chipsPerHost" -}}
{{- div (include "sliceway.chipsPerSlice" .) (int .Values.tpu.hostsPerSlice) -}}
{{- end -}}

{{/* Takes `head` or `worker` from the values. Gives JSON of its GPUs' `name` and `count`, if any. */}}
{{- define "sliceway.gpus" -}}
{{- $resources := .resources | default dict -}}
{{- $found := dict -}}
{{- range $amounts := list $resources.requests $resources.limits -}}
  {{- range $name, $count := $amounts -}}
    {{- if and $count (ne (toString $count) "0") (regexMatch "gpu$|^nvidia\\.com/(gpu\\.shared|mig-.*)$" $name) -}}
      {{- if not (regexMatch "^[0-9]+$" (toString $count)) -}}
        {{- fail (printf "%s must be a whole number, not %v" $name $count) -}}
      {{- end -}}
      {{- if and $found (ne $found.name $name) -}}
        {{- fail (printf "a pod asks for both %s and %s; give it one kind of GPU" $found.name $name) -}}
      {{- end -}}
      {{- $found = dict "name" $name "count" (int $count) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson $found -}}
{{- end -}}

{{/* What the workers compute on: tpu, gpu or cpu. `server.device: cpu` leaves their GPUs alone. */}}
{{- define "sliceway.device" -}}
{{- if .Values.tpu.generation -}}
  tpu
{{- else if and (include "sliceway.gpus" .Values.worker | fromJson) (ne (toString .Values.server.device) "cpu") -}}
  gpu
{{- else -}}
  cpu
{{- end -}}
{{- end -}}

{{/* Refuses hardware that cannot exist, as far as the schema cannot. */}}
{{- define "sliceway.checkHardware" -}}
{{- $tpu := .Values.tpu -}}
{{- if $tpu.generation -}}
  {{- if include "sliceway.gpus" .Values.worker | fromJson -}}
    {{- fail "the workers ask for both GPUs and TPUs; remove `tpu`, or the GPUs in worker.resources" -}}
  {{- end -}}
  {{- with get (dict "v5p" (list 16 16 24) "tpu7x" (list 16 24 24)) $tpu.generation -}}
    {{- $largest := . -}}
    {{- range $axis, $size := splitList "x" $tpu.topology -}}
      {{- if gt (atoi $size) (index $largest $axis) -}}
        {{- fail (printf "tpu.topology is %s, but a %s slice is at most %s" $tpu.topology $tpu.generation (join "x" $largest)) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- $chips := include "sliceway.chipsPerSlice" . | int -}}
  {{- if and (gt $chips 8) (ne $chips (mul 4 $tpu.hostsPerSlice | int)) -}}
    {{- fail (printf "tpu.hostsPerSlice is %d, but a %s slice has %d hosts" (int $tpu.hostsPerSlice) $tpu.topology (div $chips 4)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Why no model could be served in this layout, or nothing. A size that is not given is 0. */}}
{{- define "sliceway.layoutProblem" -}}
{{- $server := .Values.server -}}
{{- $speculation := get $server "speculative-config" | default dict -}}
{{- if kindIs "string" $speculation }}{{ $speculation = fromJson $speculation | default dict }}{{ end -}}
{{- $layout := dict
  "root" .
  "stages" (get $server "pipeline-parallel-size" | int64)
  "width" (get $server "tensor-parallel-size" | int64)
  "replicas" (get $server "data-parallel-size" | default 1 | int64)
  "hostDevices" (get $server "devices-per-host" | int64)
  "steps" (get $server "max-steps-in-flight" | int64)
  "draftWidth" (get $speculation "draft_tensor_parallel_size" | int64)
-}}
{{- if and $layout.steps (lt $layout.steps $layout.stages) -}}
  {{- printf "server.max-steps-in-flight is %d, which would leave some of the %d stages idle; give at least that many" $layout.steps $layout.stages -}}
{{- else if .Values.tpu.generation -}}
  {{- include "sliceway.problemOnSlices" $layout -}}
{{- else -}}
  {{- include "sliceway.problemOnWorkers" $layout -}}
{{- end -}}
{{- end -}}

{{/* A stage is a whole slice or one host, and every slice is used in full. */}}
{{- define "sliceway.problemOnSlices" -}}
{{- $layout := . -}}
{{- $tpu := .root.Values.tpu -}}
{{- $shape := printf "%s:%s" $tpu.generation $tpu.topology -}}
{{- $ofSlice := mul (include "sliceway.chipsPerSlice" .root) (ternary 2 1 (eq $tpu.generation "tpu7x")) -}}
{{- $ofHost := div $ofSlice $tpu.hostsPerSlice -}}
{{- $devices := mul $ofSlice $tpu.slices -}}
{{- $needed := mul (max .stages 1) (max .width 1) .replicas -}}
{{- $widths := uniq (list $ofSlice $ofHost) -}}
{{- $width := .width | default .draftWidth -}}
{{- $fills := list -}}
{{- range $each := $widths -}}
  {{- $stages := div (div $devices $each) $layout.replicas -}}
  {{- $isWhole := eq (mul $stages $each $layout.replicas) $devices -}}
  {{- if and $isWhole (eq ($width | default $each) $each) (eq ($layout.stages | default $stages) $stages) -}}
    {{- $fills = append $fills $stages -}}
  {{- end -}}
{{- end -}}
{{- if gt $needed $devices -}}
  {{- printf "the layout in `server` needs %d devices, but `tpu` gives %d" $needed $devices -}}
{{- else if and .hostDevices (ne .hostDevices $ofHost) -}}
  {{- printf "server.devices-per-host is %d, but a host of %s has %d devices; remove it" .hostDevices $shape $ofHost -}}
{{- else if and .width (not (has .width $widths)) -}}
  {{- printf "server.tensor-parallel-size is %d, but a stage is a whole slice of %s or one of its hosts; give %s" .width $shape (join " or " $widths) -}}
{{- else if and .draftWidth (not (and (eq .draftWidth $width) (has $width $widths))) -}}
  {{- include "sliceway.draftProblem" . -}}
{{- else if not $fills -}}
  {{- printf "the layout in `server` must fill all %d devices of `tpu`: they must be data-parallel-size x pipeline-parallel-size x tensor-parallel-size, and the last can be %s. Change those, or tpu.slices" $devices (join " or " $widths) -}}
{{- else if and .steps (lt .steps (first $fills)) -}}
  {{- printf "server.max-steps-in-flight is %d, but it takes %d stages to fill the slices; give at least that many" .steps (first $fills) -}}
{{- end -}}
{{- end -}}

{{/* A host is a whole CPU worker, or some of a worker's GPUs. A stage is made of equal hosts. */}}
{{- define "sliceway.problemOnWorkers" -}}
{{- $workers := int64 .root.Values.cpu.workers -}}
{{- $width := .width | default .hostDevices | default 1 | int64 -}}
{{- $gpus := 0 -}}
{{- if eq (include "sliceway.device" .root) "gpu" -}}
  {{- $gpus = (include "sliceway.gpus" .root.Values.worker | fromJson).count | int64 -}}
  {{- /* An open width is a power of two that one worker has. */ -}}
  {{- if and (not (or .width .hostDevices)) (has (int .draftWidth) (list 2 4 8 16 32 64)) (le .draftWidth $gpus) -}}
    {{- $width = .draftWidth -}}
  {{- end -}}
{{- end -}}
{{- $each := .hostDevices | default (min $width ($gpus | default $width)) -}}
{{- $hosts := mul (max .stages 1) .replicas (div $width $each) -}}
{{- $inWorker := max (div $gpus $each) 1 -}}
{{- if and $gpus (gt $each $gpus) -}}
  {{- printf "server.devices-per-host is %d, but a worker has %d GPUs" $each $gpus -}}
{{- else if mod $width $each -}}
  {{- printf "server.tensor-parallel-size is %d, which is no multiple of a host's %d devices; give a server.devices-per-host that divides it" $width $each -}}
{{- else if and .draftWidth (ne .draftWidth $width) -}}
  {{- include "sliceway.draftProblem" . -}}
{{- else if gt $hosts (mul $workers $inWorker) -}}
  {{- printf "the layout in `server` needs %d workers, but cpu.workers is %d" (div (add $hosts $inWorker -1) $inWorker) $workers -}}
{{- end -}}
{{- end -}}

{{- define "sliceway.draftProblem" -}}
{{- printf "draft_tensor_parallel_size is %d, but a draft runs on all devices of the last stage; remove it from server.speculative-config" .draftWidth -}}
{{- end -}}
