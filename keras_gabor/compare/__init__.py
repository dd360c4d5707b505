"""The `compare` command: does `initialize` help this model on this data?"""
