{{/* What the pod of `helm test` requests. Helm renders it at install or upgrade, not at the test. */}}

{{/* The config file of a node without a label, as YAML. */}}
{{- define "gpulet.test.config" -}}
{{- $files := .Values.config.map | default dict }}
{{- with .Values.config.name }}
{{- $files = (lookup "v1" "ConfigMap" (include "gpulet.namespace" $) .).data | default dict }}
{{- end }}
{{- $name := .Values.config.default | default "default" }}
{{- if and $files (not (hasKey $files $name)) }}
{{- $name = keys $files | sortAlpha | first }}
{{- end }}
{{- include "gpulet.configText" (get $files $name) }}
{{- end }}

{{- define "gpulet.test.usesClaim" -}}
{{- $config := include "gpulet.test.config" . | fromYaml }}
{{- $devices := .Values.dra.devices | default ($config.dra).devices | default list }}
{{- if and (include "gpulet.usesDra" .) (eq (join "," $devices) "all") (not (.Values.test).resource) }}true{{ end }}
{{- end }}

{{/* The name that the values and that file give a GPU, without "nvidia.com/". */}}
{{- define "gpulet.test.configuredName" -}}
{{- $config := include "gpulet.test.config" . | fromYaml }}
{{- $strategy := .Values.migStrategy | default ($config.flags).migStrategy | default "none" }}
{{- $layout := .Values.migManager.default | default ($config.migManager).default | default "" }}
{{- $name := "gpu" }}
{{- if and (ne $strategy "none") (regexMatch `^all-\d+g\.\d+gb` $layout) }}
  {{- $profile := trimPrefix "all-" $layout }}
  {{- if eq $strategy "mixed" }}{{ $name = printf "mig-%s" $profile }}{{ end }}
  {{- range ($config.resources).mig | default list | reverse }}
    {{- $pattern := .pattern | toString | replace "+" "." | regexQuoteMeta | replace `\*` ".*" }}
    {{- if regexMatch (printf "^%s$" $pattern) $profile }}{{ $name = .name }}{{ end }}
  {{- end }}
{{- else }}
  {{- with ($config.resources).gpus }}{{ $name = (first .).name }}{{ end }}
{{- end }}
{{- $name = trimPrefix "nvidia.com/" (toString $name) }}

{{- $sharing := $config.sharing | default dict }}
{{- $rules := ternary $sharing.timeSlicing $sharing.mps (empty ($sharing.mps).resources) | default dict }}
{{- $shared := $name }}
{{- range $rules.resources | default list | reverse }}
  {{- if eq (trimPrefix "nvidia.com/" (toString .name)) $name }}
    {{- $shared = .rename | default (ternary $name (printf "%s.shared" $name) (empty $rules.renameByDefault)) }}
  {{- end }}
{{- end }}
{{- trimPrefix "nvidia.com/" (toString $shared) }}
{{- end }}

{{/* Whether the names also depend on what the chart cannot see: the nodes' MIG layouts, their GPU
models, their labels, or a ClusterPolicy. */}}
{{- define "gpulet.test.dependsOnNodes" -}}
{{- $config := include "gpulet.test.config" . | fromYaml }}
{{- $isMixed := eq (.Values.migStrategy | default ($config.flags).migStrategy | toString) "mixed" }}
{{- $hasChoice := or .Values.config.name (gt (len (.Values.config.map | default dict)) 1) }}
{{- if or $isMixed $hasChoice ($config.resources).gpus ($config.resources).mig .Values.operator.enabled }}true{{ end }}
{{- end }}

{{- define "gpulet.test.resource" -}}
{{- $resource := (.Values.test).resource }}
{{- if not $resource }}
  {{- $resource = printf "nvidia.com/%s" (include "gpulet.test.configuredName" .) }}
  {{- /* Any other name comes from the new values, and the nodes may still have the old one. */}}
  {{- if and (eq $resource "nvidia.com/gpu") (include "gpulet.test.dependsOnNodes" .) }}
    {{- $offered := dict }}
    {{- range (lookup "v1" "Node" "" "").items }}
      {{- range $name, $count := .status.allocatable }}
        {{- /* NVIDIA's network operator names its resources in the same domain. */}}
        {{- if and (hasPrefix "nvidia.com/" $name) (ne $count "0") (not (regexMatch "hostdev|mlnx|rdma|roce|sriov" $name)) }}
          {{- $_ := set $offered $name true }}
        {{- end }}
      {{- end }}
    {{- end }}
    {{- if and $offered (not (hasKey $offered $resource)) }}
      {{- $resource = keys $offered | sortAlpha | first }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $resource }}
{{- end }}
