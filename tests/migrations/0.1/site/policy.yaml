version: 1

# The name on the ledger, and the one that the coordinator sees.
cohort: synthetic sample

# Roughly how many people train. It is public, so give a round number.
declared_size: 12

# The labels that may be used. Any other label is never read into a study.
tasks: [agitation, depression]

# The training objectives that may run: a list, or any.
objectives: [any]

# The most that any participant may spend, over all studies.
lifetime_epsilon: 8.0
delta: 1.0e-05

# With fewer training participants than this, the site takes no part.
minimum_cohort: 2

# How many sites of the federation one of your participants may attend.
max_sites_per_participant: 1

# Only if nobody real is in this cohort: it allows studies with no noise or with a seed.
test_data: true
