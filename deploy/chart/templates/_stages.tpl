{{/* Each stage, and the workers that it calls. A stage's name is also its command, its flag and its block of values. */}}
{{- define "epd.stages" -}}
llm: [encoder, prefill]
prefill: [encoder]
encoder: []
{{- end }}

{{/* The rest take a list: the root context and a stage. */}}
{{- define "epd.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{/* A worker whose GPUs are not given gets one where the language service has any. */}}
{{- define "epd.gpus" -}}
{{- $values := (first .).Values }}
{{- $given := (get $values (last .)).gpus }}
{{- ternary (min 1 (int $values.llm.gpus)) (int $given) (kindIs "invalid" $given) }}
{{- end }}

{{/* The stage's --drain-timeout, read as the stage reads it. */}}
{{- define "epd.drainSeconds" -}}
{{- $values := (first .).Values }}
{{- $seconds := include "epd.variable" (list (first .) "EPD_DRAIN_TIMEOUT") | default "25" }}
{{- $words := concat $values.args (get $values (last .)).args | join " " }}
{{- range regexFindAll "--(drain|shutdown)[-_]timeout[= ][0-9.]+" $words -1 }}
{{- $seconds = regexFind "[0-9.]+" . }}
{{- end }}
{{- $seconds }}
{{- end }}

{{- define "epd.selector" -}}
app.kubernetes.io/name: epd
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "epd.metadata" -}}
name: {{ include "epd.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "epd.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}

{{/* The value that `env` gives a variable, if any. Takes a list: the root context and the variable's name. */}}
{{- define "epd.variable" -}}
{{- $name := last . }}
{{- range (first .).Values.env }}
{{- if eq .name $name }}{{ .value | default "" }}{{ end }}
{{- end }}
{{- end }}
