"""What a kernel and its caller agree on. Bundles store this."""
