# Two pods of 8 GPUs as an Indexed Job, for Kubernetes 1.31 or later.
#
#   kubectl create secret generic rankup --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f recover.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # How many pods may exit with 75. A requeue costs one for each pod.
  backoffLimit: 20
  podFailurePolicy:
    rules:
      # A pod that was evicted, or whose node is gone, starts again and joins the others as a replacement.
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget }]
      # rankup has stopped for a cause that new pods would not cure.
      - action: FailJob
        onExitCodes: { containerName: train, operator: NotIn, values: [75] }
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: your-image # with torch, rankup and train.py
          command:
            - rankup
            - run
            - --recover
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --nproc-per-node=gpu
            - train.py
          env:
            - name: RANKUP_TOKEN
              valueFrom:
                secretKeyRef: { name: rankup, key: token }
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: checkpoints, mountPath: /checkpoints }
      volumes:
        # A container's own 64 MB is too little for NCCL and for data loaders.
        - name: shm
          emptyDir: { medium: Memory }
        - name: checkpoints
          persistentVolumeClaim: { claimName: checkpoints } # ReadWriteMany
