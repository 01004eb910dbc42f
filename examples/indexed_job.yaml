# Three ranks as the pods of an indexed Job. Put your own image in, and then:
#     kubectl create secret generic gossip --from-literal=secret="$(openssl rand -hex 32)"
#     kubectl apply -f examples/indexed_job.yaml
apiVersion: v1
kind: Service
metadata:
  name: gossip
spec:
  # Headless, so that the pod with index 0 has the name gossip-0.gossip.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: gossip
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gossip
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A pod that starts again cannot join this job. elastic_job.yaml shows one that it can.
  backoffLimit: 0
  template:
    spec:
      subdomain: gossip
      restartPolicy: Never
      containers:
        - name: rank
          image: example.com/your-image
          command: [python, examples/average_consensus.py]
          # Kubernetes sets JOB_COMPLETION_INDEX, which is the rank.
          env:
            - {name: WORLD_SIZE, value: "3"}
            - {name: MASTER_ADDR, value: gossip-0.gossip}
            - {name: MASTER_PORT, value: "29500"}
            - name: BLUEFOG_SECRET
              valueFrom:
                secretKeyRef: {name: gossip, key: secret}
