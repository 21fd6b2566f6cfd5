# Put your image's and your bucket's names below, then: kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenline
spec:
  replicas: 2
  selector:
    matchLabels: { app: tokenline }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: tokenline }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "3000"
    spec:
      # The drain time: after it, open streams are cut. Keep it above your longest reply.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would add TOKENLINE_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 1034 # the image's `bentoml`
        runAsGroup: 1034
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tokenline
          image: registry.example.com/tokenline:1
          ports:
            - { name: http, containerPort: 3000 }
          env:
            - { name: TOKENLINE_MAX_NUM_SEQS, value: "32" }
            # The pods share adapters through it, and a new pod finds every version there.
            - { name: TOKENLINE_ADAPTER_STORE, value: "s3://my-bucket/tokenline" }
          envFrom:
            # TOKENLINE_API_KEY, TOKENLINE_ADMIN_KEY, the bucket's AWS_* variables, and HF_TOKEN
            - secretRef: { name: tokenline }
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { cpu: "4", memory: 8Gi } # for a GPU image, add `nvidia.com/gpu: 1`
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          startupProbe: # 20 minutes to fetch and load the model
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 15
            timeoutSeconds: 10
          lifecycle:
            # After SIGTERM new connections are refused, so first let the Service drop this pod.
            preStop:
              exec: { command: [sleep, "10"] }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm } # vLLM's processes talk through it
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory }
---
apiVersion: v1
kind: Service
metadata:
  name: tokenline
spec:
  selector: { app: tokenline }
  sessionAffinity: ClientIP # a resumed stream must reach the pod that began it
  ports:
    - { name: http, port: 3000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: tokenline }
