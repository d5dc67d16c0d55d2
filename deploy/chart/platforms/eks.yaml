# EKS, with Amazon Linux or Bottlerocket, and node groups or Karpenter.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            # Fargate runs no DaemonSet, and Auto Mode has a plugin that cannot be turned off.
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
