# The server, as sf://stillframe/RUN. See docs/guides/deploy.md for the Secret that it needs.
apiVersion: v1
kind: Service
metadata:
  name: stillframe
spec:
  clusterIP: None  # RDMA cannot go through a virtual address
  publishNotReadyAddresses: true  # a server with full drives is not ready, and can still restore
  selector: {app: stillframe}
  ports:
    - {name: store, port: 7411}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stillframe
spec:
  serviceName: stillframe
  replicas: 1  # servers share nothing: with more, clients must name each one
  selector:
    matchLabels: {app: stillframe}
  template:
    metadata:
      labels: {app: stillframe}
    spec:
      hostNetwork: true  # for the node's RDMA ports, and so that probes reach its loopback
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60  # snapshots under way get --timeout, 30 s
      containers:
        - name: server
          image: stillframe-server
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --listen=0.0.0.0:7411
            - --metrics=127.0.0.1:7412  # they name tenants and runs, and need no key
            - --drive=/data
            - --keys=/etc/stillframe/keys
            - --pool=1G
          ports:
            - {name: store, containerPort: 7411}
          resources:
            requests: {cpu: "4"}
            limits:
              memory: 4Gi
              rdma/hca: 1  # as your RDMA device plugin names it
          securityContext:
            runAsUser: 0  # an added capability takes effect only for root
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          startupProbe:
            tcpSocket: {port: store}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 7412, path: /healthz}
            timeoutSeconds: 5
          livenessProbe:  # not /healthz, which also fails for a full drive: no restart mends that
            httpGet: {host: 127.0.0.1, port: 7412, path: /metrics}
            timeoutSeconds: 10
            periodSeconds: 30
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: keys, mountPath: /etc/stillframe, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: stillframe-server-keys
            defaultMode: 256  # 0400; by default every user could read them
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Ti}
