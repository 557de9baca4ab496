# Build the Dockerfile, put the image where your nodes can pull it, and name it in both places
# below. Give the workers' pod as many GPUs as a node has. Then:
#   kubectl apply -f kubernetes.yaml
#   kubectl scale deployment gpuflow-workers --replicas NODES
# It does not use Dask's operator, which can remove only pods of one worker that holds no values.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuflow-scheduler
spec:
  replicas: 1
  strategy: { type: Recreate } # two schedulers must never share the service
  selector:
    matchLabels: &scheduler
      app.kubernetes.io/name: gpuflow
      app.kubernetes.io/component: scheduler
  template:
    metadata: { labels: *scheduler }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true }
      containers:
        - name: scheduler
          image: gpuflow:cu13
          args: [dask, scheduler, --preload, gpuflow.dashboard.preload]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            httpGet: { port: http-dashboard, path: /health }
            periodSeconds: 5
          resources:
            requests: { cpu: "1", memory: 2Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: gpuflow-scheduler
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: gpuflow
    app.kubernetes.io/component: scheduler
  ports:
    - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
    - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuflow-workers
spec:
  replicas: 1
  strategy: { type: Recreate } # the old pods hold the GPUs that the new ones need
  selector:
    matchLabels: &workers
      app.kubernetes.io/name: gpuflow
      app.kubernetes.io/component: workers
  template:
    metadata: { labels: *workers }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true }
      containers:
        # One worker for each GPU. NCCL takes each pod for a host, and uses NVLink only within one.
        - name: workers
          image: gpuflow:cu13
          args: [dask, cuda, worker, "tcp://gpuflow-scheduler:8786", --no-dashboard]
          resources:
            requests: { cpu: "16" }
            limits: { nvidia.com/gpu: "8", memory: 256Gi }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 16Gi }
---
# Without this, every pod of every namespace can run code on the cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpuflow
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: gpuflow }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {} # this namespace
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: 8787, protocol: TCP }]
