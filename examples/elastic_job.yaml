# Three pods that come back by themselves, and take up to five more. Put your own image in, and then:
#     kubectl create secret generic gossip --from-literal=secret="$(openssl rand -hex 32)"
#     kubectl apply -f examples/elastic_job.yaml
apiVersion: v1
kind: Service
metadata:
  name: gossip
spec:
  # Headless, so that `gossip` stands for all pods, and gossip-0.gossip for the one with index 0.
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
  backoffLimit: 1000
  template:
    spec:
      subdomain: gossip
      restartPolicy: Never
      containers:
        - name: rank
          image: example.com/your-image
          command: [python, examples/spot_digits.py]
          env:
            - {name: WORLD_SIZE, value: "3"}
            - {name: MASTER_ADDR, value: gossip-0.gossip}
            - {name: MASTER_PORT, value: "29500"}
            - {name: BLUEFOG_MIN_NP, value: "2"}
            - {name: BLUEFOG_MAX_NP, value: "8"}
            - {name: BLUEFOG_PORT, value: "7000"}
            # A pod that starts again asks the others for a rank, whichever of them still run.
            - {name: BLUEFOG_JOIN, value: "gossip:7000"}
            - name: BLUEFOG_SECRET
              valueFrom:
                secretKeyRef: {name: gossip, key: secret}
