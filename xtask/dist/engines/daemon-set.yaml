# Installs runxc on each node that has the label runxc=true. docs/kubernetes.md says how to make the image.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: runxc-installer
  namespace: kube-system
spec:
  selector:
    matchLabels: {app: runxc-installer}
  template:
    metadata:
      labels: {app: runxc-installer}
    spec:
      nodeSelector: {runxc: "true"}
      hostPID: true
      volumes:
        - {name: scratch, hostPath: {path: /var/tmp}}
      initContainers:
        - name: install
          image: localhost/runxc-installer:latest
          imagePullPolicy: IfNotPresent
          securityContext: {privileged: true}
          volumeMounts:
            - {name: scratch, mountPath: /var/tmp}
          command:
            - sh
            - -ec
            - |
              dir=$(mktemp -d /var/tmp/runxc.XXXXXX)
              trap 'rm -rf "$dir"' EXIT
              cp -a /runxc/. "$dir"
              nsenter -t 1 -m -- "$dir/install-node.sh"
      containers:
        - name: done
          image: localhost/runxc-installer:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "trap exit TERM; sleep 10000d & wait"]
          resources:
            limits: {memory: 16Mi}
