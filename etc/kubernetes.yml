# One relay with its queue on a volume. Apps send to respool:25.
apiVersion: v1
kind: Service
metadata:
  name: respool
spec:
  selector: { app: respool }
  ports: [{ name: smtp, port: 25, targetPort: 2525 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: respool
spec:
  serviceName: respool
  replicas: 1
  selector:
    matchLabels: { app: respool }
  template:
    metadata:
      labels: { app: respool }
    spec:
      # The time to drain, and then the 30 seconds that a next hop has for a final dot.
      terminationGracePeriodSeconds: 100
      securityContext: { runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532 }
      containers:
        - name: respool
          image: respool  # the one that you have built and pushed
          args: [serve, --drain, 1m]
          env:
            - { name: RESPOOL_HOSTNAME, value: "relay.example.org" }
            - { name: RESPOOL_ALLOW, value: "10.0.0.0/8" }
            - { name: RESPOOL_GATEWAY, value: "smtp.example.org:587" }
            - { name: RESPOOL_USERNAME, value: "relay" }
            - { name: RESPOOL_PASSWORD_FILE, value: "/secrets/password" }
          # It fails while mail cannot be stored. A relay whose gateway is down goes on taking mail.
          readinessProbe:
            exec: { command: [respool, status, --ready] }
            timeoutSeconds: 10
          resources:
            requests: { cpu: 50m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: secrets, mountPath: /secrets, readOnly: true }
      volumes:
        - { name: secrets, secret: { secretName: respool } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 5Gi }
