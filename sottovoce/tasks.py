"""What a model can be asked to predict."""

TASKS = ("agitation", "depression")
TASK_RANGES = {"agitation": 4.0, "depression": 1.0}  # a score is a sigmoid times this
