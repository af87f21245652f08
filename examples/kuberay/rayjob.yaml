# Rollover as a KubeRay job. This has not been run on Kubernetes.
#
# The image needs Rollover and ray[default]. The head's volume holds the config, the user's files
# and the run. The workers mount nothing.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollover
spec:
  entrypoint: >-
    sh -c 'if [ -d /data/run/journal ];
    then exec rollover resume /data/run;
    else exec rollover run /data/project/run.toml --run-dir /data/run; fi'
  backoffLimit: 5  # each retry gets a new cluster, and resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no engine, trainer or episode runs here
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.com/rollover:latest
              resources:
                limits: {cpu: "4", memory: 32Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim:
                claimName: rollover  # a block volume; on NFS, set store.journal_dir
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2  # change it during the run, and the run follows
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: registry.example.com/rollover:latest
                resources:
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "1"}
