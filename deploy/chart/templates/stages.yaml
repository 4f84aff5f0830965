{{- range $stage, $_ := include "epd.stages" . | fromYaml }}
{{- $own := get $.Values $stage }}
{{- $it := list $ $stage }}
{{- $spans := gt (int $own.hosts) 1 }}
{{- if or (eq $stage "llm") $own.enabled }}
{{- if $spans }}
{{- include "epd.groups" $it }}
{{- else }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "epd.metadata" $it | nindent 2 }}
spec:
  {{- if not ($own.autoscaling).enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  {{- with $own.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  selector:
    matchLabels: {{- include "epd.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "epd.selector" $it | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec: {{- include "epd.pod" (list $ "" $stage) | nindent 6 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "epd.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "epd.selector" $it | nindent 4 }}
    {{- if $spans }}
    apps.kubernetes.io/pod-index: "0"
    {{- end }}
  {{- if eq $stage "llm" }}
  type: {{ ternary "ClusterIP" $.Values.service.type $.Values.router.enabled }}
  ports:
    - {name: http, port: {{ $.Values.service.port }}, targetPort: http}
  {{- else }}
  # Headless: the name resolves to every ready pod, and callers choose among them.
  clusterIP: None
  ports:
    - {name: zmq, port: 5555, targetPort: zmq}
    - {name: http, port: 8000, targetPort: http}
  {{- end }}
{{- if ($own.autoscaling).enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "epd.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "epd.name" $it }}}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: epd_encoder_queued_seconds}
        target: {type: AverageValue, averageValue: {{ quote $own.autoscaling.queuedSeconds }}}
  {{- with $own.autoscaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
