"""What each output is trained to do, as the model's own loss shows it."""
