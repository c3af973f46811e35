"""The parts of a kernel that every back end shares."""
