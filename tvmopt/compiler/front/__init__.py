"""From a rule's function to a graph, and from that to a kernel's description."""
