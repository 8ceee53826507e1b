# Two pods of 8 GPUs under Kubeflow's training operator. rankup reads the layout from the operator's variables.
#
#   kubectl create secret generic rankup --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f pytorchjob.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: gpu
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              image: your-image # with torch, rankup and train.py
              command: [rankup, run, --kill-after, "1800", train.py]
              env:
                - name: RANKUP_TOKEN
                  valueFrom:
                    secretKeyRef: { name: rankup, key: token }
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - { name: shm, mountPath: /dev/shm }
          volumes:
            # A container's own 64 MB is too little for NCCL and for data loaders.
            - name: shm
              emptyDir: { medium: Memory }
    Worker:
      <<: *replica
      replicas: 1
