"""The toolkit's role on a host with no agent: `gpulet-runtime`, and what CDI specs need."""
