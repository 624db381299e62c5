apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvroute.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "kvroute.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvroute.labels" . | nindent 8 }}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: tmp
      {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "kvroute.name" . }}
      # A Service named kvroute would set KVROUTE_PORT.
      enableServiceLinks: false
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "kvroute.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kvroute, operator]
          args:
            - --image={{ include "kvroute.image" . }}
            - --nats-image={{ .Values.nats.image }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.imagePullSecrets }}
            - --image-pull-secret={{ .name }}
            {{- end }}
            {{- with .Values.watchNamespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- range prepend .Values.adminNamespaces .Release.Namespace }}
            - --admin-namespace={{ . }}
            {{- end }}
            {{- if .Values.arbitraryUser }}
            - --arbitrary-user
            {{- end }}
            {{- with .Values.mesh }}
            - --mesh={{ . }}
            {{- end }}
            - --lease-namespace={{ .Release.Namespace }}
            - --lease-name={{ include "kvroute.name" . }}
            - --host=0.0.0.0
            - --port=8080
            - --log-level={{ .Values.logLevel }}
            - --log-format=json
          env:
            # kopf looks its user up, and the image need not have one by this id.
            - name: USER
              value: kvroute
          ports:
            - name: health
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            {{- if not .Values.arbitraryUser }}
            runAsUser: 10001
            runAsGroup: 10001
            {{- end }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
{{- if .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvroute.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvroute.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- if eq (.Values.mesh | toString) "ambient" }}
  # The kubelet's probes.
  ingress: [{from: [{ipBlock: {cidr: 169.254.7.127/32}}]}]
  {{- end }}
  # The API server's address and port differ from cluster to cluster.
  egress: [{}]
{{- end }}
