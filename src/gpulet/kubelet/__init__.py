"""The kubelet's gRPC protocols."""
