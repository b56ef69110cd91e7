# A Ray cluster with GPU workers, for the KubeRay operator. `mixlab serve` runs beside the head,
# because a Ray driver has to be on one of the cluster's nodes.
#
# 1. Push the image of infra/Dockerfile where the cluster can pull it, and name it below.
# 2. Make two secrets. Workers get only the first, and never see the database.
#      mixlab-s3:     AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_DEFAULT_REGION, AWS_ENDPOINT_URL
#      mixlab-server: MIXLAB_DATABASE_URL, MIXLAB_ARTIFACTS, MIXLAB_DATA_ROOTS, MIXLAB_API_TOKEN,
#                     MIXLAB_UI_PASSWORD
# 3. kubectl apply -f infra/kuberay.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: mixlab
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      metadata:
        labels: {app: mixlab-head}
      spec:
        securityContext: {fsGroup: 1000}
        terminationGracePeriodSeconds: 60
        containers:
          - name: ray-head
            image: &image mixlab:0.1.0
            env:
              - &quiet {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            envFrom:
              - secretRef: {name: mixlab-s3}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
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
              - *quiet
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
              - {name: shared-mem, mountPath: /dev/shm}
        volumes:
          - {name: ray, emptyDir: {}}
          - {name: shared-mem, emptyDir: {medium: Memory}}
          - {name: home, persistentVolumeClaim: {claimName: mixlab-home}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: {fsGroup: 1000}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              env:
                - *quiet
                - {name: MIXLAB_CACHE_GB, value: "400"}
              envFrom:
                - secretRef: {name: mixlab-s3}
              resources:
                limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4"}
              volumeMounts:
                - {name: cache, mountPath: /var/lib/mixlab}
          volumes:
            - {name: cache, emptyDir: {sizeLimit: 500Gi}}
---
# Prefect's and MLflow's databases, which outlive the head's pod.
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
# Whoever reaches Ray's ports can run code, so only the cluster's own pods may.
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
