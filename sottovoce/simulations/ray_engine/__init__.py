"""The same study on Flower's own simulation engine, which runs sites as Ray actors."""
