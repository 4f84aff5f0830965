{{- if .Values.router.enabled }}
{{- $it := list . "router" }}
{{- $name := include "epd.name" $it }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "epd.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.router.replicas }}
  selector:
    matchLabels: {{- include "epd.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "epd.selector" $it | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "epd.drainSeconds" (list . "llm") | float64 | ceil | int | add 15 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: {{ .Values.router.image | default .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --prometheus-host=0.0.0.0
            - --policy={{ .Values.router.policy }}
            - --health-check-endpoint=/ready
            - --health-check-interval-secs=5
            - --worker-startup-check-interval=1
            - --cb-failure-threshold=3  # a request is tried five times, so a dead replica must be dropped in fewer
            - --cb-timeout-duration-secs=10
            - --service-discovery
            - --service-discovery-namespace={{ .Release.Namespace }}
            - --service-discovery-port=8000
            - --selector
            {{- range $label, $value := include "epd.selector" (list . "llm") | fromYaml }}
            - {{ $label }}={{ $value }}
            {{- end }}
            {{- if gt (int .Values.llm.hosts) 1 }}
            - apps.kubernetes.io/pod-index=0
            {{- end }}
            {{- range .Values.router.args }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson .Values.router.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      {{- with .Values.router.pod }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "epd.metadata" $it | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "epd.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# The router finds the language service's pods by watching them.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "epd.metadata" $it | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "epd.metadata" $it | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "epd.metadata" $it | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
