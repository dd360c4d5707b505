"""The `keras-gabor` command."""
