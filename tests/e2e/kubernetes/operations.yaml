apiVersion: v1
kind: Pod
metadata: {name: partly-limited}
spec:
  runtimeClassName: runxc
  nodeName: node
  containers:
    - &container
      name: sidecar
      image: localhost/busybox:latest
      imagePullPolicy: Never
      command: [sleep, 1d]
      resources: {limits: {memory: 32Mi, cpu: 500m}}
    - <<: *container
      name: hog
      command: [sh, -c, "head -c 50m /dev/zero >/dev/shm/file; echo filled; exec sleep 1d"]
      resources: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: resizable
  annotations: {io.runxc.max-memory: 256m}
spec:
  runtimeClassName: runxc
  nodeName: node
  containers:
    - name: main
      image: localhost/busybox:latest
      imagePullPolicy: Never
      command: [sleep, 1d]
      resources: {limits: {memory: 32Mi, cpu: 500m}}
