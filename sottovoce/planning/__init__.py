"""``sottovoce plan``: what a study would cost, and how well it could learn."""
