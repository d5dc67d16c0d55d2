"""The operator: reconciles a ClusterPolicy, and runs and upgrades drivers."""
