apiVersion: v1
kind: ConfigMap
metadata: {name: site}
data: {index.html: first}
---
apiVersion: v1
kind: Secret
metadata: {name: site}
stringData: {word: hush}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: site}
spec:
  selector: {matchLabels: {app: site}}
  template:
    metadata: {labels: {app: site}}
    spec:
      runtimeClassName: runxc
      nodeName: node
      terminationGracePeriodSeconds: 1
      volumes:
        - {name: work, emptyDir: {}}
        - {name: site, configMap: {name: site}}
        - {name: secret, secret: {secretName: site}}
      initContainers:
        - &container
          name: init
          image: localhost/busybox:latest
          imagePullPolicy: Never
          command: [cp, /proc/sys/kernel/random/boot_id, /work]
          resources: {limits: {memory: 64Mi}}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: site, mountPath: /site}
            - {name: secret, mountPath: /secret}
      containers:
        - <<: *container
          name: web
          command: [sh, -c, "httpd -p 127.0.0.1:81 -h /site; exec httpd -f -p 80 -h /site"]
          readinessProbe: {httpGet: {port: 80}, timeoutSeconds: 30}
        - <<: *container
          name: client
          command:
            - sh
            - -c
            - |
              until page=$(wget -qO- 127.0.0.1:81); do sleep 1; done
              echo "got $page"
              until rm /work/crash 2>/dev/null; do sleep 2; done
              exit 1
