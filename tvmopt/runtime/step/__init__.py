"""One step: check the arrays, lay out jobs, run the passes."""
