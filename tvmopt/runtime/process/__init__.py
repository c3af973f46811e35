"""Living in the caller's process: its forks, its signals and its share of the CPUs."""
