# The coordinator and two nodes. docs/docker.md says how to build the images and make the secret first.
apiVersion: v1
kind: Service
metadata:
  name: rdzv-coordinator
spec:
  selector: {app: rdzv-coordinator}
  ports:
    - {name: etcd, port: 2379}
    - {name: hub, port: 2389}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rdzv-coordinator
spec:
  serviceName: rdzv-coordinator
  selector:
    matchLabels: {app: rdzv-coordinator}
  template:
    metadata:
      labels: {app: rdzv-coordinator}
    spec:
      enableServiceLinks: false
      shareProcessNamespace: true  # so that the pod's first process reaps what ends
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: coordinator
          image: rdzv-coordinator
          imagePullPolicy: IfNotPresent
          args: ["--dir=.", "--tensorboard-host=127.0.0.1"]  # kubectl port-forward reaches loopback
          readinessProbe:
            exec:
              command: ["rdzv", "pair", "--endpoint=127.0.0.1:2379"]
            timeoutSeconds: 10
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: code, mountPath: /data/token, subPath: token, readOnly: true}
      volumes:
        - name: code
          secret: {secretName: rdzv}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
# A Job, so that the pods stay gone once the run has finished or was stopped.
apiVersion: batch/v1
kind: Job
metadata:
  name: rdzv-nodes
spec:
  parallelism: 2
  backoffLimit: 1000  # a lost pod is no reason to end the others
  template:
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 40  # time to finish the step and save
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: node
          image: rdzv-node
          imagePullPolicy: IfNotPresent
          args: ["--rdzv_endpoint=rdzv-coordinator:2379", "--nnodes=1:8", "--max-restarts=3", "-m", "train.main"]
          env:
            - name: RDZV_TOKEN
              valueFrom:
                secretKeyRef: {name: rdzv, key: token}
          resources:
            limits: {nvidia.com/gpu: "1"}  # leave this out to train on CPUs
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: memory, mountPath: /dev/shm}  # loader processes hand over batches through it
      volumes:
        - {name: data, emptyDir: {}}
        - {name: memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
