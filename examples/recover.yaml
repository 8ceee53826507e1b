# Two pods of 8 GPUs and a spare, as an Indexed Job, for Kubernetes 1.31 or later.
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
  # The pods beyond --nnodes are spares.
  completions: 3
  parallelism: 3
  # Node 0 succeeds once all ranks have. A spare that is pending, or a pod on a dead node, never would.
  successPolicy:
    rules: [{ succeededIndexes: "0" }]
  # How often each pod may be started again.
  backoffLimitPerIndex: 10
  maxFailedIndexes: 0
  # With this policy, a dead node's pod is replaced only once that Node is deleted, or tainted out-of-service.
  podFailurePolicy:
    rules:
      # An eviction is not counted.
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget }]
      # New pods can cure these. 75: rankup asks for it. 137: the container was killed, as for its memory.
      # 143: another pod was evicted, which stops all. 255: the node has rebooted.
      - action: FailJob
        onExitCodes: { containerName: train, operator: NotIn, values: [75, 137, 143, 255] }
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # An evicted pod ends as soon as it can. rankup waits up to 600 s for a save in progress.
      terminationGracePeriodSeconds: 660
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
            - --rdzv-id=$(JOB_UID)
            - --nproc-per-node=gpu
            - train.py
          env:
            # It keeps out the pods of an earlier Job of this name.
            - name: JOB_UID
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']" }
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
