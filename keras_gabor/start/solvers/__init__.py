"""The linear fits that the steps share."""
