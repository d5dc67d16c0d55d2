"""`gpulet mps`: runs the MPS control daemons apart from the agent, so that they outlive it."""
