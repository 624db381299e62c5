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
      {{- with .Values.podAnnotations }}
      annotations:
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
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
