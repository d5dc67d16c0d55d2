"""A plugin for the Node Resource Interface of containerd and CRI-O."""
