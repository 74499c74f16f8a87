# docs/kubernetes.md says how the overhead was measured, and when to raise it.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: runxc
handler: runxc
overhead:
  podFixed:
    memory: 48Mi
    cpu: 10m
