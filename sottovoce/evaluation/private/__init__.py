"""What a real consortium learns about its people and its model, from noised sums alone."""
