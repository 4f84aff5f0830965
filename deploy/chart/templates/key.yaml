{{- if not .Values.existingSecret }}
{{- /* A new key at an upgrade would part the new pods from the old. */}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "epd.name" (list . "key")) }}
apiVersion: v1
kind: Secret
metadata: {{- include "epd.metadata" (list . "key") | nindent 2 }}
data:
  key: {{ dig "data" "key" (randAlphaNum 48 | b64enc) $installed | quote }}
{{- end }}
