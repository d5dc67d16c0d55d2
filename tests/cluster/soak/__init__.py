"""The soak on the lab's real cluster: GPU pods keep arriving while the nodes are disrupted."""
