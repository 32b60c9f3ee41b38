"""What a study releases, how the sites' sums are noised and added up, and the coordinator's optimiser."""
