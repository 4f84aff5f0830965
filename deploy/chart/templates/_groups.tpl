{{/* A Deployment's strategy in a StatefulSet's terms. Takes a list: the strategy and the stage. */}}
{{- define "epd.updateStrategy" -}}
{{- $strategy := deepCopy (first .) }}
{{- if eq (toString $strategy.type) "Recreate" }}
{{- $strategy = dict "type" "RollingUpdate" "rollingUpdate" (dict "maxUnavailable" "100%") }}
{{- end }}
{{- with $strategy.rollingUpdate }}
{{- if not (has (toString (.maxSurge | default 0)) (list "0" "0%")) }}
{{- fail (printf "%s.strategy: a replica that spans hosts is replaced in place, so maxSurge must be 0." (last $)) }}
{{- end }}
{{- $_ := unset . "maxSurge" }}
{{- end }}
{{- toJson $strategy }}
{{- end }}

{{/* A stage whose replicas span hosts: a StatefulSet for each. Takes a list: the root context and the stage. */}}
{{- define "epd.groups" }}
{{- $it := . }}
{{- $root := first . }}
{{- $own := get $root.Values (last .) }}
{{- $name := include "epd.name" . }}
{{- range $replica := until (int $own.replicas) }}
{{- $group := printf "%s-%d" $name $replica }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "epd.metadata" $it | fromYaml | merge (dict "name" $group) | toYaml | nindent 2 }}
spec:
  replicas: {{ $own.hosts }}
  serviceName: {{ $name }}-hosts
  podManagementPolicy: Parallel  # no pod can load until all have started
  {{- with $own.strategy }}
  updateStrategy: {{ include "epd.updateStrategy" (list . (last $it)) }}
  {{- end }}
  selector:
    matchLabels: {{- include "epd.selector" $it | nindent 6 }}
      epd/replica: {{ quote $replica }}
  template:
    metadata:
      labels: {{- include "epd.selector" $it | nindent 8 }}
        epd/replica: {{ quote $replica }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec: {{- include "epd.pod" (list $root $group (last $it)) | nindent 6 }}
{{- end }}
---
# Gives each pod a name before it is ready, since the hosts must find each other to get there.
apiVersion: v1
kind: Service
metadata: {{- include "epd.metadata" . | fromYaml | merge (dict "name" (print $name "-hosts")) | toYaml | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "epd.selector" . | nindent 4 }}
{{- end }}
