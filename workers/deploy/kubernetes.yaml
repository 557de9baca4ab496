# For Dask's Kubernetes operator. Build the Dockerfile, put the image where your nodes can pull
# it, and name it in both places below. Then: kubectl apply -f kubernetes.yaml
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: gpuflow
spec:
  scheduler:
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
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: gpuflow
        dask.org/component: scheduler
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true }
      containers:
        # The operator sets DASK_SCHEDULER_ADDRESS, and finds a pod by its worker's name. That
        # needs one GPU a pod, since dask-cuda numbers the names of several.
        - name: worker
          image: gpuflow:cu13
          args: [dask, cuda, worker, --name, $(DASK_WORKER_NAME), --no-dashboard]
          resources:
            requests: { cpu: "2" }
            limits: { nvidia.com/gpu: "1", memory: 32Gi }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
# Without this, every pod of every namespace can run code on the cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpuflow
spec:
  podSelector:
    matchLabels: { dask.org/cluster-name: gpuflow }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {} # this namespace
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: dask-operator }
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: 8787, protocol: TCP }]
