"""NVIDIA GPUs, through the driver alone."""
