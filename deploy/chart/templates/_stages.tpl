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
