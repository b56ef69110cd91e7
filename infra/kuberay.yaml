# A Ray cluster that grows to 64 GPUs, for the KubeRay operator 1.6 or later. `mixlab serve` runs
# beside the head, because a Ray driver has to be on one of the cluster's nodes.
#
# 1. Push the image of infra/Dockerfile where the cluster can pull it, and name it below.
# 2. Make these secrets. Workers never get the second, and so never see the database.
#      mixlab-s3:     AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_DEFAULT_REGION, AWS_ENDPOINT_URL
#      mixlab-server: MIXLAB_DATABASE_URL, MIXLAB_ARTIFACTS, MIXLAB_DATA_ROOTS, MIXLAB_API_TOKEN,
#                     MIXLAB_UI_PASSWORD
#      mixlab-hub:    HF_TOKEN. Only gated or private models and data need this one.
#    KubeRay itself makes the secret `mixlab`, which holds Ray's token.
# 3. Below, name your type of GPU and your RDMA resource, and size the nodes. Without RDMA, delete
#    the lines that end in "RDMA only".
# 4. kubectl apply -f infra/kuberay.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: mixlab
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    # Ray runs its autoscaler v2 by default. With `version: v2` written here, KubeRay would turn
    # off the restart of the head's containers, and a server that had exited would stay down.
    idleTimeoutSeconds: 600
  headGroupSpec:
    # This tells `device: auto` which GPUs can be added while none is up. Without GPUs, delete it.
    labels: {mixlab/gpu: H100}
    # Data moves through artifacts, never through Ray's object store.
    rayStartParams: {num-cpus: "0", object-store-memory: &object-store "1000000000"}
    template:
      metadata:
        labels: {app: mixlab-head}
      spec:
        securityContext: {fsGroup: 1000}
        shareProcessNamespace: true # the raylet knows the server's drivers by their process ids
        terminationGracePeriodSeconds: 60
        containers:
          - name: ray-head
            image: &image mixlab:0.1.0
            env:
              - &auth {name: RAY_AUTH_MODE, value: token}
              - &token
                name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: mixlab, key: auth_token}
              - &hub
                name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: mixlab-hub, key: HF_TOKEN, optional: true}
              - &small-cache {name: MIXLAB_CACHE_GB, value: "50"}
            envFrom:
              - secretRef: {name: mixlab-s3}
            resources:
              limits: {cpu: "4", memory: 16Gi}
              requests: {ephemeral-storage: 100Gi}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
              - &cache {name: cache, mountPath: /var/lib/mixlab}
              - &shared-mem {name: shared-mem, mountPath: /dev/shm}
          - name: serve
            image: *image
            args:
              - mixlab
              - serve
              - --host=0.0.0.0
              - --public-host=mixlab
              - --prefect-port=4200
              - --mlflow-port=5000
            env:
              - *auth
              - *token
              - *hub
              - *small-cache
              - {name: RAY_ADDRESS, value: "127.0.0.1:6379"}
            envFrom:
              - secretRef: {name: mixlab-s3}
              - secretRef: {name: mixlab-server}
            resources:
              limits: {cpu: "4", memory: 8Gi}
            readinessProbe:
              httpGet: {path: /healthz, port: 8000}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
              - {name: home, mountPath: /var/lib/mixlab}
              - *shared-mem
        volumes:
          - {name: ray, emptyDir: {}}
          - {name: cache, emptyDir: {sizeLimit: 100Gi}}
          - {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
          - {name: home, persistentVolumeClaim: {claimName: mixlab-home}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {object-store-memory: *object-store}
      template:
        spec:
          restartPolicy: Never # the autoscaler takes each pod for one Ray node
          securityContext: {fsGroup: 1000}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              env:
                - *auth
                - *token
                - *hub
                - {name: MIXLAB_CACHE_GB, value: "400"}
                - {name: GLOO_SOCKET_IFNAME, value: eth0}
                - {name: NCCL_SOCKET_IFNAME, value: eth0}
                - {name: NCCL_DEBUG, value: WARN}
                # With a network named, NCCL fails where it would fall back to TCP without a word.
                - {name: NCCL_NET, value: IB} # RDMA only
              envFrom:
                - secretRef: {name: mixlab-s3}
              securityContext:
                # RDMA pins memory. Kubernetes gives an added capability to root alone.
                runAsUser: 0 # RDMA only
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
                  add: [IPC_LOCK] # RDMA only
              resources:
                limits:
                  cpu: "64"
                  memory: 512Gi
                  nvidia.com/gpu: "8"
                  rdma/rdma_shared_device_a: "1" # RDMA only
                requests: {ephemeral-storage: 800Gi}
              volumeMounts: [*cache, *shared-mem]
          volumes:
            # Beside the cache, this holds Hub models and the checkpoints that are being written.
            - {name: cache, emptyDir: {sizeLimit: 800Gi}}
            - {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: 64Gi}}
    # The autoscaler prefers these to GPU nodes for cleaning, tokenizing and packing.
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {object-store-memory: *object-store}
      template:
        spec:
          restartPolicy: Never
          securityContext: {fsGroup: 1000}
          containers:
            - name: ray-worker
              image: *image
              env: [*auth, *token, *hub, *small-cache]
              envFrom:
                - secretRef: {name: mixlab-s3}
              resources:
                limits: {cpu: "16", memory: 64Gi}
                requests: {ephemeral-storage: 100Gi}
              volumeMounts: [*cache, *shared-mem]
          volumes:
            - {name: cache, emptyDir: {sizeLimit: 100Gi}}
            - {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
# Prefect's and MLflow's databases, with the model registry, which outlive the head's pod. Models
# that MLflow sends to its clients pass through the cache on this volume.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mixlab-home
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mixlab
spec:
  selector: {app: mixlab-head}
  ports:
    - {name: api, port: 8000}
    - {name: prefect, port: 4200}
    - {name: mlflow, port: 5000}
---
# Ray's token travels unencrypted and NCCL has none, so only the cluster's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mixlab
spec:
  podSelector:
    matchLabels: {ray.io/cluster: mixlab}
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: mixlab}
    - ports: [{port: 8000}, {port: 4200}, {port: 5000}]
