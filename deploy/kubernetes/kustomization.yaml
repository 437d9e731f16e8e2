# Set the image and the storage here, create the secrets as docs/deployment.md says, and run
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [jobmanager.yaml, taskmanagers.yaml]
images:
  - {name: tidegate, newName: registry.example.com/tidegate, newTag: 0.2.0}
configMapGenerator:
  - name: tidegate
    literals:
      - TIDEGATE_STORAGE=s3://BUCKET/tidegate
      - TIDEGATE_JOBMANAGER=tidegate-jobmanager:7000
      - TIDEGATE_SECRET_FILE=/run/secrets/tidegate/secret
      - AWS_REGION=us-east-1
