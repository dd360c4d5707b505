"""What a model is made of, found by reading it and by running it."""
