"""Explains why a pod has no GPU, or the wrong ones. It only reads."""
