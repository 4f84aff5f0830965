{{/* A probe's action. Takes a list: the path, and whether the pod is one of a group, where only the first serves. */}}
{{- define "epd.probe" -}}
{{- if last . }}
{{- $get := printf "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '%s')" (first .) }}
{{- $check := printf "%s; exit(c.getresponse().status != 200)" $get -}}
exec: {command: [sh, -c, 'test "$HOST_INDEX" != 0 || exec python -c "$0"', {{ quote $check }}]}
{{- else -}}
httpGet: {path: {{ first . }}, port: http}
{{- end }}
{{- end }}

{{/* The pod spec of any stage. Takes a list: the root context, the name of the pod's group or "", and the stage. */}}
{{- define "epd.pod" -}}
{{- $root := first . }}
{{- $group := index . 1 }}
{{- $stage := last . }}
{{- $values := $root.Values }}
{{- $own := get $values $stage }}
{{- $numGpus := include "epd.gpus" . | int }}
{{- $grace := include "epd.drainSeconds" . | float64 | ceil | int | add 15 -}}
# Service links would turn a Service named `epd` into settings, such as EPD_PORT=tcp://10.0.0.1:80.
enableServiceLinks: false
automountServiceAccountToken: false
terminationGracePeriodSeconds: {{ $grace }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
containers:
  - name: {{ $stage }}
    image: {{ required "Set `image` to an image built from the Dockerfile." $values.image | quote }}
    imagePullPolicy: {{ $values.imagePullPolicy }}
    {{- if $group }}
    command:
      - torchrun
      - --nnodes={{ $own.hosts }}
      - --node-rank=$(HOST_INDEX)
      - --nproc-per-node={{ max 1 $numGpus }}
      - --master-addr={{ $group }}-0.{{ include "epd.name" . }}-hosts.{{ $root.Release.Namespace }}.svc
      - --master-port=29500
      - --module
      - epd
    {{- end }}
    args:
      - {{ $stage }}
      {{- with $values.model }}
      - {{ quote . }}
      {{- end }}
      {{- if eq $stage "llm" }}
      - --host=0.0.0.0
      - --port=8000
      {{- else }}
      - --bind=tcp://0.0.0.0:5555
      - --payload-port=5556
      - --metrics-port=8000
      {{- end }}
      {{- range get (include "epd.stages" . | fromYaml) $stage }}
      {{- if (get $values .).enabled }}
      - --{{ . }}=tcp://{{ include "epd.name" (list $root .) }}.{{ $root.Release.Namespace }}.svc:5555
      {{- end }}
      {{- end }}
      - --shared-key-file=/run/epd/key
      {{- if $values.encrypt }}
      - --encrypt
      {{- end }}
      {{- range concat $values.args $own.args }}
      - {{ quote . }}
      {{- end }}
    env:
      {{- if $group }}
      - name: HOST_INDEX
        valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
      - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: {{ quote $grace }}}
      {{- end }}
      {{- if not (include "epd.variable" (list $root "TRITON_CACHE_DIR")) }}
      - {name: TRITON_CACHE_DIR, value: /kernels}
      {{- end }}
      {{- range $values.env }}
      - {{ toJson . }}
      {{- end }}
    ports:
      - {name: http, containerPort: 8000}
      {{- if ne $stage "llm" }}
      - {name: zmq, containerPort: 5555}
      - {name: payload, containerPort: 5556}
      {{- end }}
    startupProbe:
      {{ include "epd.probe" (list "/health" $group) }}
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: {{ max 1 (div $values.startupSeconds 5) }}
    livenessProbe:
      {{ include "epd.probe" (list "/health" $group) }}
      periodSeconds: 10
      timeoutSeconds: 5
      failureThreshold: 6
    readinessProbe:
      {{ include "epd.probe" (list "/ready" $group) }}
      periodSeconds: 5
      timeoutSeconds: 5
    {{- if eq $stage "llm" }}
    # Requests still arrive for a moment after a pod leaves its Service. A worker tells its callers itself.
    lifecycle:
      preStop:
        exec: {command: [sleep, "5"]}
    {{- end }}
    {{- $gpus := ternary (dict "limits" (dict $values.gpuResource $numGpus)) dict (gt $numGpus 0) }}
    resources: {{ merge $gpus $own.resources | toJson }}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: key, mountPath: /run/epd, readOnly: true}
      - {name: cache, mountPath: /cache}
      - {name: kernels, mountPath: /kernels}
      - {name: shm, mountPath: /dev/shm}
      {{- range $values.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - name: key
    secret:
      secretName: {{ $values.existingSecret | default (include "epd.name" (list $root "key")) }}
      defaultMode: 0440
  - name: cache
    {{- if or $values.cache.existingClaim $values.cache.size }}
    persistentVolumeClaim:
      claimName: {{ $values.cache.existingClaim | default (include "epd.name" (list $root "cache")) }}
    {{- else }}
    emptyDir: {}
    {{- end }}
  # Each pod's own: on a network volume, a pod can read a kernel that another is replacing.
  - name: kernels
    emptyDir: {}
  # Ranks talk through shared memory, of which a container has 64 MB.
  - name: shm
    emptyDir: {medium: Memory}
  {{- range $values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- with $own.pod }}
{{ toYaml . }}
{{- end }}
{{- end }}
