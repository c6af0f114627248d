# Training on two nodes, which saves to the server of server.yaml. See docs/guides/deploy.md.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # gives the first pod the name train-0.train
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podReplacementPolicy: Failed  # a successor waits until the old pod has saved
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore  # when one pod is evicted, the others save and stop with it
        onExitCodes: {containerName: train, operator: In, values: [138, 143]}
      - action: Ignore  # no pod came in place of a lost one, so the rest free their nodes
        onExitCodes: {containerName: train, operator: In, values: [200]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      hostNetwork: true  # for the addresses of the node's RDMA ports
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300  # for one step and one durable snapshot
      containers:
        - name: train
          image: my-training  # FROM stillframe-job, with your train.py in /app
          command:
            - stillframe
            - run
            - --
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --master-port=29500
            - train.py
            - sf://stillframe/run1
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: STILLFRAME_KEY_FILE, value: /etc/stillframe/key}
          resources:
            requests: {cpu: "32"}
            limits:
              memory: 512Gi  # the job's own, its standby, and up to three images of each rank's state
              nvidia.com/gpu: 8
              rdma/hca: 1  # as your RDMA device plugin names it
          securityContext:
            runAsUser: 0  # an added capability takes effect only for root
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: key, mountPath: /etc/stillframe, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: key
          secret:
            secretName: stillframe-client-key
            defaultMode: 256  # 0400
        - name: shm  # for NCCL and data-loader workers
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
