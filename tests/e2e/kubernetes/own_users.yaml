apiVersion: v1
kind: Pod
metadata: {name: own-users}
spec:
  runtimeClassName: runxc
  nodeName: node
  hostUsers: false
  volumes:
    - {name: work, emptyDir: {}}
    - {name: secret, secret: {secretName: site, defaultMode: 0400}}
  containers:
    - name: main
      image: localhost/busybox:latest
      imagePullPolicy: Never
      command: [sh, -ec, "touch /new /work/new; echo $(stat -c %u /bin /new /work/new) $(cat /secret/word); exec sleep 1d"]
      volumeMounts:
        - {name: work, mountPath: /work}
        - {name: secret, mountPath: /secret, readOnly: true, recursiveReadOnly: Enabled}
