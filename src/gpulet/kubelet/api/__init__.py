"""The kubelet's messages. `make protos` generates the Python from the .proto files."""
